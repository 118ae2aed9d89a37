"""Find the cell that a user names: by its folder, the start of its id, `best` or `NAME/best`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from lexp.results.finding import current_cells
from lexp.results.folder import CellFolder
from lexp.results.labels import short_path
from lexp.spec.keys import is_housekeeping
from lexp.sweep.catalog import LATEST, StoredSweep, find_sweep, list_sweeps
from lexp.utils.errors import InputError
from lexp.utils.locations import user_path
from lexp.utils.secrets import redact_override

if TYPE_CHECKING:
    from lexp.report.comparison import Comparison

_BEST = re.compile(r"(?:(.+)/)?best")
_ID = re.compile(r"[0-9a-f]{4,16}")


class Found(NamedTuple):
    path: Path
    remark: str | None = None
    """Which cell that is, if it was not named by its path."""


def find_cell(text: str, output_dir: Path, command: Sequence[str] | None = None) -> Found:
    """Resolve a name to a path. An existing path wins, and so does any text that has none of the other forms.

    `command` is that of a sweep which starts from the cell. `best` passes over that sweep itself, so that it means
    the same when the command is repeated.
    """
    path, best = user_path(text), _BEST.fullmatch(text)
    if path.exists() or not (best or _ID.fullmatch(text)):
        return Found(path)
    if not output_dir.is_dir():
        raise InputError(f"'{text}' is looked for in {short_path(output_dir)}, and there is no such folder.")
    if not best:
        return _by_id(text, output_dir)
    sweeps = [each for each in list_sweeps([output_dir]) if not each.source and not _ran(each, command)]
    if not sweeps:
        raise InputError(f"'{text}' is a sweep's winner, and {short_path(output_dir)} has no sweep to take it from.")
    sweep = find_sweep(sweeps, best[1] or LATEST)
    folder, label = winner(sweep)
    so_far = "" if sweep.record.has_ended else " so far"
    return Found(folder.path, f"{text} is {short_path(folder.path)}: {label}, the best{so_far} of {_called(sweep)}.")


def is_hub_id(text: str, output_dir: Path) -> bool:
    """Whether `OWNER/best` must be a model on the hub, since no sweep has that name or id."""
    if not (best := _BEST.fullmatch(text)) or not best[1]:
        return False
    records = [sweep.record for sweep in list_sweeps([output_dir])] if output_dir.is_dir() else []
    return not any(best[1] in (LATEST, *each.names) or each.id.startswith(best[1]) for each in records)


def comparison_of(sweep: StoredSweep) -> "Comparison | None":
    """None if no cell has finished."""
    # Imported late, since SciPy would slow every mistake's message.
    from lexp.report.comparison import Comparison
    from lexp.report.entries import Run

    return Comparison(Run(*cell) for cell in sweep.results.items()) if sweep.results else None


def winner(sweep: StoredSweep) -> tuple[CellFolder, str]:
    """The folder and label of the sweep's top row in quality. Of several seeds it is the first, not the luckiest."""
    comparison = comparison_of(sweep)
    if comparison is None or not comparison.ranking:
        why = (comparison and comparison.why_unranked) or "none of its cells has trained to the end"
        raise InputError(
            f"There is no winner of {_called(sweep)}: {why}. Name a cell by its id, or another sweep's as SWEEP/best. "
            "lexp ls lists both."
        )
    top = comparison.ranking[0]
    return top.runs[0].folder, top.label


def _by_id(start: str, output_dir: Path) -> Found:
    found = [each.path for each in current_cells([output_dir]) if each.path.name.rpartition("-")[2].startswith(start)]
    if len(found) > 1:
        names = ", ".join(short_path(path) for path in found[:5])
        raise InputError(f"'{start}' starts the ids of {len(found)} cells, such as {names}. Give more of it.")
    if not found:
        is_sweep = any(sweep.record.id.startswith(start) for sweep in list_sweeps([output_dir]))
        hint = f"It is a sweep's, whose winner is {start}/best." if is_sweep else "lexp ls lists them."
        raise InputError(f"No cell in {short_path(output_dir)} has an id that starts with '{start}'. {hint}")
    return Found(found[0], f"{start} is {short_path(found[0])}.")


def is_same_command(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether two commands' settings ask for the same cells."""
    first_set, second_set = ({redact_override(w) for w in words if not is_housekeeping(w)} for words in (first, second))
    return first_set == second_set


def _ran(sweep: StoredSweep, command: Sequence[str] | None) -> bool:
    return command is not None and any(each and is_same_command(each, command) for each in sweep.record.commands)


def _called(sweep: StoredSweep) -> str:
    return f"sweep {sweep.record.id} ({', '.join(sweep.record.names)})"
