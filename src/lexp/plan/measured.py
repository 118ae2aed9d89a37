"""A realistic speed, from the most similar cell that has run on the same hardware."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lexp.results.finding import readable_cells
from lexp.results.record import Result
from lexp.spec.flat import flat_settings

# A model that is much smaller or larger runs at another rate.
_MOST_TIMES_THE_SIZE = 4
# How much a difference in each setting changes the rate, roughly.
_WEIGHTS = {
    "fast": 4,
    "quantize": 3,
    "memory.offload": 4,
    "memory.recompute": 3,
    "strategy.engine": 2,
    "method": 2,
    "compile": 2,
    "tp": 2,
    "pp": 2,
    "devices": 1,
    "nodes": 1,
    "data": 1,
    "seq_len": 1,
    "optimizer": 0.5,
}


def timed_cells(output_dir: Path) -> dict[Path, Result]:
    return {
        folder.path: r for folder, r in readable_cells(output_dir) if r.status == "ok" and r.metrics["model_tflops"]
    }


def most_similar(spec: dict[str, Any], device: str, parameters: int, timed: dict[Path, Result]) -> Path | None:
    """`spec` is as a result records it."""
    settings = flat_settings(spec)

    def size_gap(result: Result) -> float:
        return abs(math.log2((result.metrics["total_params"] or 1) / parameters))

    def distance(path: Path) -> float:
        theirs = flat_settings(timed[path].spec)
        differing = sum(weight for key, weight in _WEIGHTS.items() if theirs.get(key) != settings.get(key))
        return differing + 2 * size_gap(timed[path]) + abs(math.log2(theirs["batch"] / settings["batch"]))

    def comparable() -> Iterable[Path]:
        for path, result in timed.items():
            same = _hardware(result.spec, result.environment.get("device")) == _hardware(spec, device)
            if same and size_gap(result) <= math.log2(_MOST_TIMES_THE_SIZE):
                yield path

    return min(comparable(), key=distance, default=None)


def _hardware(spec: dict[str, Any], device: str | None) -> tuple[object, ...]:
    """A card goes by its file, and any other device by its own name."""
    hardware, precision = spec["hardware"], spec["precision"]
    return hardware["name"] if hardware["device_pattern"] else device, precision["dtype"], precision.get("fp8", False)
