"""Every pair of choices, on a tiny model. A cell trains, or says why it cannot. None fails."""

import json
import math
import shlex
from functools import cache
from itertools import combinations, product

import pytest
import yaml

from lexp.cell.legality import why_unsupported
from lexp.cell.resolve import resolve
from lexp.cli.conf_folders import ConfFolders
from lexp.inputs import ModelFiles
from lexp.spec.schema import Spec
from support.pairwise import covering_rows, every_pair, pairs_in
from support.refusals import JOINED_ENCODER, LORA_OPTIONS, REFUSALS, VISION_LANGUAGE, refusals_of
from support.specs import CPU, asked
from support.vlms import write_chats, write_vlm

TASK = "model=tiny hardware=cpu steps=3 batch=2 global_batch=4 warmup=0 seq_len=96 data.train_size=8 data.eval_size=2"
PARTS = 24
RELOAD_TOLERANCE = {"fp32": 1e-4, "fp16_mixed": 2e-3, "bf16_mixed": 1e-2, "bf16": 1e-2, "fp8": 6e-2}
"""An fp8 cell is scored again in bf16."""


def options(group, first, leaving_out=()):
    names = [first, *(name for name in ConfFolders().options(group) if name not in (first, *leaving_out))]
    return [f"{group}={name}" for name in names]


FACTORS = {
    "method": [*options("method", "lora", ["peft"]), *LORA_OPTIONS],
    "optimizer": options("optimizer", "adamw"),
    "precision": options("precision", "fp32", ["auto"]),
    "strategy": ["strategy=auto"]
    + [f"devices=2 {layout}" for layout in (*options("strategy", "ddp", ["auto"]), "tp=2", "pp=2")],
    "memory": options("memory", "default")
    + [f"memory.{choice}" for choice in ("recompute=[attention,feed_forward]", "offload=[activations]", "head_chunk=3")]
    + ["memory.offload=[optimizer]"],
    "data": [f"data.path={form}.jsonl" for form in ("pair", "chat", "alpaca", "text")]
    + ["data.path=text.jsonl data.pack=true", "data.path=[chat.jsonl,text.jsonl] data.weights=[3,1]"]
    + [JOINED_ENCODER, VISION_LANGUAGE, "task=classify data.path=labelled.jsonl"]
    + [f"{task} data.path=preference.jsonl" for task in options("task", "dpo", ["sft", "classify"])],
    "schedule": [f"schedule={name}" for name in ("cosine", "linear", "constant", "wsd", "inverse_sqrt")],
    "neftune": ["neftune=null", "neftune=5"],
    "fast": ["fast=true", "fast=false"],
}
CLASHING = ("method", "optimizer", "precision", "strategy", "memory")
# The slice of the rows would miss these.
ONCE_FAILED = [
    "method=ln_tuning precision=bf16 memory=lean fast=false",
    "method=ln_tuning precision=bf16 memory=lean",
    "method=adaption_prompt precision=fp16_mixed memory.recompute=[attention]",
    "method=adalora precision=fp8 fast=false",
    f"method=ia3 {VISION_LANGUAGE}",
    f"method=trainable_tokens {JOINED_ENCODER}",
]


def write_data(project):
    forms = {
        "pair": lambda ask, say: {"prompt": ask, "completion": say},
        "chat": lambda ask, say: {
            "messages": [{"role": "user", "content": ask}, {"role": "assistant", "content": say}]
        },
        "alpaca": lambda ask, say: {"instruction": ask, "input": "", "output": say},
        "preference": lambda ask, say: {"prompt": ask, "chosen": say, "rejected": "b" + say},
        "labelled": lambda ask, say: {"text": ask, "label": ("odd", "even")[len(say) % 2]},
        "text": lambda ask, say: {"text": (ask + say) * 6},
    }
    for name, row in forms.items():
        project.write(f"{name}.jsonl", "".join(json.dumps(row(f"{n} a?", "a" * (n % 7 + 1))) + "\n" for n in range(24)))
    write_vlm("llava", project.path / "llava")
    write_chats(project.path / "pictures", copies=4)


@cache
def changes(level):
    return {key: value for key, value in asked(f"{TASK} {level}") if not level or value != changes("")[key]}


def lexps_refusal(row):
    spec = changes("") | {key: value for level in row.values() for key, value in changes(level).items()}
    return why_unsupported(resolve(Spec.model_construct(**spec), CPU), ModelFiles(), CPU)


def is_expected(refusal, rules):
    return any(rule.reason in refusal for rule in rules) if refusal else not rules


@cache
def rows():
    return covering_rows(FACTORS, lambda row: not refusals_of(row))


def as_yaml(words):
    pairs = (word.partition("=") for word in shlex.split(words))
    return {key: yaml.safe_load(value.replace(":", ": ")) for key, _, value in pairs}


def why_not_reloaded(project, cell):
    """Score the saved weights on one device, with the plain forward pass."""
    ran = project.lexp(f"eval {shlex.quote(str(cell.path))} scorer=none --json")
    if ran.status:
        return ran.err + ran.out
    (row,), spec = json.loads(ran.out), cell.result["spec"]
    metric = "eval_loss" if cell.metrics["chosen_loss"] is None else "chosen_loss"
    reloaded, recorded = row["metrics"][metric], cell.metrics[metric]
    tolerance = RELOAD_TOLERANCE[spec["precision"]["name"]]
    return None if math.isclose(reloaded, recorded, abs_tol=tolerance) else f"{metric} {recorded} reloads as {reloaded}"


def lr_scale(label):
    """A high `lr` moves the loss by more than rounding does, so that unsaved weights show. Some overflow fp16."""
    if "optimizer=sgd precision=fp16_mixed" in label:
        return 0.1
    return 1 if label.startswith("method=unilora") and "precision=fp16_mixed" in label else 10


def run(project, chosen):
    write_data(project)
    labels = [" ".join(row.values()) for row in chosen]
    cells = [as_yaml(label) | {"label": label, "lr_scale": lr_scale(label)} for label in labels]
    project.write("conf/experiment/pairs.yaml", yaml.safe_dump({"cells": cells}))
    ran = project.lexp(f"-m experiment=pairs {TASK}")
    assert ran.status != 2, ran.err
    found = {cell.result["spec"]["label"]: cell for cell in project.cells()}
    surprises = {}
    for label, row in zip(labels, chosen, strict=True):
        result = found[label].result
        rules = refusals_of(row)
        if result["status"] != ("unsupported" if rules else "ok") or not is_expected(result["error"], rules):
            surprises[label] = result["status"], result["error"]
        elif result["status"] == "ok" and (problem := why_not_reloaded(project, found[label])):
            surprises[label] = problem
    assert not surprises, "\n".join(f"{label}: {outcome}" for label, outcome in surprises.items())


@pytest.mark.slow
def test_lexp_refuses_what_the_manual_says_and_nothing_else():
    """For every choice of three settings, with the rest at their defaults."""
    defaults = {name: values[0] for name, values in FACTORS.items() if name in CLASHING}
    surprises = {}
    for names in combinations(defaults, 3):
        for values in product(*(FACTORS[name] for name in names)):
            row = defaults | dict(zip(names, values, strict=True))
            refusal = lexps_refusal(row)
            if not is_expected(refusal, [rule for rule in refusals_of(row) if not rule.by_the_method]):
                surprises[" ".join(row.values())] = refusal
    assert surprises == {}


def test_the_refusals_name_only_settings_that_the_rows_have():
    for rule in REFUSALS:
        assert all(values <= set(FACTORS[name]) for name, values in rule.factors.items()), rule


@pytest.mark.slow
def test_the_rows_hold_every_pair():
    assert set().union(*map(pairs_in, rows())) == set(every_pair(FACTORS))


@pytest.mark.slow
def test_a_slice(project):
    run(project, [*rows()[::70], *({"all": label} for label in ONCE_FAILED)])


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", range(PARTS))
def test_all(project, part):
    run(project, rows()[part::PARTS])
