"""The table that ends a sweep."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.segment import Segments
from rich.table import Table
from rich.text import Text

from lexp.report.comparison import Comparison
from lexp.report.grid import BEST, grid_of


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


def new_table(word_headings: Sequence[str], figure_headings: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False, show_edge=False)
    for heading in word_headings:
        table.add_column(Text(heading), no_wrap=True)
    for heading in figure_headings:
        table.add_column(Text(heading.replace(" ", "\n", 1)), justify="right", no_wrap=True)
    return table


def print_whole(table: Table, console: Console) -> None:
    """Wider than the terminal if need be, since a figure must never be cut short."""
    width = console.measure(table, options=console.options.update_width(10_000)).maximum
    console.print()
    console.print(Segments(console.render(table, console.options.update_width(width))), crop=False)
