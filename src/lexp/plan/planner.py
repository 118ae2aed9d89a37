"""Predict a sweep's memory and time for `lexp plan`, on hardware that need not be present, and show the rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from rich.console import Console

from lexp.cell.cell import Cell
from lexp.cell.inputs import InputFinder
from lexp.cell.prepare import Preparer
from lexp.devices.machine import planned_device
from lexp.display.display import Display
from lexp.inputs import ROUGH_TOKENIZER
from lexp.plan.budget import MemoryBudget
from lexp.plan.changes import Remedies, Remedy
from lexp.plan.forecast import PARTS, Forecast
from lexp.plan.forecaster import Forecaster
from lexp.plan.host import host_shortfall
from lexp.report.console import new_table, plain, print_whole
from lexp.results.finding import readable_cells
from lexp.results.labels import distinguishing, typed_settings
from lexp.results.metrics import seconds_at_peak
from lexp.results.record import Result
from lexp.results.units import show_bytes, show_count, show_duration, show_flops
from lexp.runtime.workers import Workers
from lexp.spec.keys import flat_settings
from lexp.spec.schema import Request

_ROUGH_LENGTHS = "The model's tokenizer could not be had, so lengths are estimated from words, digits and signs."
_AUTO_BATCH_NOTE = "batch=auto needs trials, so this is its smallest batch."
_REFERENCE_NOTE = "The reference's pass adds about {}FLOPs before training, once for all cells on this model and data."
_HOST_PARTS = "processes", "loading", "training", "saving"
# A model that is much smaller or larger reaches other TFLOPS.
_MAX_SIZE_RATIO = 4
# How much a difference in each setting changes the TFLOPS, roughly.
_DISTANCE_WEIGHTS = {
    "fast": 4,
    "quantize": 3,
    "memory.offload": 4,
    "memory.recompute": 3,
    "strategy.engine": 2,
    "method": 2,
    "task": 2,
    "compile": 2,
    "tp": 2,
    "pp": 2,
    "devices": 1,
    "nodes": 1,
    "data": 1,
    "seq_len": 1,
    "optimizer": 0.5,
}


@dataclass
class Row:
    """One cell's prediction."""

    overrides: list[str]
    label: str | None
    forecast: Forecast
    budget: MemoryBudget | None
    notes: list[str]
    estimates: list[str] = field(default_factory=list)
    remedies: list[Remedy] = field(default_factory=list)
    advice: str = ""
    ideal_seconds: float | None = None
    likely_seconds: float | None = None
    timed_by: str | None = None
    """The folder of the measured cell whose TFLOPS give `likely_seconds`."""

    @property
    def fits(self) -> bool | None:
        return self.budget.holds(self.forecast.peak) if self.budget and self.forecast.peak else None

    @property
    def flops_per_token(self) -> float | None:
        return self.forecast.flops / self.forecast.tokens if self.forecast.tokens else None

    def as_json(self) -> dict[str, Any]:
        """The row for `--json`, with None for what is not known."""
        forecast, budget, host = self.forecast, self.budget, self.forecast.host
        return {
            "overrides": self.overrides,
            "status": forecast.status,
            "error": forecast.error,
            "trainable_params": forecast.trainable_params,
            "total_params": forecast.total_params,
            "memory_peak_bytes": forecast.peak or None,
            **{f"memory_{part}_bytes": forecast.parts.get(part) for part in PARTS},
            "memory_needed_bytes": budget.needed(forecast.peak) if budget and forecast.peak else None,
            "memory_available_bytes": budget.size if budget else None,
            "fits": self.fits,
            "host_memory_peak_bytes": host and host.peak,
            **{f"host_memory_{part}_bytes": host and getattr(host, part) for part in _HOST_PARTS},
            "would_fit": [
                {"overrides": each.change.overrides, "memory_peak_bytes": each.peak, "same_result": each.same_result}
                for each in self.remedies
            ],
            "worst_micro_batch": forecast.worst_lengths or None,
            "steps": forecast.steps or None,
            "tokens": forecast.tokens or None,
            "total_flops": forecast.flops or None,
            "reference_flops": forecast.reference_flops or None,
            "flops_per_token": self.flops_per_token,
            "ideal_tokens_per_sec": self.ideal_seconds and forecast.tokens / self.ideal_seconds,
            "ideal_time_sec": self.ideal_seconds,
            "likely_time_sec": self.likely_seconds,
            "timed_by": self.timed_by,
            "estimates": self.estimates,
            "notes": [*self.notes, *forecast.notes],
        }


class Planner:
    def __init__(self, workers: Workers, display: Display) -> None:
        self._workers, self._display = workers, display
        self._finder, self._preparer = InputFinder(with_weights=False), Preparer(workers)
        self._forecaster = Forecaster(workers, self._preparer)
        self._remedies = Remedies(self._forecaster, self._cell_for)
        self._timed = cache(_timed_cells)

    def rows(self, requests: Sequence[Request]) -> list[Row]:
        """Predict each request. Those that a sweep would run as one cell give one row."""
        requests = [_training_only(request) for request in requests]
        self._finder.find_all([request.spec for request in requests], self._workers.warm_up, self._display.waiting)
        distinct: dict[object, Cell] = {}
        for cell in map(self._cell_for, requests):
            distinct.setdefault(cell.key, cell)
        cells = list(distinct.values())
        self._display.automatic_choices(cells)
        self._display.waiting("Loading the libraries and preparing the data")
        for cell in (cell for cell in cells if not cell.why_unsupported):
            prepared = self._preparer.prepare(cell)
            is_rough = cell.inputs.model.tokenizer == ROUGH_TOKENIZER  # Its warnings on the data would be wrong.
            self._display.prepared(cell, prepared.model_copy(update={"warnings": []} if is_rough else {}))
        self._display.waiting("Tracing the steps")
        self._forecaster.forecasts(cells)
        return list(map(self._row, cells))

    def _cell_for(self, request: Request) -> Cell:
        spec, machine = request.spec, self._workers.machine
        device = planned_device(spec.hardware, machine).shared_by(spec.devices)
        return Cell(request, self._finder.inputs(spec), device, machine.versions, only_planned=True)

    def _row(self, cell: Cell) -> Row:
        spec, forecast, budget = cell.spec, self._forecaster.forecast(cell), MemoryBudget.of(cell.spec, cell.device)
        row = Row(
            cell.overrides, spec.label, forecast, budget, [*cell.notes(), *[_AUTO_BATCH_NOTE] * cell.request.tunes]
        )
        if forecast.status != "ok":
            return row
        row.estimates = [*forecast.estimates, *[_ROUGH_LENGTHS] * (cell.inputs.model.tokenizer == ROUGH_TOKENIZER)]
        if forecast.reference_flops:
            row.notes.append(_REFERENCE_NOTE.format(show_flops(forecast.reference_flops)))
        if budget is not None and not row.fits:
            row.remedies = self._remedies.find(cell, budget)
            row.advice = self._remedies.describe(cell, row.remedies)
        elif forecast.host and spec.hardware.kind in ("cpu", self._workers.machine.devices[0].kind):
            row.notes += filter(None, [host_shortfall(forecast.host.peak)])
        peaks = self._preparer.prepare(cell).peak_tflops, spec.hardware.peak_tflops.get("fp8")
        if alone := seconds_at_peak(forecast.flops, forecast.fp8_flops, *peaks):
            row.ideal_seconds = alone / spec.ranks
        timed = self._timed(cell.output_dir)
        if like := _most_similar(cell.recorded_spec(), cell.device.name, forecast.total_params or 1, timed):
            row.timed_by = like.name
            row.likely_seconds = forecast.flops / 1e12 / (timed[like].metrics["model_tflops"] or 1) / spec.ranks
        return row


def _training_only(request: Request) -> Request:
    """Drop what a plan does not need: scoring, with its test set; a trial's short length; a checkpoint."""
    spec = request.spec.model_copy(update={"scorer": "none", "trial": None, "continue_from": None})
    return request.model_copy(update={"spec": spec})


def _timed_cells(output_dir: Path) -> dict[Path, Result]:
    return {
        folder.path: r for folder, r in readable_cells(output_dir) if r.status == "ok" and r.metrics["model_tflops"]
    }


def _most_similar(spec: dict[str, Any], device: str, parameters: int, timed: dict[Path, Result]) -> Path | None:
    """The timed cell on the same hardware whose size and settings are nearest to this recorded spec's."""
    settings = flat_settings(spec)

    def size_gap(result: Result) -> float:
        return abs(math.log2((result.metrics["total_params"] or 1) / parameters))

    def distance(path: Path) -> float:
        theirs = flat_settings(timed[path].spec)
        differing = sum(weight for key, weight in _DISTANCE_WEIGHTS.items() if theirs.get(key) != settings.get(key))
        return differing + 2 * size_gap(timed[path]) + abs(math.log2(theirs["batch"] / settings["batch"]))

    def is_comparable(path: Path) -> bool:
        same = _hardware(timed[path].spec, timed[path].environment.get("device")) == _hardware(spec, device)
        return same and size_gap(timed[path]) <= math.log2(_MAX_SIZE_RATIO)

    return min(filter(is_comparable, timed), key=distance, default=None)


def _hardware(spec: dict[str, Any], device: str | None) -> tuple[object, ...]:
    """What must match for timings to carry over. A GPU is known by its hardware file, any other device by name."""
    hardware, precision = spec["hardware"], spec["precision"]
    return hardware["name"] if hardware["device_pattern"] else device, precision["dtype"], precision.get("fp8", False)


def print_plan(rows: Sequence[Row], console: Console) -> None:
    settings = distinguishing([typed_settings(row.overrides, row.label) for row in rows])
    has_likely = any(row.likely_seconds for row in rows)
    memory = [*PARTS, "peak memory", "host memory"]
    columns = ["trainable params", "total params", *memory, "FLOPs /token", "total FLOPs", "time at peak"]
    table = new_table([*settings[0], "fits"], [*columns, *["likely time"] * has_likely])
    numbers: dict[str, int] = {}
    for row, own in zip(rows, settings, strict=True):
        footnotes = ",".join(str(numbers.setdefault(remark, len(numbers) + 1)) for remark in _remarks(row))
        verdict = {True: "yes", False: "no", None: "unknown"}[row.fits] if row.forecast.peak else row.forecast.status
        texts = [*(value or "-" for value in own.values()), verdict + (f" [{footnotes}]" if footnotes else "")]
        likely = [_shown(show_duration, row.likely_seconds)] * has_likely
        table.add_row(*map(plain, [*texts, *_numbers(row), *likely]), style="" if row.fits else "red")
    print_whole(table, console)
    for line in (*_legend(rows), *(f"[{number}] {remark}" for remark, number in numbers.items())):
        console.print(plain(line), soft_wrap=True)


def _shown(show: Callable[[float], str], value: float | None) -> str:
    return "-" if value is None else show(value)


def _numbers(row: Row) -> list[str]:
    forecast = row.forecast
    return [
        *(_shown(show_count, count) for count in (forecast.trainable_params, forecast.total_params)),
        *(_shown(show_bytes, size) for size in (*map(forecast.parts.get, PARTS), forecast.peak or None)),
        _shown(show_bytes, forecast.host.peak if forecast.host else None),
        *(_shown(show_flops, flops) for flops in (row.flops_per_token, forecast.flops or None)),
        _shown(show_duration, row.ideal_seconds),
    ]


def _remarks(row: Row) -> list[str]:
    timed = row.timed_by and f"The likely time is at the measured rate of {row.timed_by}."
    return list(filter(None, [row.forecast.error, row.advice, *row.notes, *row.forecast.notes, timed]))


def _legend(rows: Sequence[Row]) -> list[str]:
    budgets = " or ".join(dict.fromkeys(row.budget.name for row in rows if row.budget))
    estimates = dict.fromkeys(estimate for row in rows for estimate in row.estimates)
    return [
        "Memory is one device's live tensors at their peak, traced on the worst micro-batch. Times are of the steps.",
        "Host memory is an estimate of all the first node's processes, from loading to saving.",
        *([f"A cell fits {budgets} if it leaves the allocator an allowance, which is an estimate."] if budgets else []),
        *(f"Estimate: {estimate}" for estimate in estimates),
    ]
