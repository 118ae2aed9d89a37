"""Small image tables, and a random encoder for them."""

import json

import numpy as np
from PIL import Image

ARCHITECTURE = {"model_type": "dinov2", "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
ARCHITECTURE |= {"image_size": 16, "patch_size": 8, "drop_path_rate": 0.5}
ENCODER = " ".join(f"vision.architecture.{key}={value}" for key, value in ARCHITECTURE.items())
IMAGE_TOKENS = 5


def noise(seed, size=(20, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8))


def write_folder(folder, rows=6, **columns):
    """An image folder whose captions differ in length."""
    folder.mkdir(parents=True, exist_ok=True)
    for row in range(rows):
        noise(row).save(folder / f"{row}.png")
    lines = [{"file_name": f"{row}.png", "text": "noise" + " x" * (row % 4), **columns} for row in range(rows)]
    (folder / "metadata.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder
