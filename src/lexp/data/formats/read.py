"""Choose a file's reader, by its content before its name."""

import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from lexp.data.formats import columnar
from lexp.data.formats.decoding import find_encoding, open_bytes, open_text
from lexp.data.formats.delimited import delimited_rows, find_layout
from lexp.data.formats.json_rows import json_rows
from lexp.data.formats.passages import passages
from lexp.data.formats.row import Reading, Row
from lexp.spec.errors import InputError

_JSON, _DELIMITED = {".jsonl", ".json", ".ndjson"}, {".csv", ".tsv", ".tab"}
TEXT_SUFFIXES = {".txt", ".text", ".md"}
SUFFIXES = _JSON | _DELIMITED | TEXT_SUFFIXES | {".parquet", ".pq", ".arrow"}

_STARTS_AS_JSON = re.compile(r'\s*(\[\s*){0,2}\{\s*"[^"\n]*"\s*:')
_UNREADABLE = {
    b"PK\x03\x04": "is a zip archive or a workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "is an Office document. Save it as CSV or text",
    b"%PDF-": "is a PDF. Save its text as a .txt file",
    b"{\\rtf": "is rich text. Save it as plain text",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it first",
    b"version https://git-lfs": "is a Git LFS pointer. Fetch its content with git lfs pull",
}


def format_suffix(path: Path) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())).suffix


def read_rows(reading: Reading) -> Iterator[Row]:
    try:
        with open_bytes(reading.path) as file:
            head = file.read(32)
            for magic, problem in _UNREADABLE.items():
                if head.startswith(magic):
                    raise InputError(f"{reading.path} {problem}.")
            if head.startswith((columnar.PARQUET, columnar.ARROW_FILE, columnar.ARROW_STREAM)):
                file.seek(0)
                yield from columnar.columnar_rows(file, reading)
                return
        with open_text(reading.path, find_encoding(reading)) as text:
            yield from _text_rows(text, reading)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{reading.path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _text_rows(text: IO[str], reading: Reading) -> Iterator[Row]:
    suffix = format_suffix(reading.path)
    is_json = suffix in _JSON or _STARTS_AS_JSON.match(text.read(4096))
    text.seek(0)
    if is_json:
        return json_rows(text, reading)
    layout = find_layout(text, reading, guess=suffix in _DELIMITED)
    # Excel's "Unicode text" is a table named .txt, while a story may well have a line that reads "Text".
    if layout and (suffix in _DELIMITED or len(layout.header.value) > 1):
        return delimited_rows(text, layout, reading)
    text.seek(0)
    return iter(()) if suffix in _DELIMITED else passages(text, reading)
