"""JSON Lines files that one process appends to while another reads."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from lexp.results import atomic

Line = dict[str, Any]

_END_BYTES = 2**16


def append(path: Path, *lines: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        for line in lines:
            # JSON has no NaN or infinity.
            finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
            file.write(json.dumps(finite) + "\n")


def read(path: Path) -> list[Line]:
    return Tail(path).new_lines()


def last_step(path: Path) -> int:
    """The step of the last whole line, or 0, from reading only the file's end."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _END_BYTES))
            ending = file.readlines()
    except FileNotFoundError:
        return 0
    return next((int(line["step"]) for line in map(_parse, reversed(ending)) if line), 0)


def mean_loss(steps: Sequence[Line]) -> float:
    """Weight each step's loss by its normaliser, which is its trained tokens unless it says otherwise."""
    weights: list[Any] = [step.get("normaliser", step["trained_tokens"]) for step in steps]
    return float(sum(step["loss"] * weight for step, weight in zip(steps, weights, strict=True)) / sum(weights))


def is_whole(path: Path, parsed: Sequence[Line] | None = None) -> bool:
    """Whether every line is terminated and parses. `parsed` is what `read` gave, to save parsing it again."""
    with path.open("rb") as file:
        if parsed is None:
            return all(line.endswith(b"\n") and _parse(line) is not None for line in file)
        return sum(1 for _ in file) == len(parsed)


def cut_after(path: Path, step: int) -> None:
    """Drop the steps after `step`, and any line that a crash left unfinished."""
    if path.exists():
        atomic.write_text(path, "".join(json.dumps(line) + "\n" for line in read(path) if line["step"] <= step))


class Tail:
    """Follow a file like `tail -f`: read each complete line once, and start over if the file is replaced."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._last = b""

    def new_lines(self) -> list[Line]:
        return _parsed(self._read(None))

    def chunks(self, size: int) -> Iterator[list[Line]]:
        """Yield the new lines, at most `size` at a time."""
        while whole := self._read(size):
            if chunk := _parsed(whole):
                yield chunk

    def _read(self, limit: int | None) -> list[bytes]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset - len(self._last))
                if file.read(len(self._last)) != self._last:
                    self._offset, self._last = file.seek(0), b""
                whole = [line for line in islice(file, limit) if line.endswith(b"\n")]
        except FileNotFoundError:
            return []
        if whole:
            self._offset += sum(map(len, whole))
            self._last = whole[-1]
        return whole


def _parsed(whole: list[bytes]) -> list[Line]:
    return [parsed for line in whole if (parsed := _parse(line))]


def _parse(line: bytes) -> Line | None:
    try:
        parsed = json.loads(line)
    except ValueError:  # A power cut can leave zeros in place of the last lines.
        return None
    return parsed if isinstance(parsed, dict) else None
