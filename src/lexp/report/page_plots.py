"""Compute what the page plots: its axes, curves, learning rates and memory split."""

import math
from collections.abc import Sequence
from itertools import combinations, product
from statistics import fmean
from typing import Any

from lexp.report.comparison import Comparison
from lexp.report.entries import Entry
from lexp.report.lr_tuning import Setting
from lexp.report.measures import LIMITED, MEASURES, MEMORY, SPEED, Measure, depends_on_loss, measure_of
from lexp.report.table import point_heading, show_point
from lexp.results import lines
from lexp.results.metrics import EVAL_ACCURACY_SERIES, EVAL_LOSS_SERIES, EVAL_PREFIX, PREFERENCE_ERROR
from lexp.results.ranking import LOSS, PREFERENCE, meaning_of
from lexp.results.units import show_bytes

_ERROR_SERIES = EVAL_PREFIX + PREFERENCE_ERROR


def comparable_measures(comparison: Comparison) -> dict[str, Measure]:
    """The metrics that may share an axis, since they mean the same in every row that has them."""
    finished = [entry for entry in comparison.entries if entry.ok]
    measured = {metric for entry in finished for metric in entry.estimates} - set(comparison.scored_apart)
    if comparison.losses_differ:
        measured = {metric for metric in measured if not depends_on_loss(metric)}
    if len({entry.runs[0].task_key for entry in finished if not entry.first.source}) > 1:
        measured.discard("train_loss")
    more = [*comparison.source_metrics, *(standing.metric for standing in comparison.standings), comparison.quality]
    return {name: measure_of(name) for name in (*MEASURES, *more) if name in measured}


def plotted(entry: Entry, value: float) -> float:
    """A value of the row's criterion, in the unit of its axis."""
    return rounded(value * measure_of(entry.criterion.metric).scale)


def lr_curve(setting: Setting) -> dict[str, Any]:
    points = [
        {
            "rate": point.lr,
            "loss": point.loss and plotted(point.entry, point.loss),
            "finished": point.entry.ok,
            "chosen": point.entry is setting.chosen,
            "status": point.entry.status,
            "text": [f"{point.lr:g}", show_point(setting, point)],
        }
        for point in setting.points
    ]
    by = setting.criterion
    axis = {
        "meaning": meaning_of(setting.shown.first),
        "title": by.title + " (%)" * (by == PREFERENCE),
        "type": "log" if by == LOSS else "linear",
        "curve": {LOSS: EVAL_LOSS_SERIES, PREFERENCE: _ERROR_SERIES}.get(by),
    }
    return {"label": setting.label, "points": points, "heading": point_heading(setting), "axis": axis}


def default_axes(comparison: Comparison, measures: dict[str, Measure]) -> list[dict[str, Any]]:
    """Choose the axes that suit each source's rows. The page opens on the first, which has the most to show."""
    found = []
    for source in comparison.sources:
        finished = [entry for entry in comparison.entries if entry.ok and entry.source == source]
        ups = [m for m in (comparison.quality, "images_per_sec", SPEED, *measures) if m in measures]
        pairs = [(y, x) for y, x in product(ups, (MEMORY, LIMITED, "step_time_sec", *measures)) if x in measures]
        counts = {(y, x): sum(e.has(x) and e.has(y) for e in finished) for y, x in pairs if x != y or len(measures) < 2}
        if most := max(counts.values(), default=0):
            is_ranked = any(entry.source == source for entry in comparison.ranking)
            y, x = next(pair for pair, count in counts.items() if count >= (1 if is_ranked else most / 2))
            rank = is_ranked, y == comparison.quality, counts[y, x]
            found.append((rank, {"source": source, "x": x, "y": y, "grid": _grid_keys(comparison, source)}))
    return [axes for _, axes in sorted(found, key=lambda each: each[0], reverse=True)]


def _grid_keys(comparison: Comparison, source: str) -> list[str]:
    """The settings that vary among a source's rows, led by the two that fill the most squares of a heat map."""
    rows = [entry.settings for entry in comparison.entries if entry.source == source]
    keys = [key for key in rows[0] if key != "seed" and len({row[key] for row in rows}) > 1]
    pair = max(combinations(keys, 2), key=lambda two: len({(row[two[0]], row[two[1]]) for row in rows}), default=())
    return list(dict.fromkeys([*pair, *keys]))


def memory_split(entry: Entry) -> dict[str, list[Any]]:
    """Map each part of the predicted peak to [MiB, text]."""
    found = [run.result.predicted_bytes for run in entry.runs if run.result.predicted_bytes]
    sizes = {part: fmean(parts[part] for parts in found) for part in (found[0] if found else ())}
    return {
        part: [rounded(size / 2**20), f"{show_bytes(size)}, {size / sum(sizes.values()):.0%}"]
        for part, size in sizes.items()
    }


def curves(entry: Entry, points: int) -> dict[str, list[list[float]]]:
    steps = [step for run in entry.runs for step in run.steps]
    series = [line for run in entry.runs for line in lines.read(run.folder.series_file)]
    if entry.only_timed:  # A trial's losses are those of another learning rate, and partly of its worst micro-batch.
        steps, series = [{key: value for key, value in step.items() if key != "loss"} for step in steps], []
    pauses = [pause for run in entry.runs for pause in run.result.pauses]
    logged = {line["step"] for line in series if line.get(EVAL_LOSS_SERIES) is not None}
    series += [
        {"step": pause.step, EVAL_LOSS_SERIES: pause.eval_loss, _ERROR_SERIES: pause.metrics.get(PREFERENCE_ERROR)}
        for pause in pauses
        if pause.step not in logged
    ]
    timed = [step for step in steps if not step.get("warmup")]
    return {
        "loss": _downsample(steps, "loss", points),
        "tokens_per_sec": _downsample(timed, "tokens_per_sec", points),
        "memory_reserved_bytes": _downsample(steps, "memory_reserved_bytes", points, scale=2**-20),
        EVAL_LOSS_SERIES: _downsample(series, EVAL_LOSS_SERIES, points),
        _ERROR_SERIES: _downsample(series, _ERROR_SERIES, points, scale=100),
        EVAL_ACCURACY_SERIES: _downsample(series, EVAL_ACCURACY_SERIES, points, scale=100),
    }


def _downsample(found: Sequence[lines.Line], key: str, points: int, scale: float = 1) -> list[list[float]]:
    """Return [steps, values] with at most `points` entries, averaged over seeds and neighbouring steps."""
    known = [(line["step"], line[key]) for line in found if line.get(key) is not None]
    steps = sorted({step for step, _ in known})
    width = math.ceil(len(steps) / points)
    ends = {step: steps[min(n - n % width + width, len(steps)) - 1] for n, step in enumerate(steps)}
    bins: dict[int, list[float]] = {end: [] for end in ends.values()}
    for step, value in known:
        bins[ends[step]].append(value)
    return [list(bins), [rounded(fmean(values) * scale) for values in bins.values()]]


def rounded(value: float) -> float:
    return float(f"{value:.6g}")
