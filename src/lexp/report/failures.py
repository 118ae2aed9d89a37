"""Count the cells that ended without a result. A search's pruned cells ended as it meant them to."""

from collections import Counter

from lexp.report.comparison import Comparison
from lexp.report.entries import Entry

_ENDINGS = {
    "failed": "failed",
    "oom": "ran out of memory",
    "timeout": "timed out",
    "unsupported": "had unsupported settings",
    "interrupted": "ended at an interruption",
    "diverged": "diverged",
}


def failures(comparison: Comparison) -> list[Entry]:
    """The rows of those cells, with the gravest first."""
    return [entry for status in _ENDINGS for entry in comparison.entries if entry.first.status == status]


def is_expected(comparison: Comparison, entry: Entry) -> bool:
    """Whether the cell diverged at a learning rate that a search tried and did not choose."""
    setting = comparison.setting_of[entry]
    return entry.first.status == "diverged" and setting.is_searched and entry.lr != setting.shown.lr


def failure_count(comparison: Comparison) -> str:
    """Format as, for example, `3 of 20 cells did not finish (1 failed, 2 ran out of memory)`."""
    counts = Counter(
        _ENDINGS[entry.first.status] + " in the search for a learning rate" * is_expected(comparison, entry)
        for entry in failures(comparison)
    )
    cells, kinds = len(comparison.runs), ", ".join(f"{count} {ending}" for ending, count in counts.items())
    ending = next(iter(counts)) if len(counts) == 1 else f"did not finish ({kinds})"
    return f"{counts.total()} of {cells:,} cell{'s' * (cells > 1)} {ending}"
