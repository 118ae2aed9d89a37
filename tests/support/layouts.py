"""A small task on which every mistake in dividing a step shows, and layouts to run it on."""

import json
import shlex

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

# 17 examples in steps of 8 leave a last step of one. The vocabulary is odd, so no split of it is even.
MODEL = "model=tiny " + " ".join(
    f"model.architecture.{key}" for key in ("tie_word_embeddings=true", "vocab_size=259", "initializer_range=0.1")
)
TASK = (
    "data.path=train.jsonl data.eval_path=held_out.jsonl hardware=cpu precision=fp32 optimizer=sgd lr=0.2 warmup=0 "
    "clip=0.5 batch=2 global_batch=8 steps=4"
)
DDP, FSDP, TP, PP = "devices=2", "devices=2 strategy=fsdp", "devices=2 tp=2", "devices=2 pp=2"
Z1, Z2, Z3 = (f"devices=2 strategy=deepspeed_z{stage}" for stage in (1, 2, 3))
TP_PP = "devices=4 tp=2 pp=2"


def write_task(project):
    draw = np.random.default_rng(0)

    def text(most):
        return "".join(draw.choice(list("abcdefgh "), draw.integers(1, most))) + "."

    for name, rows in (("train.jsonl", 17), ("held_out.jsonl", 5)):
        examples = [{"prompt": text(12), "completion": text(40)} for _ in range(rows)]
        project.write(name, "".join(json.dumps(example) + "\n" for example in examples))


def sweep_layouts(project, layouts, settings=""):
    """Run the task once in each layout, and return the cells in that order."""

    def parsed(words):
        return {key: yaml.safe_load(value) for key, _, value in (word.partition("=") for word in shlex.split(words))}

    write_task(project)
    cells = [parsed(layout) | {"label": layout or "one process"} for layout in layouts]
    model = "" if "model.id" in settings else MODEL
    project.write(
        "conf/experiment/layouts.yaml", yaml.safe_dump(parsed(f"{model} {TASK} {settings}") | {"cells": cells})
    )
    ran = project.lexp("-m experiment=layouts")
    assert ran.status != 2, ran.err
    found = {cell.result["spec"]["label"]: cell for cell in project.cells()}
    return [found[cell["label"]] for cell in cells]


def weights_of(cell):
    return {
        name: weight for file in cell.path.glob("weights/*.safetensors") for name, weight in load_file(file).items()
    }


def assert_same_training(cell, reference, tolerance=1e-4):
    label = cell.result["spec"]["label"]
    assert cell.result["status"] == "ok", (
        f"{label}: {cell.result['error']}\n{[log.read_text()[-3000:] for log in cell.path.glob('*.log')]}"
    )
    for key in ("loss", "grad_norm"):
        assert cell.series(key) == pytest.approx(reference.series(key), abs=tolerance), (label, key)
    for key in ("tokens", "samples", "trained_tokens"):
        assert cell.series(key) == reference.series(key), (label, key)
    for key in ("total_flops", "trainable_params", "total_params"):
        assert cell.metrics[key] == pytest.approx(reference.metrics[key], rel=1e-6), (label, key)
    own, expected = (json.loads((each.path / "held_out.json").read_text()) for each in (cell, reference))
    assert own["tokens"] == expected["tokens"], label
    assert own["losses"] == pytest.approx(expected["losses"], rel=tolerance), label
    torch.testing.assert_close(
        weights_of(cell), weights_of(reference), atol=tolerance, rtol=0, msg=lambda m: f"{label}: {m}"
    )
