"""The comparison as rows of text, which the terminal, Markdown and the page each draw."""

from typing import NamedTuple

from lexp.report.comparison import Comparison
from lexp.report.entries import Entry
from lexp.report.measures import measure_of, show

BEST = "*"


class GridRow(NamedTuple):
    entry: Entry | None
    """None for the untrained model."""
    words: list[str]
    figures: list[str]


class Grid(NamedTuple):
    word_headings: list[str]
    figure_headings: list[str]
    rows: list[GridRow]
    legend: list[str]
    footnotes: list[str]


def grid_of(comparison: Comparison) -> Grid:
    keys, metrics = list(comparison.entries[0].settings), comparison.metrics
    extras = [*["seeds"] * comparison.has_seeds, "status", *["verdict"] * bool(comparison.verdicts)]
    rows = []
    for untrained in comparison.untrained:
        words = [untrained.label, *[""] * (len(keys) + len(extras) - 1)]
        rows.append(GridRow(None, words, [show(metric, untrained.estimates.get(metric)) for metric in metrics]))

    numbers: dict[str, int] = {}
    for entry in comparison.entries:
        marks = ",".join(str(numbers.setdefault(note, len(numbers) + 1)) for note in entry.notes)
        about = {
            "seeds": str(len(entry.runs)),
            "status": entry.first.status + (f" [{marks}]" if marks else ""),
            "verdict": comparison.verdicts.get(entry, ""),
        }
        words = [*(entry.settings[key] or "-" for key in keys), *(about[extra] for extra in extras)]
        figures = [BEST * (entry in comparison.best.get(m, ())) + show(m, entry.estimates.get(m)) for m in metrics]
        rows.append(GridRow(entry, words, figures))

    legend = comparison.explanations()
    if any(comparison.best.values()):
        legend.insert(0, f"{BEST} best, or tied for best, beyond the noise. Losses are held-out.")
    footnotes = [f"[{number}] {note}" for note, number in numbers.items()]
    return Grid([*keys, *extras], [measure_of(metric).title for metric in metrics], rows, legend, footnotes)
