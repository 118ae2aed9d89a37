"""Find the files that can go without losing a result, and delete them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout

from lexp.report.recommendation import own_limit, recommend
from lexp.results import atomic
from lexp.results.finding import readable_cells
from lexp.results.folder import CellFolder, cell_lock
from lexp.results.record import Result
from lexp.sweep.catalog import StoredSweep, is_running, list_sweeps
from lexp.sweep.executors.slurm_queue import is_queued
from lexp.sweep.lookup import comparison_of
from lexp.utils.locations import cache_dir

KINDS = {
    "checkpoints": "of cells that were pruned or replaced by a rerun",
    "unfinished": "checkpoints of cells that the same command would resume",
    "kept": "checkpoints that keep_checkpoints left for continue_from",
    "weights": "of cells that lost their sweep or were trained again, unless another cell starts from them",
    "reports": "pages that lexp report writes again",
    "cache": "tokenised data and the like, for all your projects; it is rebuilt when needed",
}


class Spare(NamedTuple):
    """A file or folder that could be deleted."""

    kind: str
    path: Path
    cell: CellFolder | None = None
    record: Result | None = None
    """The cell's record when this was found."""


def find_spare(cells: Sequence[CellFolder], projects: Sequence[Path], is_whole: bool) -> list[Spare]:
    """What `cells` can spare, given the sweeps in `projects`. `is_whole` adds what belongs to no single cell."""
    records = {folder: record for project in projects for folder, record in readable_cells(project)}
    sweeps = list_sweeps(projects)
    losers = {folder for sweep in sweeps for folder in sweep.folders.values()} | set(filter(_is_replaced, records))
    losers -= {folder for sweep in sweeps for folder in _keeps_weights(sweep)}
    starts = {part for record in records.values() for part in _starting_points(record)}
    found = []
    for cell in cells:
        if (record := records.get(cell)) and not record.source and not is_running(cell, record):
            is_start = cell.path.name.partition(".earlier-")[0] in starts
            kinds = _of_cell(cell, record, is_start, cell in losers)
            found += [Spare(kind, path, cell, record) for kind, path in kinds]
    if is_whole:
        pages = (page for parent in {cell.path.parent for cell in cells} for page in parent.glob("reports/*.html"))
        found += [Spare("reports", page) for page in sorted(pages) if re.search(r"-[0-9a-f]{8}$", page.stem)]
        entries = sorted(cache_dir().glob("*/*/"))
        found += [Spare("cache", entry) for entry in entries if re.fullmatch(r"[0-9a-f]{24}", entry.name)]
    return [spare for spare in found if spare.path.exists() and not spare.path.is_symlink()]


def _of_cell(cell: CellFolder, record: Result, is_start: bool, has_lost: bool) -> Iterator[tuple[str, Path]]:
    yield "reports", cell.report_file
    if record.status != "ok":
        is_over = cell.is_set_aside or (record.status in ("pruned", "diverged") and not record.undecided)
        for path in (cell.checkpoints, cell.random_base):
            yield "checkpoints" if is_over else "unfinished", path
    elif not is_start:
        yield "kept", cell.final_checkpoint
        if has_lost:
            yield from (("weights", path) for path in (cell.weights, cell.random_base))


def _is_replaced(cell: CellFolder) -> bool:
    """Whether a rerun of this cell has ended well, and saved its own weights."""
    later = CellFolder(cell.path.with_name(cell.path.name.partition(".earlier-")[0]))
    return cell.is_set_aside and later.weights.is_dir() and bool((result := later.result()) and result.status == "ok")


def _keeps_weights(sweep: StoredSweep) -> Iterable[CellFolder]:
    """The sweep's top row, those not shown to be worse, and the recommended one. With no answer yet, every cell."""
    comparison = comparison_of(sweep) if sweep.is_recorded and sweep.record.has_ended else None
    if comparison is None or not comparison.ranking or len(sweep.results) < len(sweep.folders):
        return sweep.folders.values()
    recommended = recommend(comparison, own_limit(comparison))
    rows = [*comparison.leaders, *([recommended.choice.trained] if recommended else [])]
    return [run.folder for row in rows for run in row.runs]


def _starting_points(record: Result) -> set[str]:
    """The parts of the paths that a cell starts from. A cell's name is among them wherever the project has moved."""
    model = {} if record.source else record.spec.get("model", {})
    paths = model.get("id"), model.get("adapter"), record.spec.get("continue_from")
    return {part for path in paths if path for part in Path(path).parts}


def freed_bytes(paths: Iterable[Path]) -> int:
    """The space that deleting all these paths frees. A file with a hard link elsewhere frees none."""
    seen: Counter[tuple[int, int, int, int]] = Counter()
    for path in paths:
        for file in path.rglob("*") if path.is_dir() else [path]:
            with suppress(FileNotFoundError):
                if file.is_file() and not file.is_symlink():
                    stat = file.stat()
                    seen[stat.st_dev, stat.st_ino, stat.st_nlink, stat.st_size] += 1
    return sum(size for (_, _, links, size), count in seen.items() if count >= links)


def delete(spare: Spare) -> bool:
    """Delete it, unless a sweep has taken up its cell since it was found."""
    with suppress(Timeout), _holding(spare) as is_unchanged:
        if is_unchanged:
            # Renamed first, so that a kill leaves no half of a model under its own name.
            doomed = spare.path.with_name(f".{spare.path.name}.partial")
            atomic.remove(doomed)
            atomic.remove(spare.path.rename(doomed))
            return True
    return False


@contextmanager
def _holding(spare: Spare) -> Iterator[bool]:
    if spare.cell is None or spare.record is None:
        yield True
        return
    with cell_lock(spare.cell.path.parent, spare.record.cell).acquire(blocking=False):
        yield spare.cell.record() == spare.record and not is_queued(spare.cell)
