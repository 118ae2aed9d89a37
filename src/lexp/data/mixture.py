"""Mix several sources. Each is tokenised and split as it would be alone, and they are then drawn on by weight."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lexp.data.corpus import (
    Corpus,
    limit_held_out,
    load_corpus,
    load_splits,
    load_test_sets,
    own_processor,
    vision_encoder,
)
from lexp.data.image_chats import ImageChats, Images
from lexp.data.source_settings import naming_source
from lexp.data.split import MAX_LISTED, Positions, Split
from lexp.data.store import Side, StoreInfo, Tokens, TokenStore
from lexp.inputs import Inputs
from lexp.spec.schema import Spec
from lexp.utils.digest import digest
from lexp.utils.errors import InputError


class JoinedStore(TokenStore):
    """Several stores end to end. An entry's `start`, `row` and `file` still count within its own store."""

    def __init__(self, stores: Sequence[TokenStore]) -> None:
        self._stores, self.has_sides = stores, any(store.has_sides for store in stores)
        self.starts = [0, *accumulate(len(store.index) for store in stores[:-1])]
        self.index = np.concatenate([store.index for store in stores])
        self.info = StoreInfo(
            has_chat=any(store.info.has_chat for store in stores),
            highest_token=max(store.info.highest_token for store in stores),
        )

    def locate(self, position: int) -> tuple[int, int]:
        """Return the number of the store that holds an entry, and its position there."""
        number = bisect_right(self.starts, position) - 1
        return number, int(position) - self.starts[number]

    def __getitem__(self, position: int) -> Tokens:
        number, own = self.locate(position)
        return self._stores[number][own]

    def sides(self, position: int) -> list[Side]:
        number, own = self.locate(position)
        return self._stores[number].sides(own)

    def column(self, name: str) -> NDArray[Any]:
        return np.concatenate([store.column(name) for store in self._stores])

    def question(self, position: int) -> tuple[list[int], list[int]]:
        number, own = self.locate(position)
        return self._stores[number].question(own)

    def questions(self, position: int) -> Iterator[tuple[list[int], list[int]]]:
        number, own = self.locate(position)
        return self._stores[number].questions(own)


class JoinedSplit(Split):
    """The examples of several sources, one source after another."""

    store: JoinedStore

    def __init__(self, parts: Sequence[Split]) -> None:
        self.name, self._parts, self.store = parts[0].name, list(parts), JoinedStore([part.store for part in parts])
        self.usable = np.concatenate([part.usable + at for part, at in zip(parts, self.store.starts, strict=True)])
        self.images = next((part.images for part in parts if part.images), None)
        self._starts = [0, *accumulate(map(len, parts[:-1]))]

    @property
    def parts(self) -> list[Split]:
        return self._parts

    def pixels(self, positions: Sequence[int] | Positions) -> NDArray[np.uint8] | Images | None:
        found = (part.pixels([own]) for part, own in map(self._locate, positions))
        if isinstance(self.images, ImageChats):
            return Images(
                self.images.processor, [each.examples[0] if isinstance(each, Images) else None for each in found]
            )
        return np.concatenate([each for each in found if isinstance(each, np.ndarray)]) if self.images else None

    def place(self, position: int) -> str:
        number, own = self.store.locate(position)
        return self._parts[number].place(own)

    def _locate(self, position: int) -> tuple[Split, int]:
        number = bisect_right(self._starts, position) - 1
        return self._parts[number], int(position) - self._starts[number]


class Mixture(JoinedSplit):
    """Training examples, as an endless stream in which the sources take turns by their shares.

    A source's nth example is due at the time (n + 1/2) / share, so any stretch of the stream has nearly exact shares.
    Each source goes through all its examples before it repeats one. An epoch is as many examples as the sources hold,
    so no weight changes a run's length. A source with a share of 0 counts for that, but is none of the `parts`.
    """

    def __init__(self, sources: Sequence[Split], shares: Sequence[float] | None) -> None:
        self._sources, self._is_weighted = list(sources), shares is not None
        self.shares = shares or [len(source) / self.epoch_size for source in sources]
        super().__init__([source for source, share in zip(sources, self.shares, strict=True) if share])
        self._shares = np.array([share for share in self.shares if share])

    @property
    def sources(self) -> list[Split]:
        return self._sources

    @property
    def epoch_size(self) -> int:
        return sum(map(len, self.sources))

    @property
    def fingerprint(self) -> str:
        """A hash of the examples on offer. The weights are a setting, like the learning rate."""
        return digest([source.fingerprint for source in self.sources])[:16]

    def order(self, epoch: int, seed: int | None) -> Positions:
        firsts, ends = (self._drawn(count * self.epoch_size) for count in (epoch, epoch + 1))
        positions, times = [], []
        for number, (part, first, end) in enumerate(zip(self.parts, firsts, ends, strict=True)):
            passes = [self._pass(number, n, seed) for n in range(first // len(part), end // len(part) + 1)]
            positions.append(np.concatenate(passes)[first % len(part) :][: end - first])
            times.append((np.arange(first, end) + 0.5) / self._shares[number])
        order: Positions = np.concatenate(positions)[np.argsort(np.concatenate(times), kind="stable")]
        return order

    def uses(self, examples: int, seed: int | None) -> NDArray[np.int64]:
        passes, rest = np.divmod(self._drawn(examples), list(map(len, self.parts)))
        uses = np.repeat(passes, list(map(len, self.parts)))
        for number in range(len(self.parts)):
            uses[self._pass(number, passes[number], seed)[: rest[number]]] += 1
        return uses

    def usage_warnings(self, examples: int) -> list[str]:
        if not self._is_weighted:
            return []
        drawn = dict(zip(self.parts, self._drawn(examples).tolist(), strict=True))
        uneven = [
            f"{part.source} is repeated, {count / len(part):,.2f} times in all"
            if count > len(part)
            else f"{len(part) - count:,} of the {len(part):,} in {part.source} are never used"
            for part, count in drawn.items()
            if count != len(part)
        ]
        return [f"By data.weights, in a run of {examples:,} examples, {'; '.join(uneven)}."] if uneven else []

    def _drawn(self, examples: int) -> NDArray[np.int64]:
        """Count each part's examples among the stream's first so many."""
        counts: NDArray[np.int64] = (max(0, examples - len(self._shares)) * self._shares).astype(np.int64)
        for _ in range(examples - counts.sum()):
            counts[np.argmin((counts + 0.5) / self._shares)] += 1
        return counts

    def _pass(self, number: int, repeat: int, seed: int | None) -> Positions:
        """The order of one pass through a part, which no weight changes."""
        part, start = self.parts[number], self._starts[number]
        if seed is None:
            return start + np.arange(len(part))
        return start + np.random.RandomState([seed, repeat, self.sources.index(part)]).permutation(len(part))


@dataclass(frozen=True, kw_only=True)
class MixedCorpus(Corpus):
    train: Mixture
    dropped: list[str]
    """Warnings of the training rows that were left out, since another source holds them out."""

    def summary(self) -> str:
        train, held_out = self.train, self.held_out_sizes
        trained = np.multiply(train.shares, [source.column("trained").mean() for source in train.sources])
        sources = [
            f"{source.source} has {len(source):,}"
            + (f" and {held_out[source.source]:,} held out" if source.source in held_out else "")
            + f", and makes {_percent(share)} of the examples and {_percent(tokens)} of the trained tokens; "
            + source.forms()
            for source, share, tokens in zip(train.sources, train.shares, trained / trained.sum(), strict=True)
        ]
        sizes = f"{train.epoch_size:,} training examples to an epoch, {len(self.held_out):,} held out"
        return ".\n  ".join([sizes, *sources, *self.files.listing])

    def warnings(self, named: int = MAX_LISTED) -> list[str]:
        return [*super().warnings(named), *self.dropped]


def load_data(spec: Spec, inputs: Inputs, load_tokenizer: Callable[[], Any]) -> Corpus:
    """Load a mixture, or the one source."""
    if not inputs.sources:
        return load_corpus(spec, inputs, load_tokenizer)
    tokenizer, encoder = cache(load_tokenizer), vision_encoder(spec, inputs)
    processor = own_processor(spec, inputs, tokenizer)
    parts: dict[str, list[Split]] = {"train": [], "held_out": [], "test": [], "unrelated": []}
    for source in inputs.sources:
        own_spec = spec.model_copy(update={"data": source.data})
        own_inputs = inputs.model_copy(update={name: getattr(source, name) for name in parts})
        with naming_source(source.name):
            found = load_splits(own_spec, own_inputs, tokenizer, encoder, source.holds_out, processor)
            for name, split in found.items():
                split.source = source.name
                parts[name].append(split)
    dropped = _drop_leaks(parts["train"], parts["held_out"])
    return MixedCorpus(
        train=Mixture(parts["train"], spec.data.weights),
        held_out=_joined([limit_held_out(part, spec) for part in parts["held_out"]]),
        test=_joined(parts["test"]) if parts["test"] else None,
        unrelated=_joined(parts["unrelated"]) if parts["unrelated"] else None,
        seq_len=spec.seq_len,
        files=inputs,
        encoder=encoder,
        processor=processor,
        test_sets=load_test_sets(spec, inputs, tokenizer, encoder, processor),
        dropped=dropped,
    )


def _joined(parts: Sequence[Split]) -> Split:
    return JoinedSplit(parts) if len(parts) > 1 else parts[0]


def _drop_leaks(train: Sequence[Split], held_out: Sequence[Split]) -> list[str]:
    """Take the rows that one source holds out from the others' training rows, and say which they were."""
    warnings, names = [], {split.source for split in train}
    for split in train:
        for other in (other for other in held_out if other.source in names - {split.source}):
            rows = split.rows_within(other)
            warnings += split.describe_rows(rows, f"dropped: held out from {other.source}")
            split.usable = split.usable[~np.isin(split.column("row"), split.store.index["row"][rows])]
        if not len(split):
            raise InputError(f"Every training row of {split.source} is held out from another source. Leave it out.")
    return warnings


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
