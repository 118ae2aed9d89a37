"""Load stored cells as the runs of a comparison."""

from collections.abc import Sequence
from pathlib import Path

from lexp.report.comparison import Comparison, damage_warnings
from lexp.report.entries import Run
from lexp.results.damage import left_out
from lexp.results.folder import CellFolder
from lexp.sweep.catalog import select
from lexp.utils.errors import InputError


def load_runs(
    paths: Sequence[Path], name: str | None = None, sweep: str | None = None, source: str | None = None
) -> tuple[list[Run], list[CellFolder]]:
    """The finished cells that `select` chooses, in their sweep's order or else by start, and the damaged ones."""
    finished, damaged, chosen = select(paths, name, sweep, source)
    if not finished:
        where = f"sweep {chosen.record.id}" if chosen else ", ".join(map(str, paths))
        raise InputError(" ".join([f"There is no finished cell in {where}.", *map(left_out, damaged)]))
    runs = [Run(*cell) for cell in finished.items()]
    return runs if chosen else sorted(runs, key=lambda run: run.result.started_at or 0), damaged


def load_comparison(
    paths: Sequence[Path], name: str | None = None, sweep: str | None = None, source: str | None = None
) -> Comparison:
    runs, damaged = load_runs(paths, name, sweep, source)
    return Comparison(runs, damage_warnings(runs, damaged), damaged)
