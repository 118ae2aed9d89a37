"""Write finished cells with chosen figures, to test what reads them."""

import json
from functools import cache
from itertools import count

import numpy as np

from lexp.results.folder import CellFolder
from lexp.results.record import Baseline, HeldOutLosses, Result, Scores
from support.specs import resolved

_serial = count()


@cache
def _spec(method):
    return resolved(f"model=tiny method={method}").model_dump(mode="json")


def write_cell(root, method="lora", *, loss=1.0, marks=None, status="ok", error=None, metrics=(), steps=6, **settings):
    """`settings` are top-level keys, or entries of `environment`."""
    number, environment = next(_serial), settings.pop("environment", {})
    folder = CellFolder(root / "multirun" / f"cell-{number}")
    folder.path.mkdir(parents=True)
    noise = np.random.default_rng(number).normal(0, 0.05, 20)
    held_out = HeldOutLosses(losses=list((loss + noise - noise.mean()) * 10), tokens=[10] * 20)
    result = Result(
        status=status,
        error=error,
        overrides=[f"method={method}", *(f"{key}={value}" for key, value in settings.items())],
        spec=_spec(method) | settings,
        environment={"device": "Test CPU", "held_out": "same", "budget": 40, **environment},
        cell=str(number),
        started_at=number,
    )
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


def right(count, of=100, starting=0):
    return [float(starting <= n < starting + count) for n in range(of)]
