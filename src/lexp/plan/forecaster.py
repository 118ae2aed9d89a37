"""Run `forecast` jobs, several at a time, and cache their predictions."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from lexp.cell.cell import Cell
from lexp.cell.identity import identity
from lexp.cell.prepare import Preparer
from lexp.plan.budget import MemoryBudget
from lexp.plan.forecast import Forecast
from lexp.results.cache import cached, cached_folder
from lexp.runtime.supervisor import Supervisor
from lexp.runtime.workers import Workers
from lexp.spec.keys import SCHEDULE_KEYS
from lexp.spec.schema import Spec
from lexp.utils.digest import digest
from lexp.utils.errors import InputError

_MAX_CONCURRENT = min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
_TIMEOUT_SEC = 120
_IRRELEVANT_SETTINGS = {
    key: Spec.model_fields[key].default
    for key in (*SCHEDULE_KEYS, "lr_scale", "warmup", "weight_decay", "memory_limit", "trial", "callbacks")
} | {"lr": 1.0, "scorer": "none"}


class Forecaster:
    def __init__(self, workers: Workers, preparer: Preparer) -> None:
        self._workers, self._preparer = workers, preparer
        self._forecasts: dict[str, Forecast] = {}

    def forecast(self, cell: Cell) -> Forecast:
        return self.forecasts([cell])[0]

    def forecasts(self, cells: Sequence[Cell]) -> list[Forecast]:
        """Predict each cell. One that cannot be predicted raises nothing, and its forecast says why."""
        keys = {cell: _key(cell) for cell in cells if not cell.why_unsupported}
        missing = {key: cell for cell, key in keys.items() if not self._load_cached(key)}
        if missing:
            with tempfile.TemporaryDirectory(prefix="lexp-") as scratch:
                self._trace(missing, Path(scratch))
        return [
            self._forecasts[keys[cell]] if cell in keys else Forecast(status="unsupported", error=cell.why_unsupported)
            for cell in cells
        ]

    def shortfall(self, cell: Cell) -> str | None:
        """Why the cell is predicted not to fit, if it is."""
        forecast, budget = self.forecast(cell), MemoryBudget.of(cell.spec, cell.device)
        if forecast.status == "ok" and budget is not None and not budget.holds(forecast.peak):
            return budget.shortfall(forecast.peak)
        return None

    def _load_cached(self, key: str) -> bool:
        if key not in self._forecasts:
            with suppress(OSError, ValueError):
                self._forecasts[key] = _read(cached_folder("forecasts", key))
        return key in self._forecasts

    def _trace(self, waiting: dict[str, Cell], scratch: Path) -> None:
        running: dict[str, Supervisor] = {}
        try:
            while waiting or running:
                while waiting and len(running) < _MAX_CONCURRENT:
                    key, cell = waiting.popitem()
                    try:
                        running[key] = self._start(cell, scratch / key)
                    except InputError as error:
                        self._forecasts[key] = Forecast(status="unsupported", error=str(error))
                if running and not any(job.is_over() for job in running.values()):
                    self._workers.poll()
                for key in [key for key, job in running.items() if job.is_over()]:
                    self._collect(key, running.pop(key), scratch / key)
        finally:
            for job in running.values():
                job.end()

    def _start(self, cell: Cell, folder: Path) -> Supervisor:
        prepared = self._preparer.prepare(cell)
        folder.mkdir()
        spec = cell.spec.model_copy(update=_IRRELEVANT_SETTINGS | {"timeout": _TIMEOUT_SEC})
        job = cell.job("forecast", folder, None).model_copy(update={"spec": spec, "prepared": prepared, "threads": 1})
        return Supervisor(job, self._workers)

    def _collect(self, key: str, job: Supervisor, folder: Path) -> None:
        if failure := job.finish():
            self._forecasts[key] = Forecast(status="failed", error=f"The step could not be traced. {failure[1]}")
            return
        self._forecasts[key] = forecast = _read(folder)

        def write(entry: Path) -> None:
            Forecast.file_in(entry).write_text(forecast.model_dump_json(), encoding="utf-8")

        if forecast.status != "failed":
            with suppress(InputError):  # The cache is read-only.
                cached("forecasts", key, write)


def _read(folder: Path) -> Forecast:
    return Forecast.model_validate_json(Forecast.file_in(folder).read_bytes())


def _key(cell: Cell) -> str:
    settings = identity(cell.spec.model_copy(update=_IRRELEVANT_SETTINGS), cell.inputs, cell.device)
    return digest([settings, cell.spec.hardware.kind, cell.inputs.model, cell.versions, _source_digest()])[:24]


@cache
def _source_digest() -> str:
    """Fingerprint lexp's source. Predictions depend on it, and in a clone it changes with no new version."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return digest([(file.name, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files])
