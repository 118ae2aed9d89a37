"""Find the files in a cell's folder that were cut off or overwritten, as an interrupted copy leaves them."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from lexp.results import lines
from lexp.results.folder import CellFolder
from lexp.results.labels import short_path
from lexp.results.record import Result
from lexp.utils.errors import InputError


def has_damaged_result(folder: CellFolder) -> bool:
    result = folder.result()
    if result is not None:
        return not result.spec
    return folder.result_file.is_file() and folder.result() is None  # It may have just been written.


def refuse_damaged_result(folder: CellFolder) -> None:
    if has_damaged_result(folder):
        raise InputError(f"{folder.result_file} is damaged. Put back the copy in its MLflow run, or repeat its sweep.")


def left_out(folder: CellFolder) -> str:
    """Return the warning for a cell whose result is damaged."""
    return (
        f"{short_path(folder.result_file)} is damaged, so that cell is left out, and it may be the best. "
        "Repeat its sweep, or put back the copy in its MLflow run."
    )


def damaged_files(folder: CellFolder, result: Result, steps: Sequence[lines.Line]) -> list[Path]:
    """List an `ok` cell's damaged files, other than its result. `steps` are the lines left in its metrics.jsonl."""
    checks: dict[Path, Callable[[], object]] = {
        folder.steps_file: lambda: lines.is_whole(folder.steps_file, steps) and _has_every_step(result, steps),
        folder.series_file: lambda: lines.is_whole(folder.series_file),
        folder.predictions_file: lambda: lines.is_whole(folder.predictions_file),
        folder.held_out_file: folder.held_out,
        folder.scores_file: folder.scores,
        folder.baseline_file: folder.baseline,
        folder.source_file: lambda: _is_json(folder.source_file),
    }
    return [file for file, is_whole in checks.items() if result.status == "ok" and file.exists() and not is_whole()]


def _has_every_step(result: Result, steps: Sequence[lines.Line]) -> bool:
    """Detect a file that was cut between two lines, which no longer gives the result's `train_loss`."""
    if result.source or (expected := result.metrics["train_loss"]) is None:
        return True
    if not steps or steps[-1]["step"] - steps[0]["step"] >= len(steps):
        return False
    return math.isclose(lines.mean_loss(steps), expected)


def _is_json(file: Path) -> bool:
    try:
        json.loads(file.read_bytes())
    except ValueError:
        return False
    return True
