"""The rows for the models that the cells started from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lexp.report import statistics
from lexp.report.entries import Entry
from lexp.report.statistics import Estimate


class Untrained(NamedTuple):
    label: str
    estimates: dict[str, Estimate]


def untrained_rows(entries: Sequence[Entry]) -> list[Untrained]:
    """A row for each model that the cells started from."""
    starts: dict[tuple[object, ...], Entry] = {}
    for entry in entries:
        if entry.runs[0].folder.baseline_file.exists():
            spec, conditions = entry.first.spec, entry.first.environment
            names = spec["model"]["name"], spec["quantize"], spec["precision"]["name"], spec["data"]["name"]
            starts.setdefault((*names, conditions.get("held_out"), conditions.get("questions")), entry)
    rows = []
    for start, entry in starts.items():
        baselines = [found for run in entry.runs if (found := run.folder.baseline())]
        if not baselines:
            continue
        baselines = baselines[:1] if entry.first.spec["model"]["pretrained"] else baselines
        loss = statistics.over_seeds([baseline.held_out.mean for baseline in baselines])
        estimates = {"eval_loss_before": loss, "eval_loss": loss}
        scores = [baseline.scores for baseline in baselines]
        for metric, split in (("accuracy", scores[0].reported_split), ("eval_accuracy", "validation")):
            if split in scores[0].marks:
                estimates[metric] = statistics.accuracy(np.array([each.marks[split] for each in scores]))
        own = [str(part) for n, part in enumerate(start[:4]) if part != "none" and len({key[n] for key in starts}) > 1]
        rows.append(Untrained(" ".join(["untrained", *own]), estimates))
    return rows
