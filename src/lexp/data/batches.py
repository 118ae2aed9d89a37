"""Cut examples into optimizer steps, and steps into micro-batches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lexp.data.corpus import Split
from lexp.data.micro_batch import MicroBatch
from lexp.spec.schema import Spec


@dataclass(frozen=True)
class Step:
    """One optimizer step. As the loader's item, it lets the loss be a mean over the whole step's tokens."""

    micro_batches: list[MicroBatch]

    @property
    def trained_tokens(self) -> int:
        return sum(sum(batch.trained) for batch in self.micro_batches)


class Steps:
    """The training steps. Their examples depend on `seed` and `global_batch`, and never on `batch`.

    Iterating gives the rest of the epoch in which `steps_done` falls, so resuming needs no other state.
    """

    def __init__(self, split: Split, spec: Spec, steps_done: Callable[[], int] = lambda: 0) -> None:
        self._split, self._spec = split, spec
        self.steps_done = steps_done
        self.per_epoch = math.ceil(len(split) / spec.global_batch)
        self.total = spec.steps or math.ceil(round((spec.epochs or 1) * self.per_epoch, 9))

    def __len__(self) -> int:
        return self.per_epoch

    @cached_property
    def has_fixed_shapes(self) -> bool:
        return not np.ptp(self._split.column("length"))

    @property
    def budget(self) -> int:
        """How many examples the whole run trains on."""
        epochs, steps = divmod(self.total, self.per_epoch)
        return epochs * len(self._split) + steps * self._spec.global_batch

    def __iter__(self) -> Iterator[Step]:
        epoch, first = divmod(self.steps_done(), self.per_epoch)
        order = self._order(epoch)
        for step in range(first, self.per_epoch):
            yield Step([self._load(group) for group in self._groups(order, step)])

    def largest(self, padded: bool) -> Step:
        """A step that needs as much memory as the worst one in the run."""
        lengths = self._split.column("length").astype(np.int64)
        worst, size = np.arange(0), 0
        for done in range(self.total):
            epoch, step = divmod(done, self.per_epoch)
            if step == 0:
                order = self._order(epoch)
            if size and self.has_fixed_shapes:
                break
            for group in self._groups(order, step):
                tokens = lengths[group].max() * len(group) if padded else lengths[group].sum()
                worst, size = (group, tokens) if tokens > size else (worst, size)
        # With accumulation, an earlier micro-batch's gradients are already there.
        accumulates = self._spec.batch < min(self._spec.global_batch, len(self._split))
        earlier = [self._load(np.array([lengths.argmin()]))] if accumulates else []
        return Step([*earlier, self._load(worst)])

    def _order(self, epoch: int) -> NDArray[np.intp]:
        if not self._spec.data.shuffle:
            return np.arange(len(self._split))
        return np.random.RandomState([self._spec.seed, epoch]).permutation(len(self._split))

    def _groups(self, order: NDArray[np.intp], step: int) -> list[NDArray[np.intp]]:
        batch, global_batch = self._spec.batch, self._spec.global_batch
        chosen = order[step * global_batch : (step + 1) * global_batch]
        return [chosen[start : start + batch] for start in range(0, len(chosen), batch)]

    def _load(self, group: NDArray[np.intp]) -> MicroBatch:
        return MicroBatch.of([self._split[position] for position in group])


class HeldOutBatches:
    def __init__(self, split: Split, batch: int) -> None:
        self._split, self._batch = split, batch

    def __len__(self) -> int:
        return math.ceil(len(self._split) / self._batch)

    def __iter__(self) -> Iterator[MicroBatch]:
        positions = range(len(self._split))
        for start in positions[:: self._batch]:
            yield MicroBatch.of([self._split[position] for position in positions[start : start + self._batch]])
