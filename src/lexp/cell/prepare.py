"""Run a `prepare` job for each distinct model and data set, which checks and tokenises them before any training."""

import tempfile
from pathlib import Path

from lexp.cell.cell import Cell
from lexp.runtime.job import Prepared
from lexp.runtime.supervisor import Supervisor
from lexp.runtime.workers import Workers
from lexp.utils.digest import digest
from lexp.utils.errors import InputError

_PREPARED_KEYS = {
    "task",
    "model",
    "vision",
    "data",
    "seq_len",
    "precision",
    "hardware",
    "callbacks",
    "loggers",
    "optimizer",
    "scorer",
    "generation",
}


class Preparer:
    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._prepared: dict[str, Prepared] = {}

    def prepare(self, cell: Cell) -> Prepared:
        spec = cell.spec
        method = [spec.method.target, spec.method.args, spec.lora]
        needs_length = spec.continue_from or spec.data.weights
        length = [spec.continue_from, spec.steps, spec.epochs, spec.global_batch, spec.trial] if needs_length else None
        schedule = [spec.schedule, spec.steps, spec.epochs, spec.global_batch] if spec.has_own_schedule else None
        limit = spec.trainer.limit_val_batches and [spec.trainer.limit_val_batches, spec.global_batch]
        key = digest([spec.model_dump(include=_PREPARED_KEYS), method, length, schedule, limit, cell.device.threads])
        if key not in self._prepared:
            peaks, setup = self._workers.peak_tflops, digest([spec.hardware, spec.precision.dtype, cell.device.threads])
            self._prepared[key] = self._run(cell, peaks.get(setup))
            peaks[setup] = self._prepared[key].peak_tflops
        return self._prepared[key]

    def _run(self, cell: Cell, known_peak: float | None) -> Prepared:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            job = cell.job("prepare", folder, known_peak)
            untimed = job.model_copy(update={"spec": job.spec.model_copy(update={"timeout": None})})
            if failure := Supervisor(untimed, self._workers).finish():
                raise InputError(f"The model and data could not be prepared. {failure[1]}")
            prepared = Prepared.model_validate_json(Prepared.file_in(folder).read_bytes())
        if prepared.error:
            raise InputError(prepared.error)
        return prepared
