"""List the sweeps below a folder, and select cells by sweep, name or source."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout

from lexp.results.damage import has_damaged_result
from lexp.results.finding import current_cells, is_trial, scan_cells, without_trials
from lexp.results.folder import CellFolder, cell_lock
from lexp.results.record import Result
from lexp.results.sweeps import Member, SweepRecord, read_sweeps
from lexp.sweep.executors.slurm_queue import is_queued
from lexp.utils.digest import digest
from lexp.utils.errors import InputError, suggestion

LATEST = "latest"


@dataclass(frozen=True)
class StoredSweep:
    """A sweep on disk. Cells with no sweep's record, such as imports and lexp 0.2's, form one for each name."""

    record: SweepRecord
    folders: dict[str, CellFolder]
    """By identity. A cell that has not started, or was deleted, has none."""
    source: str | None = None
    """The format that its cells were imported from."""
    is_recorded: bool = True
    """False if its cells share only their name, and so may be those of several commands."""

    @cached_property
    def results(self) -> dict[CellFolder, Result]:
        """The finished cells, in the sweep's order, with its overrides and labels."""
        found = ((folder, self.record.cells[cell], folder.result()) for cell, folder in self.folders.items())
        return {folder: member.describe(result) for folder, member, result in found if result and result.spec}

    def named(self, name: str) -> "StoredSweep":
        """The part of the sweep that has this `name`."""
        cells = {cell: member.named(name) for cell, member in self.record.cells.items() if name in member.names}
        folders = {cell: folder for cell, folder in self.folders.items() if cell in cells}
        return replace(self, record=self.record.model_copy(update={"cells": cells}), folders=folders)


def list_sweeps(paths: Sequence[Path]) -> list[StoredSweep]:
    """The sweeps that have a cell at or below `paths`, with the one that ran last at the end."""
    by_parent: dict[Path, dict[str, CellFolder]] = {}
    for folder in sorted(current_cells(paths), key=lambda folder: len(folder.path.name)):
        folders, cell = by_parent.setdefault(folder.path.parent, {}), _identity(folder)
        folders[folder.path.name if cell in folders else cell] = folder  # A copy under a longer name is in no sweep.
    sweeps = []
    for output_dir, folders in by_parent.items():
        records = read_sweeps(output_dir)
        sweeps += [StoredSweep(each, {c: folders[c] for c in each.cells if c in folders}) for each in records]
        recorded = {cell for record in records for cell in record.cells}
        sweeps += _by_name({cell: folder for cell, folder in folders.items() if cell not in recorded})
    return sorted((sweep for sweep in sweeps if sweep.folders), key=lambda sweep: sweep.record.last_run_at)


def _identity(folder: CellFolder) -> str:
    """The identity that ends a folder's name. One that was renamed or set aside belongs to no record."""
    found = re.search(r"-([0-9a-f]{12})$", folder.path.name)
    return found[1] if found else folder.path.name


def _by_name(folders: dict[str, CellFolder]) -> Iterable[StoredSweep]:
    groups: dict[tuple[str, str | None], dict[str, Result]] = {}
    for cell, folder in folders.items():
        if (record := folder.record()) and record.spec and not is_trial(record):
            groups.setdefault((record.spec["name"], record.source), {})[cell] = record
    for (name, source), results in groups.items():
        in_order = sorted(results, key=lambda cell: results[cell].started_at or 0)
        sweep = SweepRecord(
            id=digest([name, source, folders[in_order[0]].path.parent.name])[:8],
            last_run_at=max(each.ended_at or each.started_at or 0 for each in results.values()),
            has_ended=True,
            cells={cell: Member(overrides=results[cell].overrides, settings={"name": name}) for cell in in_order},
        )
        yield StoredSweep(sweep, {cell: folders[cell] for cell in in_order}, source, is_recorded=False)


def find_sweep(sweeps: Sequence[StoredSweep], wanted: str) -> StoredSweep:
    """Find a sweep by the start of its id. `latest`, or a name, gives the latest such sweep."""
    named = [sweep.named(wanted) for sweep in sweeps if wanted in sweep.record.names]
    if latest := (sweeps if wanted == LATEST else named):
        return latest[-1]
    found = [sweep for sweep in sweeps if wanted and sweep.record.id.startswith(wanted)]
    if len(ids := {sweep.record.id for sweep in found}) > 1:
        raise InputError(f"'{wanted}' starts the ids of several sweeps: {', '.join(sorted(ids))}. Give more of it.")
    if not found:
        names = {name for sweep in sweeps for name in sweep.record.names}
        raise InputError(f"There is no sweep '{wanted}'.{suggestion(wanted, names)} lexp ls lists them.")
    return found[-1]


class Selection(NamedTuple):
    finished: dict[CellFolder, Result]
    damaged: list[CellFolder]
    sweep: StoredSweep | None = None


def select(
    paths: Sequence[Path], name: str | None = None, sweep: str | None = None, source: str | None = None
) -> Selection:
    """The cells at or below `paths` that match all that is given. The `source` of lexp's own is `lexp`."""
    if name is None and sweep is None and source is None:
        return Selection(*scan_cells(paths))
    sweeps = select_sweeps(paths, name, sweep, source)
    finished = {folder: result for each in sweeps for folder, result in each.results.items()}
    others = dict.fromkeys(folder for each in sweeps for folder in each.folders.values() if folder not in finished)
    finished = without_trials(finished) if sweep is None else finished
    return Selection(finished, list(filter(has_damaged_result, others)), None if sweep is None else sweeps[0])


def select_sweeps(
    paths: Sequence[Path], name: str | None = None, sweep: str | None = None, source: str | None = None
) -> list[StoredSweep]:
    sweeps = list_sweeps(paths)
    if name is not None:
        _check_known("name", name, [each for stored in sweeps for each in stored.record.names])
        sweeps = [part for each in sweeps if (part := each.named(name)).folders]
    if source is not None:
        _check_known("source", source, [each.source or "lexp" for each in sweeps])
        sweeps = [each for each in sweeps if (each.source or "lexp") == source]
    return sweeps if sweep is None else [find_sweep(sweeps, sweep)]


def _check_known(what: str, wanted: str, known: Sequence[str]) -> None:
    if wanted not in known:
        others = f" These have {', '.join(dict.fromkeys(known))}." if known else ""
        raise InputError(f"No results have the {what} '{wanted}'.{others}")


def is_running(folder: CellFolder, record: Result) -> bool:
    """Whether a sweep, or a Slurm job, is at work on the cell."""
    if folder.result_file.exists():
        return is_queued(folder)
    try:
        with cell_lock(folder.path.parent, record.cell).acquire(blocking=False):
            return is_queued(folder)
    except Timeout:
        return True
    except OSError:  # The folder is read-only.
        return False


def state_of(folder: CellFolder | None, record: Result | None) -> str:
    """A cell's status, or else why it has no result."""
    if folder is None:
        return "not started"
    if record is None or not record.spec:
        return "damaged"
    if is_running(folder, record):
        return "running"
    if record.status == "pruned" and record.undecided:
        return "paused"
    return "only timed" if record.status == "ok" and record.timed_for else record.status
