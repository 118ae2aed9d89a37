"""Rich tables that show users' text literally and never truncate it."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.segment import Segments
from rich.table import Table
from rich.text import Text

from lexp.utils.printable import printable


def plain(text: str, style: str = "") -> Text:
    """Text on one line, with no markup or escape codes interpreted."""
    return Text(printable(text), style)


def new_table(text_headings: Sequence[str], number_headings: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False, show_edge=False)
    for heading in text_headings:
        table.add_column(plain(heading), no_wrap=True)
    for heading in number_headings:
        table.add_column(Text(printable(heading).replace(" ", "\n", 1)), justify="right", no_wrap=True)
    return table


def full_width(table: Table, console: Console) -> int:
    return console.measure(table, options=console.options.update_width(10_000)).maximum


def print_whole(table: Table, console: Console) -> None:
    """Print a table wider than the terminal if need be, so that no number is truncated."""
    width = full_width(table, console)
    console.print()
    console.print(Segments(console.render(table, console.options.update_width(width))), crop=False)
