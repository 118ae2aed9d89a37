"""Say in a comparison which of its cells' files are damaged."""

from collections.abc import Sequence
from pathlib import Path

from lexp.report.comparison import Comparison
from lexp.report.entries import Run, load_runs
from lexp.results.damage import left_out
from lexp.results.finding import damaged_cells
from lexp.results.folder import CellFolder
from lexp.results.labels import short_path


class CheckedComparison(Comparison):
    """Its warnings open with the damage."""

    def __init__(self, runs: Sequence[Run], unreadable: Sequence[CellFolder] = ()) -> None:
        super().__init__(runs)
        self.unreadable = unreadable
        """The cells that it lacks."""
        self.warnings[:0] = damage_warnings(runs, unreadable)


def load_comparison(paths: Sequence[Path]) -> CheckedComparison:
    return CheckedComparison(load_runs(paths), damaged_cells(paths))


def damage_warnings(runs: Sequence[Run], unreadable: Sequence[CellFolder]) -> list[str]:
    partial = [
        f"{short_path(file)} is damaged, so the curves, intervals or verdicts that need it are incomplete. "
        + ("Remove its folder and import it again." if run.result.source else "rerun=true trains the cell again.")
        for run in runs
        for file in run.damaged_files
    ]
    return [*map(left_out, unreadable), *partial]
