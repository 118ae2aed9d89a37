"""Compare rows on cost: the fastest and smallest beyond the noise, and scaling efficiency."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

from lexp.report.entries import Entry
from lexp.report.measures import measure_of
from lexp.report.statistics import Estimate
from lexp.utils.digest import digest

Item = TypeVar("Item")

SIGMAS = 2
# Steps within one run cannot show how much two processes differ, so smaller gaps than these never count.
MIN_SPEED_GAP = 0.05
MIN_MEMORY_GAP = 0.01
_ROUNDING = 1e-3
SCALING = "scaling_efficiency"
_SPEEDS = ("tokens_per_sec", "model_tflops", "mfu")
_SIZE_GAPS = {"memory_peak_bytes": MIN_MEMORY_GAP, "trainable_params": 0}

# A larger layout usually gets a larger step too, which changes no token's cost.
_MAY_DIFFER = (
    *("devices", "nodes", "tp", "pp", "strategy", "global_batch", "seed", "lr", "lr_scale", "steps", "epochs"),
    *("trial", "scorer", "eval_every", "early_stopping", "keep_best"),  # A row that was only timed has its own.
)


def ranked(entries: Sequence[Entry], metric: str) -> list[Entry]:
    better = measure_of(metric).better
    return sorted((entry for entry in entries if entry.has(metric)), key=lambda entry: -better * entry.value(metric))


def cost_leaders(entries: Sequence[Entry], metrics: Sequence[str] = (*_SPEEDS, *_SIZE_GAPS)) -> dict[str, list[Entry]]:
    """Map each cost metric to the rows that clearly lead in it."""
    noise = cache(speed_error)

    def fastest(metric: str) -> list[Entry]:
        # An uneven cell's mean hides how fast it can go, so nothing is sure to beat it.
        if any(run.is_uneven for entry in entries if entry.ok for run in entry.runs):
            return []
        return leaders(
            ranked(entries, metric),
            lambda a, b: speeds_differ((a.value(metric), noise(a)), (b.value(metric), noise(b))),
        )

    def smallest(metric: str) -> list[Entry]:
        gap = _SIZE_GAPS[metric]
        return leaders(ranked(entries, metric), lambda a, b: relative_gap(a.value(metric), b.value(metric)) > gap)

    return {metric: fastest(metric) if metric in _SPEEDS else smallest(metric) for metric in metrics}


def speed_error(entry: Entry) -> float:
    """The relative standard error of a row's speed."""
    speed = entry.estimates["tokens_per_sec"]
    between_seeds = (speed.margin or 0) / speed.value / SIGMAS
    return max(between_seeds, *(run.speed_noise / math.sqrt(len(entry.runs)) for run in entry.runs))


def mfu_peaks_differ(entries: Sequence[Entry]) -> bool:
    """Whether cells of one device and precision measured MFU against different peak FLOP/s."""
    peaks: dict[tuple[str, str], list[float]] = {}
    for result in (run.result for entry in entries for run in entry.runs):
        if (tflops := result.metrics.get("model_tflops")) and (mfu := result.metrics.get("mfu")):
            device = f"{result.environment.get('device')} {result.environment.get('threads')}"
            precision = result.spec["precision"]
            if not precision.get("fp8"):  # There the peak is a blend that depends on the model.
                peaks.setdefault((device, precision["name"]), []).append(tflops / mfu)
    return any(relative_gap(min(found), max(found)) > _ROUNDING for found in peaks.values())


def leaders(order: Sequence[Item], differ: Callable[[Item, Item], bool]) -> list[Item]:
    """Return the top item and its ties if each of them differs from all the rest, and otherwise nothing."""
    for size in range(1, len(order)):
        top, rest = order[:size], order[size:]
        if size > 1 and differ(top[0], top[-1]):
            break
        if all(differ(leader, other) for leader in reversed(top) for other in rest):
            return list(top)
    return []


def relative_gap(first: float, second: float) -> float:
    return abs(first - second) / max(abs(first), abs(second)) if first != second else 0.0


def speeds_differ(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Compare two (speed, relative standard error) pairs."""
    return relative_gap(first[0], second[0]) > max(MIN_SPEED_GAP, SIGMAS * math.hypot(first[1], second[1]))


def device_count(entry: Entry) -> int:
    settings = entry.runs[0].settings
    return int(settings.get("devices", 1) * settings.get("nodes", 1))


def add_scaling_efficiency(entries: Sequence[Entry]) -> None:
    """Estimate speed per device relative to the fastest row on the fewest devices, of the same strategy if any."""
    families: dict[str, list[Entry]] = {}
    for entry in (entry for entry in entries if entry.has("tokens_per_sec") and not entry.first.source):
        same = {key: value for key, value in entry.runs[0].settings.items() if key.partition(".")[0] not in _MAY_DIFFER}
        families.setdefault(digest([same, entry.first.environment.get("device")]), []).append(entry)
    for family in families.values():
        fewest = min(map(device_count, family))
        smallest = [entry for entry in family if device_count(entry) == fewest]
        for entry in (entry for entry in family if device_count(entry) > fewest):
            strategy = entry.runs[0].settings["strategy"]
            baselines = [other for other in smallest if other.runs[0].settings["strategy"] == strategy] or smallest
            entry.estimates[SCALING] = Estimate(_speed_per_device(entry) / max(map(_speed_per_device, baselines)))


def _speed_per_device(entry: Entry) -> float:
    return entry.value("tokens_per_sec") / device_count(entry)
