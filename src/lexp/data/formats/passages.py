"""Rows from running text, so that it can be shuffled and some of it held out."""

from collections.abc import Iterator
from typing import IO, NamedTuple

from lexp.data.formats.row import Reading, Row

_FEWEST_PASSAGES = 20
_SHORTEST = 64


class Passage(NamedTuple):
    text: str
    is_last: bool


def passages(text: IO[str], reading: Reading) -> Iterator[Row]:
    """Together they are the whole text. Each ends at the latest break that fits: paragraph, line or word."""
    length = reading.passage_length
    buffer = text.read(length * _FEWEST_PASSAGES)
    if reading.is_only_file:
        length = max(len(buffer) // _FEWEST_PASSAGES, min(length, _SHORTEST))
    line = 1
    while buffer:
        if len(buffer) <= 2 * length:
            buffer += text.read(2 * length)
        end = len(buffer) if len(buffer) <= length else _break_before(buffer, length)
        if len(buffer) <= 2 * length and buffer[end:].isspace():
            end = len(buffer)
        passage, buffer = buffer[:end], buffer[end:]
        yield Row(line, Passage(passage, is_last=not buffer))
        line += passage.count("\n")


def _break_before(text: str, limit: int) -> int:
    for separator in ("\n\n", "\n"):
        if (found := text.rfind(separator, limit // 2, limit)) > 0:
            return found + len(separator)
    # Tokenizers join a space to the word after it.
    return found if (found := text.rfind(" ", limit // 2, limit)) > 0 else limit
