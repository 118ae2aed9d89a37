"""Tokenised examples on disk, memory-mapped."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = tuple[NDArray[Any], NDArray[np.bool_]]
"""An example's token ids, and for each whether it is trained."""

_ENTRY = np.dtype(
    [
        ("start", "<i8"),
        ("length", "<i4"),
        ("trained", "<i4"),
        ("uncut_length", "<i4"),
        ("row", "<i8"),
        ("fingerprint", "<u8"),
    ]
)


class TokenStore:
    """Every example of some files, in their order. One with no trained token keeps its place, unused."""

    def __init__(self, folder: Path) -> None:
        self.index = np.fromfile(folder / "index.bin", dtype=_ENTRY)
        self._tokens = np.memmap(folder / "tokens.bin", dtype="<u4", mode="r")
        self._trained = np.memmap(folder / "trained.bin", dtype=np.bool_, mode="r")
        self.highest_token = int((folder / "highest_token.txt").read_text())

    def __getitem__(self, position: int) -> Tokens:
        entry = self.index[position]
        span = slice(entry["start"], entry["start"] + entry["length"])
        return self._tokens[span], self._trained[span]

    @staticmethod
    def write(folder: Path, examples: Iterable[tuple[int, Tokens]], seq_len: int) -> None:
        """Store examples, each given with its row's number and cut to `seq_len`."""
        with (
            (folder / "index.bin").open("wb") as index_file,
            (folder / "tokens.bin").open("wb") as token_file,
            (folder / "trained.bin").open("wb") as trained_file,
        ):
            start = highest = 0
            for row, (uncut, marks) in examples:
                tokens, trained = uncut[:seq_len].astype("<u4").tobytes(), marks[:seq_len].copy()
                trained[:1] = False  # Nothing comes before the first token to predict it from.
                fingerprint = int.from_bytes(hashlib.blake2b(tokens + trained.tobytes(), digest_size=8).digest())
                entry = (start, len(trained), np.count_nonzero(trained), len(uncut), row, fingerprint)
                index_file.write(np.array(entry, dtype=_ENTRY).tobytes())
                token_file.write(tokens)
                trained_file.write(trained.tobytes())
                start += len(trained)
                highest = max(highest, int(uncut.max(initial=0)))
        (folder / "highest_token.txt").write_text(str(highest))
