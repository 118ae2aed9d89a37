"""Rows from CSV and TSV. Every cell stays text."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO

from lexp.data.formats.row import MOST_CHARACTERS, TOO_LONG, Reading, Row
from lexp.spec.errors import InputError

_DELIMITERS = ",\t;|"
_HEADER_WITHIN = 30
_SAMPLE = 1000


@dataclass(frozen=True)
class Layout:
    delimiter: str
    header: Row
    quoted: bool = True
    padded: bool = False
    """Whether spaces after a delimiter belong to it, and not to the cell."""


def find_layout(text: IO[str], reading: Reading, *, guess: bool) -> Layout | None:
    """The delimiter under which some early line names known columns. With `guess`, else the likeliest."""
    best, best_score = None, (guess - 1, 0, False)
    for delimiter in _DELIMITERS:
        head: list[Row] = []
        with suppress(InputError):
            head.extend(islice(_records(text, Layout(delimiter, Row(0, []), padded=True), reading), _HEADER_WITHIN))
        for position, record in enumerate(head):
            even = all(len(other.value) == len(record.value) for other in head[position:])
            # Prose may well have a line that begins "Text, ...".
            is_table = guess or (even and position + 1 < len(head))
            score = (is_table and reading.is_header(record.value), sum(map(bool, record.value)), even)
            # A later line must do more than be even to take the place of an earlier one.
            if score > best_score and (score[:2] > best_score[:2] or (best and best.delimiter != delimiter)):
                best, best_score = Layout(delimiter, record), score
    return best if guess or best_score[0] > 0 else None


def delimited_rows(text: IO[str], layout: Layout, reading: Reading) -> Iterator[Row]:
    layout = _with_quoting(text, layout, reading)
    reading.header_line = layout.header.number
    names = [name.strip() for name in layout.header.value]
    for name in names:
        if name and names.count(name) > 1:
            raise reading.error(layout.header.number, f"the column '{name}' occurs twice")
    repeated_headers = 0
    for line, cells in _records(text, layout, reading):
        if line < layout.header.number:
            above = f"has its header on line {layout.header.number}; the lines above it are left out"
            reading.notes += [above] * (above not in reading.notes)
        elif [cell.strip("\ufeff ") for cell in cells] == names:
            repeated_headers += line > layout.header.number
        elif any(cell.strip() for cell in cells[len(names) :]):
            cause = f"{len(cells)} cells, but the header has {len(names)}"
            raise reading.error(line, f"{cause}. Put quotes around text that holds {layout.delimiter!r}")
        else:
            yield Row(line, {name: cell for name, cell in zip(names, cells, strict=False) if name})
    if repeated_headers:
        reading.notes.append(f"repeats its header {repeated_headers} time(s); those lines are left out")


def _with_quoting(text: IO[str], layout: Layout, reading: Reading) -> Layout:
    """Many tools write TSV with no quoting at all, and people type a space after each comma."""

    def is_even(candidate: Layout, lines: int | None) -> bool:
        records = islice(_records(text, candidate, reading), lines)
        try:
            return all(len(cells) == len(layout.header.value) for n, cells in records if n >= layout.header.number)
        except InputError:
            return False

    if layout.delimiter == "\t":
        unquoted = replace(layout, quoted=False)
        return unquoted if not is_even(layout, None) and is_even(unquoted, None) else layout
    return replace(layout, padded=_is_padded(text, layout, reading))


def _is_padded(text: IO[str], layout: Layout, reading: Reading) -> bool:
    """The header has a space after a delimiter, and the rows have one before a quote or after every delimiter."""
    text.seek(0)
    lines = islice(_lines(text), layout.header.number - 1, _SAMPLE)
    if f"{layout.delimiter} " not in next(lines, ""):
        return False
    # A space just inside a quote is the cell's own.
    has_own_space = any(f'{layout.delimiter}" ' in line for line in lines)
    starts: set[str] = set()
    with suppress(InputError):
        for line, cells in islice(_records(text, layout, reading), _SAMPLE):
            starts |= {cell[:2] for cell in cells[1:] if cell and line > layout.header.number}
    return ' "' in starts or (not has_own_space and all(start[0] == " " for start in starts))


def _lines(text: IO[str]) -> Iterator[str]:
    return iter(lambda: text.readline(MOST_CHARACTERS + 1), "")


def _records(text: IO[str], layout: Layout, reading: Reading) -> Iterator[Row]:
    """Each record that is not blank, with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    text.seek(0)
    reader = csv.reader(
        _lines(text),
        delimiter=layout.delimiter,
        quoting=csv.QUOTE_MINIMAL if layout.quoted else csv.QUOTE_NONE,
        skipinitialspace=layout.padded,
        strict=True,
    )
    line = 1
    try:
        for cells in reader:
            if sum(map(len, cells)) + len(cells) > MOST_CHARACTERS:
                raise reading.error(line, TOO_LONG)
            if any(cell.strip("\x1a \t") for cell in cells):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        unclosed = "a quote is never closed, or text follows it. Inside quotes, write a quote twice"
        raise reading.error(line, f"{TOO_LONG}, or {unclosed}" if "limit" in str(error) else unclosed) from None
