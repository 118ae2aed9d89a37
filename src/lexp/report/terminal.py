"""The table that ends a sweep."""

from rich.console import Console
from rich.text import Text

from lexp.report.comparison import Comparison
from lexp.report.grid import BEST, grid_of
from lexp.report.tables import new_table, print_whole


def print_table(comparison: Comparison, console: Console) -> None:
    grid = grid_of(comparison)
    table = new_table(grid.word_headings, grid.figure_headings)
    for entry, words, figures in grid.rows:
        aside = entry is None or comparison.verdicts.get(entry) == "other rate"
        table.add_row(
            *map(Text, words),
            *(Text(figure, "bold green" if figure.startswith(BEST) else "") for figure in figures),
            style="dim" if aside else "red" if entry and not entry.ok else "",
        )

    print_whole(table, console)
    for line in (*grid.legend, *grid.footnotes):
        console.print(Text(line), soft_wrap=True)
    for warning in comparison.warnings:
        console.print(Text(f"Warning: {warning}", "yellow"), soft_wrap=True)
