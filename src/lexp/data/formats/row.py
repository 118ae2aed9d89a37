"""A row as its file holds it, where it stands, and how large it may be."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lexp.spec.errors import InputError

MOST_CHARACTERS = 8_000_000
MOST_NESTING = 64

TOO_LONG = f"the row is longer than the limit of {MOST_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MOST_NESTING} levels"


class Row(NamedTuple):
    number: int
    value: Any


class RowError(Exception):
    """What is wrong with a row, raised by code that does not know where the row stands."""


@dataclass
class Reading:
    """One pass over a file."""

    path: Path
    is_header: Callable[[Sequence[str]], bool]
    """Whether these column names make an example."""
    passage_length: int
    """Plain text is cut into rows of about this many characters."""
    is_only_file: bool = True
    takes_images: bool = False
    unit: str = "line"
    """What a row's number counts."""
    header_line: int | None = None
    form: str = ""
    notes: list[str] = field(default_factory=list)
    """What was assumed or left out."""

    def error(self, number: int, cause: object) -> InputError:
        return InputError(f"{self.path}, {self.unit} {number}: {str(cause).rstrip('.')}.")


def check_nesting(value: Any, depth: int = 1) -> None:
    if isinstance(value, dict | list):
        if depth > MOST_NESTING:
            raise RowError(TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            check_nesting(item, depth + 1)
