"""Write finished cells with chosen metrics, to test what reads them."""

import json
from functools import cache
from itertools import count

import numpy as np

from lexp.results.folder import CellFolder
from lexp.results.record import Baseline, ClassPredictions, HeldOutLosses, Pause, Result, Scores, SetScores
from lexp.sweep.stored_runs import load_comparison
from support.specs import resolved

_serial = count()


@cache
def spec_of(method):
    return resolved(f"model=tiny method={method}").model_dump(mode="json")


def write_cell(root, method="lora", *, loss=1.0, marks=None, status="ok", error=None, metrics=(), steps=6, **settings):
    """`settings` are top-level keys, but for `environment`, `record` (other fields of the result) and `scatter`."""
    number, environment, record = next(_serial), settings.pop("environment", {}), settings.pop("record", {})
    folder = CellFolder(root / "multirun" / f"cell-{number}")
    folder.path.mkdir(parents=True)
    noise = np.random.default_rng(number).normal(0, settings.pop("scatter", 0.05), 20)
    held_out = HeldOutLosses(losses=list((loss + noise - noise.mean()) * 10), tokens=[10] * 20)
    result = Result(
        status=status,
        error=error,
        overrides=[f"method={method}", *(f"{key}={value}" for key, value in settings.items())],
        spec=spec_of(method) | settings,
        environment={"device": "Test CPU", "held_out": "same", "budget": 40, **environment},
        cell=str(number),
        started_at=number,
    ).model_copy(update=record)
    if status == "ok":
        usual = {"tokens_per_sec": 100, "memory_peak_bytes": 2**30, "memory_reserved_max_bytes": 2**31}
        result.measure({"eval_loss_before": 3, "eval_loss": loss, **usual, **dict(metrics)})
        folder.held_out_file.write_text(held_out.model_dump_json())
        line = {"loss": loss, "tokens": 100, "step_time_sec": 1, "tokens_per_sec": 100, "memory_reserved_bytes": 2**30}
        folder.steps_file.write_text("".join(json.dumps(line | {"step": n + 1}) + "\n" for n in range(steps)))
    if marks is not None:
        result.measure({"accuracy": np.mean(marks)})
        folder.scores_file.write_text(Scores(marks={"test": marks}).model_dump_json())
        untrained = Baseline(
            held_out=HeldOutLosses(losses=[3], tokens=[1]), scores=Scores(marks={"test": [0] * len(marks)})
        )
        folder.baseline_file.write_text(untrained.model_dump_json())
    folder.result_file.write_text(result.model_dump_json())
    return folder


def write_tried(root, method, lr, *, loss=1.0, stopped_at=None, undecided=False, **others):
    """A cell of an `lr=auto` search of 96 steps. One that was stopped has `loss` at its last pause."""
    steps = [step for step in (12, 24, 48) if step <= (stopped_at or 96)]
    pauses = [Pause(step=step, steps=96, eval_loss=loss + 1 - step / (stopped_at or 96)) for step in steps]
    ending = {"status": "pruned", "error": f"Behind at step {stopped_at}, with {loss}."} if stopped_at else {}
    record = {"lr_auto": True, "pauses": pauses, "undecided": undecided}
    return write_cell(root, method, lr=lr, loss=loss, record=record, **{"seed": 0} | ending | others)


def write_timed(root, trained, metrics=(), **settings):
    """The trial that a race runs for a cell that would learn just what the `trained` one does."""
    twin = trained.result()
    record = {"timed_for": twin.cell, "notes": ["It was only timed."]}
    metrics = {"eval_loss": None, "eval_loss_before": None, **dict(metrics)}
    folder = write_cell(root, twin.spec["method"]["name"], metrics=metrics, record=record, seed=0, **settings)
    result = folder.result()
    result.spec |= {"trial": 5, "scorer": "none"}
    folder.write_result(result)
    return folder


def write_race(root):
    """Eight methods at six learning rates. Two finish, and `lora`, which wins at 0.003, has two more seeds."""
    methods = ("lora", "full", "ia3", "dora", "vera", "qlora", "loha", "miss")
    tried = {1e-4: (3, 12), 3e-4: (2, 12), 1e-3: (1.1, None), 3e-3: (1, None), 1e-2: (1.5, 48)}
    for place, method in enumerate(methods):
        for lr, (loss, step) in tried.items():
            stopped_at = step if place < 2 else 12 if step else 24
            write_tried(root, method, lr, loss=loss + place / 2, stopped_at=stopped_at)
        write_tried(root, method, 3e-2, status="diverged", error="The loss was nan.")
    for seed in (1, 2):
        write_tried(root, "lora", 3e-3, loss=1 + seed / 100, seed=seed)
    return methods


@cache
def task_of(name):
    return resolved(f"model=tiny task={name} data.path=rows.jsonl").model_dump(mode="json")["task"]


def write_preferences(root, task, error, *, loss=0.5, beta=None, chosen_loss=2.0, pauses=(), **settings):
    """A preference cell on 400 pairs, unless `errors` has each pair's. `pauses` maps steps to errors."""
    measured = {"preference_error_before": 0.5, "preference_error": error, "reward_accuracy": 0.75, "drift": 0.125}
    measured |= {"reward_margin": loss * 10, "chosen_loss": chosen_loss, "chosen_loss_reference": 2.0}
    measured |= {"chosen_log_prob": -31.0, "rejected_log_prob": -42.0} | settings.pop("metrics", {})
    errors = settings.pop("errors", None)
    environment = {"ranked_by": "preference_error"} | settings.pop("environment", {})
    folder = write_cell(root, loss=loss, metrics=measured, environment=environment, **settings)
    result = folder.result()
    result.spec["task"] = task_of(task) | ({"beta": beta} if beta else {})
    result.overrides += [f"task={task}", *([f"task.beta={beta}"] if beta else [])]
    for step, at in dict(pauses).items():
        result.pauses.append(Pause(step=step, steps=96, eval_loss=loss, metrics={"preference_error": at}))
    folder.write_result(result)
    noise = np.random.default_rng(int(result.cell)).uniform(-0.2, 0.2, 400)
    errors = errors or list(error * (1 + noise - noise.mean()))
    size = len(errors)
    held_out = HeldOutLosses(losses=[loss] * size, tokens=[1] * size, ranked_by="preference_error", ranked=errors)
    folder.held_out_file.write_text(held_out.model_dump_json())
    return folder


def write_scored(root, method, scores, before=None, **settings):
    """A cell with these `Scores`, whose untrained model had `before`."""
    split, sets = scores.reported_split, {name: each.fingerprint for name, each in scores.sets.items()}
    metrics = {"accuracy": scores.accuracy(split), "macro_f1": scores.macro_f1(split)} | scores.by_set()
    environment = {"test_sets": sets} | settings.pop("environment", {})
    folder = write_cell(root, method, metrics=metrics, environment=environment, **settings)
    folder.scores_file.write_text(scores.model_dump_json())
    if before:
        untrained = Baseline(held_out=HeldOutLosses(losses=[3], tokens=[1]), scores=before)
        folder.baseline_file.write_text(untrained.model_dump_json())
    return folder


def classified(names, true, predicted):
    classes = ClassPredictions(names=names, true=list(true), predicted=list(predicted))
    return Scores(marks={"test": list(np.equal(true, predicted) * 1.0)}, classes={"test": classes})


def on_sets(fingerprint="same", **marks):
    """Scores on named sets. A pair of lists is multiple choice: plain, and normalised."""
    both = {name: each if isinstance(each, tuple) else (each, []) for name, each in marks.items()}
    return Scores(sets={n: SetScores(fingerprint=fingerprint, marks=a, norm_marks=b) for n, (a, b) in both.items()})


def right(count, of=100, starting=0):
    return [float(starting <= n < starting + count) for n in range(of)]


def compared(root):
    return load_comparison([root])


def verdicts(comparison):
    return {entry.label: comparison.verdicts.get(entry) for entry in comparison.entries}
