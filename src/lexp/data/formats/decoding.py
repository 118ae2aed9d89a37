"""From a file's bytes to its text."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from lexp.data.formats.row import Reading

_BLOCK = 2**20
_COMPRESSED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh91AY&SY": bz2.open, b"\xfd7zXZ\x00": lzma.open}
# UTF-32's mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNDECODED = re.compile("[\udc80-\udcff]+")
_BEYOND_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")
_NOT_TEXT = re.compile("[\x00\udc00-\udcff]")

# As surrogateescape does, but for every byte, which UTF-16 needs.
codecs.register_error("lexp.mark", lambda error: ("\udcff", error.end))


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Compression is told by content, since browsers unpack a file and keep its name."""
    with path.open("rb") as file:
        head = file.peek(16)
        unpack = next((opener for magic, opener in _COMPRESSED.items() if head.startswith(magic)), None)
        yield unpack(file) if unpack else file


@contextmanager
def open_text(path: Path, encoding: str, errors: str = "strict") -> Iterator[IO[str]]:
    """CRLF and CR become LF, and nothing else ends a line."""
    with open_bytes(path) as file, io.TextIOWrapper(file, encoding, errors) as text:
        yield text


def find_encoding(reading: Reading) -> str:
    """An encoding in which the whole file is text."""
    with open_bytes(reading.path) as file:
        encoding = _declared(file.read(4096))
    line = _first_undecodable_line(reading.path, encoding or "utf-8")
    if line is None:
        return encoding or "utf-8"
    if encoding is None and _looks_western(reading.path) and not _first_undecodable_line(reading.path, "cp1252"):
        reading.notes.append("is not UTF-8, and was read as Windows-1252")
        return "cp1252"
    name = (encoding or "utf-8").removesuffix("-sig").upper()
    raise reading.error(line, f"this is not {name} text. Repair the line, or save the whole file as UTF-8")


def _declared(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 16, 4 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _first_undecodable_line(path: Path, encoding: str) -> int | None:
    line = 1
    with open_text(path, encoding, "lexp.mark") as text:
        while block := text.read(_BLOCK):
            if ("\x00" in block or "\udcff" in block) and (found := _NOT_TEXT.search(block)):
                return line + block.count("\n", 0, found.start())
            line += block.count("\n")
    return None


def _looks_western(path: Path) -> bool:
    """Windows-1252 decodes almost anything, so rule out damaged UTF-8, and scripts whose every letter is high."""
    valid = invalid = in_long_runs = 0
    with open_text(path, "utf-8", "surrogateescape") as text:
        while block := text.read(_BLOCK):
            runs = [len(run) for run in _UNDECODED.findall(block)]
            valid += len(_BEYOND_ASCII.findall(block))
            invalid += sum(runs)
            in_long_runs += sum(run for run in runs if run >= 4)
    return valid <= invalid / 50 and in_long_runs <= invalid / 3
