"""A split: the rows of a token store that are used together, and what was cut or dropped from them."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lexp.data.image_chats import ImageChats, Images
from lexp.data.images import ImageStore
from lexp.data.micro_batch import MicroBatch
from lexp.data.store import Side, Tokens, TokenStore
from lexp.inputs import DataFile

MAX_LISTED = 3
_ROWS_COMPARED, _SHUFFLES, _BUCKETS = 300, 200, 509
# With many rows, even a slight drift beats every shuffle, so a gap must also be this much larger than theirs.
_MIN_TOKEN_GAP, _MIN_LENGTH_GAP = 0.1, np.log(1.5)

Positions = NDArray[np.intp]


class Split:
    """A subset of a store's rows. Examples with no trained token are counted and left out."""

    source = ""
    """The name of its source, in a mixture."""
    is_packed = False

    def __init__(
        self,
        name: str,
        store: TokenStore,
        files: Sequence[DataFile],
        rows: Positions,
        size: int | None = None,
        max_characters: int | None = None,
        images: ImageStore | ImageChats | None = None,
    ) -> None:
        """Take the first `size` of `rows`, not counting those that are empty or longer than `max_characters`.

        Whatever the order of `rows`, the examples keep that of the files.
        """
        self.name, self.store, self.files, self._max_characters = name, store, files, max_characters
        self.images = images
        row, fits = store.index["row"], store.index["characters"] <= (max_characters or np.inf)
        counted = np.flatnonzero(np.isin(rows, row[fits & (store.index["uncut_trained"] > 0)]))
        end = counted[size - 1] + 1 if size is not None and size < len(counted) else len(rows)
        self._beyond_size = np.flatnonzero(np.isin(row, rows[end:]) & fits & (store.index["trained"] > 0))
        chosen = np.flatnonzero(np.isin(row, rows[:end]))
        self._filtered, chosen = chosen[~fits[chosen]], chosen[fits[chosen]]
        has_trained = store.index["trained"][chosen] > 0
        self.usable, dropped = chosen[has_trained], chosen[~has_trained]
        self._dropped = dropped
        has_answer = store.index["uncut_trained"][dropped] > 0
        self.too_long, self._empty = dropped[has_answer], dropped[~has_answer]

    def __len__(self) -> int:
        return len(self.usable)

    def __getitem__(self, position: int) -> Tokens:
        return self.store[int(self.usable[position])]

    def sides(self, position: int) -> list[Side]:
        return self.store.sides(int(self.usable[position]))

    def batch(self, positions: Sequence[int] | Positions) -> MicroBatch:
        batch = MicroBatch.of_sides([self.sides(position) for position in positions], self.pixels(positions))
        return replace(batch, split=self, positions=[int(position) for position in positions])

    @property
    def parts(self) -> list["Split"]:
        """Its examples by source, in order."""
        return [self]

    @property
    def sources(self) -> list["Split"]:
        """Its parts, and the sources that a weight of 0 leaves out."""
        return self.parts

    @property
    def epoch_size(self) -> int:
        return len(self)

    def order(self, epoch: int, seed: int | None) -> Positions:
        """The positions that an epoch trains on, in order. With no seed, that is the order of the files."""
        return np.arange(len(self)) if seed is None else np.random.RandomState([seed, epoch]).permutation(len(self))

    def uses(self, examples: int, seed: int | None) -> NDArray[np.int64]:
        """How often a run of so many examples trains on each one."""
        epochs, rest = divmod(examples, len(self))
        uses = np.full(len(self), epochs)
        uses[self.order(epochs, seed)[:rest]] += 1
        return uses

    def usage_warnings(self, examples: int) -> list[str]:
        """Name the sources that weights repeat, or leave partly unused, in a run of so many examples."""
        return []

    def pixels(self, positions: Sequence[int] | Positions) -> NDArray[np.uint8] | Images | None:
        return self.images.pixels(self.store.index["row"][self.usable[list(positions)]]) if self.images else None

    @property
    def always_needs_image(self) -> bool:
        """Whether the model would skip layers in a pass with no image, and so fall out of step with other ranks."""
        return isinstance(self.images, ImageChats) and self.images.processor.cross_attends

    def column(self, name: str) -> NDArray[Any]:
        """A column of the store, for each usable example."""
        values: NDArray[Any] = self.store.column(name)[self.usable]
        return values

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.column("fingerprint").tobytes()).hexdigest()[:16]

    def place(self, position: int) -> str:
        """Name the file and line that an entry of the store came from."""
        entry = self.store.index[position]
        return f"{self._file_name(entry['file'])} {self.store.info.files[entry['file']].unit} {entry['line']}"

    def _file_name(self, number: int) -> str:
        name = self.files[number].path.name
        if not self.source or self.source == name:
            return name
        return self.source if self.source.endswith(f"/{name}") else f"{self.source}'s {name}"

    def forms(self) -> str:
        return "; ".join(list(dict.fromkeys(file.form for file in self.store.info.files if file.form))[:MAX_LISTED])

    def notes(self) -> list[str]:
        """What reading and tokenising its files assumed or left out."""
        files_by_note: dict[str, list[str]] = {}
        for number, info in enumerate(self.store.info.files):
            for note in info.notes:
                files_by_note.setdefault(note, []).append(self._file_name(number))
        return [
            f"{first} {note}" + (f", as for {len(others)} more." if others else ".")
            for note, (first, *others) in files_by_note.items()
        ] + [f"{self.source}: {note}" if self.source else note for note in self.store.info.notes]

    def rows_within(self, other: "Split") -> Positions:
        """Find the rows that `other` has too, as the store's first entry of each."""
        return self.rows_among(other.column("fingerprint"))

    def rows_among(self, fingerprints: NDArray[Any]) -> Positions:
        rows = self.column("row")
        seen = np.isin(self.column("fingerprint"), fingerprints)
        # The last window of a long text may be a few common tokens, so the whole row has to match.
        whole = ~np.isin(rows, rows[~seen])
        return self.usable[whole][np.unique(rows[whole], return_index=True)[1]]

    def describe_rows(self, positions: Positions, what: str, named: int = MAX_LISTED) -> list[str]:
        if not len(positions):
            return []
        places = ", ".join(self.place(position) for position in positions[:named])
        rows = f"{len(positions):,} {self.name} " + ("rows are" if len(positions) > 1 else "row is")
        return [f"{rows} {what} ({places}{', ...' if len(positions) > named else ''})."]

    def truncation_warnings(self, seq_len: int, named: int) -> list[str]:
        """Describe the rows that are cut or dropped."""
        cut = self.usable[self.column("uncut_length") > self.column("length")]
        or_image = ", or not every image," * isinstance(self.images, ImageChats)
        own = {why: self._dropped[marks[self._dropped]] for why, marks in self.store.left_out(seq_len).items()}
        explained = np.concatenate([np.arange(0), *own.values()])
        too_long, empty = (np.setdiff1d(rows, explained) for rows in (self.too_long, self._empty))
        return [
            *self.describe_rows(cut, f"cut to seq_len={seq_len}", named),
            *self.describe_rows(too_long, f"dropped: no trained token{or_image} within seq_len={seq_len}", named),
            *self.describe_rows(empty, "dropped: the text or answer is empty", named),
            *(line for why, rows in own.items() for line in self.describe_rows(rows, f"dropped: {why}", named)),
            *self.describe_rows(self._filtered, f"dropped: over data.max_characters={self._max_characters}", named),
        ]

    @property
    def is_sample(self) -> bool:
        return bool(len(self._beyond_size))

    def selection_bias(self) -> str | None:
        """Say how these examples differ from those that `size` left out, by a permutation test on a sample of each."""
        if not len(self) or not self.is_sample:
            return None
        random = np.random.RandomState(0)
        first, rest = (random.permutation(side)[:_ROWS_COMPARED] for side in (self.usable, self._beyond_size))
        both = np.concatenate([first, rest])
        # The dot product of a row of weights with the values is the difference between the two sides' means.
        sides = np.concatenate([np.full(len(first), 1 / len(first)), np.full(len(rest), -1 / len(rest))])
        weights = np.stack([sides, *(random.permutation(sides) for _ in range(_SHUFFLES))])

        def is_significant(gaps: NDArray[np.floating], margin: float) -> bool:
            return bool(gaps[0] > max(gaps[1:].max(), gaps[1:].mean() + margin))

        frequencies = np.stack([_token_frequencies(self.store[position]) for position in both])
        if is_significant(np.abs(weights @ frequencies).sum(axis=1) / 2, _MIN_TOKEN_GAP):
            return "the text that they train"
        if is_significant(np.abs(weights @ np.log(self.store.index["uncut_length"][both])), _MIN_LENGTH_GAP):
            return "length"
        return None


def _token_frequencies(tokens: Tokens) -> NDArray[np.floating]:
    ids, trained = tokens
    return np.bincount(ids[trained] % _BUCKETS, minlength=_BUCKETS) / np.count_nonzero(trained)
