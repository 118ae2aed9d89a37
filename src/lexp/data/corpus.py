"""A cell's training and held-out examples."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lexp.data.cache import cached
from lexp.data.encode import encode
from lexp.data.examples import read_examples
from lexp.data.store import Tokens, TokenStore
from lexp.spec.errors import InputError
from lexp.spec.inputs import DataFile, Inputs
from lexp.spec.schema import Spec

# Raise this whenever the same file would give other tokens.
_ENCODING_VERSION = 1
_ROWS_AT_ONCE = 256
_MOST_HELD_OUT_BY_DEFAULT = 200


class Split:
    """Some of a store's examples. Those with no trained token are counted and left out."""

    def __init__(self, store: TokenStore, chosen: NDArray[np.intp]) -> None:
        self.store = store
        self.chosen = chosen
        self.usable = chosen[store.index["trained"][chosen] > 0]

    def __len__(self) -> int:
        return len(self.usable)

    def __getitem__(self, position: int) -> Tokens:
        return self.store[int(self.usable[position])]

    def column(self, name: str) -> NDArray[Any]:
        """A field of the store's index for each usable example."""
        values: NDArray[Any] = self.store.index[name][self.usable]
        return values

    @property
    def dropped(self) -> int:
        return len(self.chosen) - len(self)

    @property
    def cut(self) -> int:
        return int((self.column("uncut_length") > self.column("length")).sum())

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.column("fingerprint").tobytes()).hexdigest()[:16]


@dataclass(frozen=True)
class Corpus:
    train: Split
    held_out: Split

    @property
    def longest(self) -> int:
        return int(max(split.column("length").max() for split in (self.train, self.held_out)))

    def summary(self) -> str:
        return (
            f"{len(self.train):,} training examples ({int(self.train.column('length').sum()):,} tokens), "
            f"{len(self.held_out):,} held out"
        )

    def warnings(self, seq_len: int) -> list[str]:
        found = []
        for name, split in (("training", self.train), ("held-out", self.held_out)):
            if split.cut:
                found.append(f"{split.cut:,} {name} rows are cut to seq_len={seq_len}.")
            if split.dropped:
                found.append(f"{split.dropped:,} {name} rows are dropped: no trained token within seq_len={seq_len}.")
        return found


def load_corpus(spec: Spec, inputs: Inputs, load_tokenizer: Callable[[], Any]) -> Corpus:
    """The tokenizer is loaded only if the cache lacks these files."""
    data, tokenizer = spec.data, cache(load_tokenizer)
    store = _tokenised(inputs.train, spec, inputs, tokenizer)
    if inputs.held_out:
        other = _tokenised(inputs.held_out, spec, inputs, tokenizer)
        train_rows = _rows(store)
        held_out = _split(other, _rows(other)[: data.eval_size])
    else:
        rows = _rows(store)
        size = data.eval_size or min(max(1, len(rows) // 10), _MOST_HELD_OUT_BY_DEFAULT)
        if size >= len(rows):
            raise InputError(
                f"data.path={data.path} has {len(rows)} rows, too few to hold out {size} and train on the rest. "
                "Lower data.eval_size, or give data.eval_path."
            )
        # RandomState's sequence is frozen, so the split outlives NumPy upgrades.
        held_out_rows = np.random.RandomState(data.split_seed).permutation(len(rows))[:size]
        train_rows, held_out = np.delete(rows, held_out_rows), _split(store, held_out_rows)

    corpus = Corpus(_split(store, train_rows[: data.train_size]), held_out)
    for name, split in (("training", corpus.train), ("held-out", corpus.held_out)):
        if not len(split):
            raise InputError(f"No {name} row has a trained token within seq_len={spec.seq_len}. Raise seq_len.")
    return corpus


def _rows(store: TokenStore) -> NDArray[np.intp]:
    return np.arange(store.index["row"][-1] + 1)


def _split(store: TokenStore, rows: NDArray[np.intp]) -> Split:
    return Split(store, np.flatnonzero(np.isin(store.index["row"], rows)))


def _tokenised(files: list[DataFile], spec: Spec, inputs: Inputs, tokenizer: Callable[[], Any]) -> TokenStore:
    def tokens() -> Iterator[Tokens]:
        examples = chain.from_iterable(read_examples(file.path, spec.data) for file in files)
        while chunk := list(islice(examples, _ROWS_AT_ONCE)):
            yield from encode(chunk, tokenizer())

    def build(folder: Path) -> None:
        TokenStore.write(folder, enumerate(tokens()), spec.seq_len)
        if not (folder / "index.bin").stat().st_size:
            raise InputError(f"{files[0].path} holds no rows.")

    settings = spec.data.model_dump(include={"prompt", "completion"})
    key = [_ENCODING_VERSION, version("transformers"), inputs.model.revision, spec.seq_len, settings]
    return TokenStore(cached("tokens", [*key, [file.digest for file in files]], build))
