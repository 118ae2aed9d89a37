"""Group examples into optimizer steps, and split each step into micro-batches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from lexp.data.corpus import Split
from lexp.data.image_chats import Images, looking_ahead
from lexp.data.micro_batch import MicroBatch
from lexp.models.vision.tokens import IMAGE_TOKEN
from lexp.spec.limits import check_length
from lexp.spec.parallel_dims import SINGLE_RANK, ParallelDims
from lexp.spec.schema import Spec

_MAX_TRIAL_STEPS = 100
_MAX_EPOCHS_SEARCHED = 10_000
_SAVED_BY_SHARING = 0.8
"""Roughly the share of a token's activations that is not attention's, which has each side whole."""


@dataclass(frozen=True)
class Step:
    """One optimizer step. As the loader's item, it lets the loss be a mean over the whole step's tokens."""

    micro_batches: list[MicroBatch]
    """This replica's share. Every replica has the same number."""
    trained_tokens: int
    """Summed over all replicas, as `examples` is."""
    examples: int = 1


class Steps:
    """The training loader. A step's examples depend on `seed` and `global_batch`, never on `batch` or the layout.

    Iterating gives the rest of the epoch in which `steps_done` falls, so resuming needs no other state.
    """

    def __init__(self, split: Split, spec: Spec, steps_done: Callable[[], int] = lambda: 0, replica: int = 0) -> None:
        self._split, self._spec, self._replica = split, spec, replica
        self._seed = spec.seed if spec.data.shuffle else None
        self.steps_done = steps_done
        self.per_epoch = math.ceil(split.epoch_size / spec.global_batch)
        self.planned = spec.steps or math.ceil(round((spec.epochs or 1) * self.per_epoch, 9))
        check_length(spec, self.planned)
        self.total = spec.trainer.fast_dev_run or (_MAX_TRIAL_STEPS if spec.trial else self.planned)

    def __len__(self) -> int:
        return self.per_epoch

    @cached_property
    def has_fixed_shapes(self) -> bool:
        return not (np.ptp(self._lengths) or self._split.store.has_sides)

    @cached_property
    def _lengths(self) -> NDArray[np.int64]:
        return self._split.column("length").astype(np.int64)

    @property
    def budget(self) -> int:
        """How many examples the whole run trains on."""
        epochs, steps = divmod(self.total, self.per_epoch)
        return epochs * self._split.epoch_size + steps * self._spec.global_batch

    def __iter__(self) -> Iterator[Step]:
        return looking_ahead(self._rest_of_epoch(), lambda step: (batch.pixels for batch in step.micro_batches))

    def _rest_of_epoch(self) -> Iterator[Step]:
        epoch, first = divmod(self.steps_done(), self.per_epoch)
        order, trained = self._split.order(epoch, self._seed), self._split.column("trained")
        for step in range(first, self.per_epoch):
            indices = order[step * self._spec.global_batch : (step + 1) * self._spec.global_batch]
            shards = self._shard(indices)
            own = [self._load(group, epoch * self.per_epoch + step) for group in shards[self._replica]]
            fillers = max(self._spec.pp, *map(len, shards)) - len(own)
            batches = [_filler(self._split) for _ in range(fillers)] + own
            yield Step(batches, int(trained[indices].sum(dtype=np.int64)), len(indices))

    def largest(self, padded: bool, shares: bool = True) -> Step:
        """Build a step that needs as much memory as the run's worst. A trial gets that of the full run.

        `shares` says whether the model can compute the start that an example's sides share once.
        """
        spec, worst, size = self._spec, np.arange(0), 0
        sides, longest, distinct = (self._split.column(n).astype(np.int64) for n in ("sides", "longest", "distinct"))
        packed = self._lengths - (self._lengths - distinct) * _SAVED_BY_SHARING * (shares and not spec.neftune)
        for groups in self._micro_batches():
            tokens = longest[groups].max(1) * sides[groups].sum(1) if padded else packed[groups].sum(1)
            worst, size = (groups[tokens.argmax()], tokens.max()) if tokens.max() > size else (worst, size)
        # With accumulation, an earlier micro-batch's gradients are already there.
        accumulates = spec.batch * spec.replicas < min(spec.global_batch, self._split.epoch_size)
        earlier = [self._load(np.array([self._lengths.argmin()]))] if accumulates else []
        batches = [*earlier, *[self._load(worst)] * spec.pp]  # A pipeline's first stage holds that many at once.
        batches = [replace(batch, is_rehearsal=True) for batch in batches]
        return Step(batches, sum(sum(each.trained) for each in batches), sum(len(each.sides) for each in batches))

    def uses(self) -> NDArray[np.int64]:
        """How often the run trains on each example."""
        return self._split.uses(self.budget, self._seed)

    def _micro_batches(self) -> Iterator[NDArray[np.intp]]:
        """Yield all the run's micro-batches, as rows of arrays. With too many epochs, only the worst possible step."""
        size = self._spec.global_batch
        epochs = math.ceil(self.planned / self.per_epoch) if self._spec.data.shuffle or self._spec.data.weights else 1
        if epochs > _MAX_EPOCHS_SEARCHED:
            yield from chain(*self._shard(np.argsort(-self._lengths, kind="stable")[None, :size]))
            return
        for epoch in range(1 if self.has_fixed_shapes else epochs):
            order = self._split.order(epoch, self._seed)[: (self.planned - epoch * self.per_epoch) * size]
            whole, short = np.split(order, [len(order) // size * size])
            for steps in (whole.reshape(-1, size), short[None]):
                if steps.size:
                    yield from chain(*self._shard(steps))

    def _shard(self, indices: NDArray[np.intp]) -> list[list[NDArray[np.intp]]]:
        """Split a step, or an array of steps, into each replica's micro-batches.

        Examples go to replicas in snake order by length, to balance their tokens.
        """
        batch, replicas = self._spec.batch, self._spec.replicas
        by_length = np.argsort(np.argsort(-self._lengths[indices], kind="stable")) % (2 * replicas)
        owners = np.minimum(by_length, 2 * replicas - 1 - by_length)
        shards = [indices[owners == replica].reshape(*indices.shape[:-1], -1) for replica in range(replicas)]
        return [[shard[..., at : at + batch] for at in range(0, shard.shape[-1], batch)] for shard in shards]

    def _load(self, group: NDArray[np.intp], step: int = 0) -> MicroBatch:
        batch = self._split.batch(group)
        return replace(batch, seeds=[(self._spec.seed, step, n) for n in np.repeat(group, batch.sides).tolist()])


class HeldOutBatches:
    """A replica's share of an evaluation set. No example repeats: fillers give all replicas as many batches."""

    def __init__(self, split: Split, batch: int, dims: ParallelDims = SINGLE_RANK, wrong_images: bool = False) -> None:
        self._split, self._batch, self._dims = split, batch, dims
        self._image_positions, self._wrong_images = np.arange(len(split)), wrong_images
        if wrong_images:  # Rotate the images along a random cycle, so that no example keeps its own.
            ring = np.random.RandomState(0).permutation(with_images(split))
            self._image_positions[ring] = np.roll(ring, 1)

    def __len__(self) -> int:
        return math.ceil(len(self._split) / (self._batch * self._dims.dp))

    def __iter__(self) -> Iterator[MicroBatch]:
        return looking_ahead(self._batches(), lambda batch: [batch.pixels])

    def _batches(self) -> Iterator[MicroBatch]:
        positions = range(self._dims.dp_rank, len(self._split), self._dims.dp)
        for start in range(0, len(self) * self._batch, self._batch):
            own = list(positions[start : start + self._batch])
            yield self._load(own) if own else _filler(self._split)

    def _load(self, own: list[int]) -> MicroBatch:
        if not self._wrong_images:
            return self._split.batch(own)
        pixels = self._split.pixels(self._image_positions[own])
        if isinstance(pixels, Images) and isinstance(true := self._split.pixels(own), Images):
            pixels = true.replaced_by(pixels)
        return MicroBatch.of([self._split[position] for position in own], pixels)


def _filler(split: Split) -> MicroBatch:
    if not split.always_needs_image:
        return MicroBatch.filler()
    ids, trained = split[0]
    return MicroBatch.of([(ids, np.zeros_like(trained))], split.pixels([0]))


def with_images(split: Split) -> NDArray[np.intp]:
    """The positions of a split's examples that have images."""
    return np.flatnonzero([IMAGE_TOKEN in split[position][0] for position in range(len(split))])
