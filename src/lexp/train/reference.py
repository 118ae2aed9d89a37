"""Compute the reference's log-probabilities, in processes of their own, so that no cell holds a second model."""

import math
import time
import uuid
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from lexp.data.batches import Steps
from lexp.data.corpus import Corpus
from lexp.data.micro_batch import MicroBatch
from lexp.methods.base import Method
from lexp.ops.forward import Forward
from lexp.parallel.strategy import BaseStrategy
from lexp.results import atomic
from lexp.results.cache import cached_folder
from lexp.results.folder import CellFolder
from lexp.results.reference_table import read_table, write_table
from lexp.runtime.job import Job
from lexp.tasks.build import task_for
from lexp.tasks.reference import sequence_keys
from lexp.train.assemble import assemble, build_method, build_strategy, load_examples
from lexp.train.baseline import Untrained, scoring_spec
from lexp.train.failures import DivergedError

_SAVE_EVERY_SEC = 30


class _Table:
    """What a cell needs, as far as it is known. Only rank zero fills one."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self.needed: set[int] = set()
        self.known: dict[int, float] = {}

    def look_up(self, batches: Iterable[MicroBatch]) -> list[int]:
        """Take what the cache has, and return the numbers of the batches that are still to be scored."""
        keys = [sequence_keys(batch) for batch in batches]
        self.needed = set().union(*keys)
        for file in sorted(self._cache.glob("*.npz")):
            self.known |= {key: value for key, value in read_table(file).items() if key in self.needed}
        return [number for number, own in enumerate(keys) if not all(key in self.known for key in own)]

    def add(self, scored: dict[int, float]) -> None:
        """Cache what is new. A known value is never replaced, since another batch or layout rounds differently."""
        if new := {key: scored[key] for key in scored if key in self.needed and key not in self.known}:
            self.known |= new
            try:
                self._cache.mkdir(parents=True, exist_ok=True)
                write_table(self._cache / f"{uuid.uuid4().hex}.npz", new)
            except OSError as error:
                print(f"The reference cannot be cached, so other cells will compute it again: {error}")


def compute_reference(job: Job) -> None:
    """Write the table that the cell needs. The model is loaded only if the cache lacks some of it."""
    assert job.reference is not None
    frozen = _frozen_job(job)
    strategy, (corpus, _) = build_strategy(frozen), load_examples(job)
    table = _Table(cached_folder("references", job.reference.key))
    missing = strategy.broadcast_result(partial(table.look_up, _batches(job, corpus)))
    cached = len(table.known)
    if missing:
        assemble(frozen, _starting_method(job), corpus, print, strategy)
        job.inputs.check_weights_unchanged()
        _score(strategy, _share_of(_batches(job, corpus), missing, job), table)
    if strategy.dims.is_rank_zero:
        print(f"The reference: {len(table.known) - cached:,} sequences scored, and {cached:,} found in the cache.")
        write_table(job.reference.file, table.known)
        atomic.remove(CellFolder(job.folder).random_base)


def starting_model(job: Job, corpus: Corpus) -> Forward:
    """Load the reference in this process."""
    forward = assemble(_frozen_job(job), _starting_method(job), corpus, lambda _: None).strategy.forward
    forward.model.eval()
    return forward


def _frozen_job(job: Job) -> Job:
    """An adapter is merged into weights of the type that the cell has, since half precision rounds much of it away."""
    spec = scoring_spec(job.spec)
    if job.inputs.adapter:
        spec = spec.model_copy(update={"method": job.spec.method})
    return job.model_copy(update={"spec": spec})


def _starting_method(job: Job) -> Method:
    """The cell's own method if it loads `model.adapter` as it is, and otherwise one that merges any adapter."""
    own = build_method(job.spec)
    return own if job.inputs.adapter and type(own).prepare_from is not Method.prepare_from else Untrained()


def _batches(job: Job, corpus: Corpus) -> Iterator[MicroBatch]:
    """The held-out examples and, if the loss has a reference, those that the run will train on."""
    spec, task = job.spec, task_for(job.spec)
    trained = np.flatnonzero(Steps(corpus.train, spec).uses()) if spec.task.uses_reference else np.arange(0)
    for split, positions in ((corpus.held_out, np.arange(len(corpus.held_out))), (corpus.train, trained)):
        for start in range(0, len(positions), spec.batch):
            yield (batch := split.batch(positions[start : start + spec.batch]))
            yield from task.probes(batch)


def _share_of(batches: Iterator[MicroBatch], wanted: list[int], job: Job) -> Iterator[MicroBatch]:
    """This replica's share of the wanted batches, with a filler if another has one more."""
    own = set(wanted[job.dims.dp_rank :: job.dims.dp])
    yield from (batch for number, batch in enumerate(batches) if number in own)
    if len(own) < math.ceil(len(wanted) / job.dims.dp):
        yield MicroBatch.filler()


@torch.no_grad()
def _score(strategy: BaseStrategy, batches: Iterator[MicroBatch], table: _Table) -> None:
    """Score the batches, adding them to the cache as it goes, so that an interruption loses little."""
    forward, unsaved, saved_at = strategy.forward, dict[int, float](), time.monotonic()

    def save() -> None:
        scored = {key: value for own in strategy.gather_replicas(unsaved) for key, value in own.items()}
        if not all(map(math.isfinite, scored.values())):
            raise DivergedError("Its log-probabilities are not finite. Try another precision.")
        table.add(scored)
        unsaved.clear()

    forward.model.eval()
    for batch in batches:
        with forward.active():
            log_probs = strategy.run(partial(forward.log_probs, batch)).per_sequence
        unsaved |= zip(sequence_keys(batch), log_probs.tolist(), strict=True)
        if strategy.any_rank(time.monotonic() - saved_at > _SAVE_EVERY_SEC)[0]:
            save()
            saved_at = time.monotonic()
    save()
