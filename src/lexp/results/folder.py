"""The files in a cell's folder, which is the source of truth about the cell."""

import json
import os
import re
import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TypeVar

from filelock import BaseFileLock, FileLock
from pydantic import BaseModel

from lexp.results import atomic
from lexp.results.record import SCHEMA, Baseline, HeldOutLosses, Progress, Result, Scores, Status
from lexp.utils.errors import InputError

Record = TypeVar("Record", bound=BaseModel)

_RESERVED_BYTES = 2**17


class NewerSchemaError(InputError):
    """A later release wrote the file, so this one must neither read nor overwrite it."""


@dataclass(frozen=True)
class _Entry:
    """A class attribute that reads as a path inside the folder."""

    name: str

    def __get__(self, folder: "CellFolder", _: type | None = None) -> Path:
        return folder.path / self.name


@dataclass(frozen=True)
class CellFolder:
    path: Path

    result_file = _Entry("result.json")
    progress_file = _Entry("progress.json")
    held_out_file = _Entry("held_out.json")
    scores_file = _Entry("scores.json")
    baseline_file = _Entry("baseline.json")
    reference_file = _Entry("reference.npz")
    """The reference model's log-probability of each answer."""
    predictions_file = _Entry("predictions.jsonl")
    report_file = _Entry("report.html")
    """In a sweep's best cell, the report that goes to MLflow with it."""
    steps_file = _Entry("metrics.jsonl")
    series_file = _Entry("series.jsonl")
    """Metrics that are not logged at every step, such as the held-out loss."""
    config_file = _Entry("config.yaml")
    source_file = _Entry("source.json")
    """All that an imported file said of this run."""
    log_file = _Entry("cell.log")
    slurm_file = _Entry("slurm.json")
    """Names the cell's latest Slurm job."""
    weights = _Entry("weights")
    adapter_config = _Entry("weights/adapter_config.json")
    """It exists only if the weights are an adapter."""
    profile = _Entry("profile")
    random_base = _Entry("base")
    """The base under an adapter, if it was drawn at random and so exists nowhere else."""
    checkpoints = _Entry("checkpoints")
    callback_checkpoints = _Entry("model_checkpoints")
    """For a user's own ModelCheckpoint that names no folder."""
    final_checkpoint = _Entry("checkpoints/final.ckpt")
    held_out_tokens = _Entry("held_out_tokens.npz")
    """Lets an adapter be scored again after merging, whatever has become of the data."""
    trained_rows = _Entry("trained_rows.npy")
    """A hash of each training example, by which `lexp eval` finds those that a new file repeats."""
    evaluation_file = _Entry("evaluation.json")
    """In place of `result.json`, in the folder of an evaluation, which is no cell."""
    _reserve = _Entry(".reserve")

    def logs(self) -> list[Path]:
        """Return every rank's log."""
        return sorted(self.path.glob("*.log"))

    def reserve_space(self) -> None:
        """Set aside room for the result, so that a cell that fills the disk can say so."""
        self._reserve.write_bytes(os.urandom(_RESERVED_BYTES))

    def drop_checkpoints(self) -> None:
        """Remove all checkpoints but the one that `keep_checkpoints` asked for."""
        for file in self.checkpoints.glob("*") if self.final_checkpoint.exists() else [self.checkpoints]:
            if file != self.final_checkpoint:
                atomic.remove(file)

    def set_aside(self) -> Path:
        """Rename the folder to make way for a new run of the cell, and return its new path."""
        names = (self.path.with_name(f"{self.path.name}.earlier-{n}") for n in count(1))
        return self.path.rename(next(name for name in names if not name.exists()))

    @property
    def is_set_aside(self) -> bool:
        return bool(re.search(r"\.earlier-\d+$", self.path.name))

    def result(self) -> Result | None:
        return read_record(self.result_file, Result)

    def progress(self) -> Progress | None:
        return read_record(self.progress_file, Progress)

    def held_out(self) -> HeldOutLosses | None:
        return read_record(self.held_out_file, HeldOutLosses)

    def scores(self) -> Scores | None:
        return read_record(self.scores_file, Scores)

    def baseline(self) -> Baseline | None:
        return read_record(self.baseline_file, Baseline)

    def record(self) -> Result | None:
        """Return the result, or the draft of an unfinished cell."""
        progress = self.progress()  # First, since it goes only once the result is there.
        return self.result() or (progress.draft if progress else None)

    def write_progress(self, progress: Progress) -> None:
        atomic.write_text(self.progress_file, progress.model_dump_json())

    def write_result(self, result: Result) -> None:
        self._reserve.unlink(missing_ok=True)
        atomic.write_text(self.result_file, result.model_dump_json(indent=2) + "\n")
        self.progress_file.unlink(missing_ok=True)

    def finish(self, draft: Result, status: Status, error: str | None = None) -> Result:
        result = draft.model_copy(update={"status": status, "error": error, "ended_at": time.time()})
        self.write_result(result)
        return result


def cell_lock(output_dir: Path, cell: str) -> BaseFileLock:
    """Return the lock that must be held to write to the cell's folder or its MLflow run."""
    (output_dir / ".locks").mkdir(parents=True, exist_ok=True)
    return FileLock(output_dir / ".locks" / f"{cell}.lock")


def read_record(path: Path, kind: type[Record]) -> Record | None:
    try:
        content = json.loads(path.read_bytes())
        _refuse_newer(path, content)
        return kind.model_validate(content)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def _refuse_newer(path: Path, content: object) -> None:
    record = content.get("draft", content) if isinstance(content, dict) else None
    if isinstance(record, dict) and isinstance(schema := record.get("schema"), int) and schema > SCHEMA:
        raise NewerSchemaError(
            f"{path} was written by a newer lexp, in schema {schema}. This one reads up to {SCHEMA}. Upgrade lexp."
        )
