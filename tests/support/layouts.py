"""A small task on which every mistake in dividing a step shows, and layouts to run it on."""

import json
import shlex

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

# 17 examples in steps of 8 leave a last step of one. The vocabulary is odd, so no split of it is even.
TASK = (
    "model=tiny model.architecture.tie_word_embeddings=true model.architecture.vocab_size=259 "
    "model.architecture.initializer_range=0.1 data.path=train.jsonl data.eval_path=held_out.jsonl hardware=cpu "
    "precision=fp32 optimizer=sgd lr=0.2 warmup=0 clip=0.5 batch=2 global_batch=8 steps=4"
)


def write_task(project):
    draw = np.random.default_rng(0)

    def text(most):
        return "".join(draw.choice(list("abcdefgh "), draw.integers(1, most))) + "."

    for name, rows in (("train.jsonl", 17), ("held_out.jsonl", 5)):
        examples = [{"prompt": text(12), "completion": text(40)} for _ in range(rows)]
        project.write(name, "".join(json.dumps(example) + "\n" for example in examples))


def sweep_layouts(project, layouts, settings=""):
    """Run the task once in each layout, and return the cells in that order."""
    write_task(project)
    cells = [
        {key: yaml.safe_load(value) for key, _, value in (word.partition("=") for word in shlex.split(layout))}
        | {"label": layout or "one process"}
        for layout in layouts
    ]
    common = {key: yaml.safe_load(value) for key, _, value in (w.partition("=") for w in f"{TASK} {settings}".split())}
    project.write("conf/experiment/layouts.yaml", yaml.safe_dump({"cells": [common | cell for cell in cells]}))
    project.lexp("-m experiment=layouts")
    found = {cell.result["spec"]["label"]: cell for cell in project.cells()}
    return [found[cell["label"]] for cell in cells]


def weights_of(cell):
    return {
        name: weight for file in cell.path.glob("weights/*.safetensors") for name, weight in load_file(file).items()
    }


def assert_same_training(cell, reference, tolerance=1e-4):
    label = cell.result["spec"]["label"]
    assert cell.result["status"] == "ok", (
        f"{label}: {cell.result['error']}\n{(cell.path / 'cell.log').read_text()[-3000:]}"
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
