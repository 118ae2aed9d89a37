"""Tokenise a saved model's data, and score it with the evaluator and the task that training uses."""

import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lexp.cell.legality import needs_reference
from lexp.data.batches import HeldOutBatches
from lexp.data.choice_store import ChoiceStore
from lexp.data.class_store import form_of
from lexp.data.corpus import Corpus, load_splits, load_test_sets, own_processor, vision_encoder
from lexp.data.micro_batch import MicroBatch
from lexp.data.split import MAX_LISTED, Split
from lexp.devices.machine import choose_precision, describe_hardware
from lexp.evaluation.evaluator import Evaluator
from lexp.evaluation.losses import losses_on
from lexp.evaluation.questions import OpenQuestions
from lexp.inference.find import find_base_model
from lexp.inference.load import load_saved, on_this_machine
from lexp.inference.saved import SavedModel
from lexp.inference.scoring.files import ScoredData
from lexp.inputs import Inputs
from lexp.models.fetch import fetch_adapter
from lexp.models.load import load_config, random_model
from lexp.models.new_tokens import with_new_tokens
from lexp.models.tokenizer import load_tokenizer
from lexp.models.vision.encoder import attach_vision_encoder
from lexp.ops.forward import Forward
from lexp.parallel.context import SINGLE_PROCESS
from lexp.results.record import HeldOutLosses, Prediction, Result, Scores
from lexp.results.reference_table import read_table
from lexp.runtime.job import Job
from lexp.tasks import CrossEntropy
from lexp.tasks.base import Task
from lexp.tasks.build import task_for
from lexp.tasks.reference import Reference, sequence_keys
from lexp.train.caveats import conditions
from lexp.train.failures import DivergedError
from lexp.train.prepare import check_model_fits_data
from lexp.train.reference import starting_model
from lexp.utils.digest import digest

Progress = Callable[[str, int, int], None]
"""It is told what is being scored, how many there are, and how many are done."""
_OF_THE_REFERENCE = ("eval_loss", "reward_accuracy", "reward_margin", "drift", "chosen_loss_reference")


class Scorer:
    """Making one finds whatever is wrong with the data, before any weights are loaded."""

    def __init__(self, saved: SavedModel, data: ScoredData, trained: Result | None) -> None:
        """`trained` is the result of the cell that the settings come from."""
        self._saved, self._data, spec = saved, data, data.spec
        self.device, self._placement = on_this_machine(spec.hardware, spec.precision)
        self._tokenizer = cache(partial(load_tokenizer, spec.model, saved.tokenizer_files))
        self._task = task_for(spec)
        is_new = data.read_as is not None
        self._corpus = corpus = (
            self._new_corpus() if is_new else self._task.examples(spec, data.inputs, self._tokenizer)
        )
        if corpus.held_out in corpus.test_sets.values():
            self._task = CrossEntropy()
        recorded = trained.environment if trained else {}
        if is_new and corpus.test and corpus.test.fingerprint == recorded.get("questions"):
            # In training, the held-out rows also had a say in what `auto` chose for these questions.
            longest = spec.generation.max_new_tokens or recorded.get("max_new_tokens")
            scorer = recorded["scorer"] if spec.scorer == "auto" else spec.scorer
            generation = spec.generation.model_copy(update={"max_new_tokens": longest})
            spec = spec.model_copy(update={"generation": generation, "scorer": scorer})
        self._evaluator = Evaluator(spec, corpus, self._tokenizer()) if spec.generates else None
        with torch.device("meta"):
            outline = random_model(spec.model, load_config(spec.model, data.inputs.model))
            outline = with_new_tokens(outline, spec.model, data.inputs.model)
        check_model_fits_data(spec, outline, corpus, data.inputs.has_text)
        self.content = [data.digests, [each.content() for each in data.inputs.test_sets]]
        self.notes = list(dict.fromkeys([*data.notes, *self._warnings(outline)]))

    def summary(self) -> list[str]:
        held_out = self._corpus.held_out
        forms = "; ".join(dict.fromkeys(part.forms() for part in held_out.parts))
        loss = f"The loss is on {len(held_out):,} {held_out.name} examples; {forms}."
        return [loss, *(self._evaluator.summary().splitlines() if self._evaluator else [])]

    def score(self, result: Result, progress: Progress) -> tuple[HeldOutLosses, Scores, list[Prediction]]:
        """Score the model, and fill in the result's metrics and conditions."""
        spec, corpus, task = self._data.spec, self._corpus, self._task
        if needs_reference(spec):
            task.reference = self._reference(result, progress)
        saved = replace(self._saved, files=self._data.inputs.model)
        model, placement = load_saved(saved, self._placement, spec.quantization)
        if corpus.encoder:
            trains_base = bool(saved.spec and saved.spec.method.trains_base)
            attach_vision_encoder(model, corpus.encoder, placement, trains_base=trains_base, start=saved.folder)
        task.setup(forward := Forward(model.eval(), placement))
        held_out = losses_on(task, forward, self._batches("held-out examples", progress))
        if not math.isfinite(held_out.mean):
            raise DivergedError(f"The loss was {held_out.mean}. Try precision=fp32.")
        scores, predictions = Scores(), list[Prediction]()
        if self._evaluator:
            scores, predictions = self._evaluator.score_all(forward, spec.batch, progress, SINGLE_PROCESS)
        result.environment |= self._conditions(held_out, predictions)
        if scores.sets and not scores.marks and corpus.held_out in corpus.test_sets.values():
            _rank_by_first_set(scores, result)
        result.measure({"eval_loss": held_out.mean} | held_out.metrics | _metrics(scores))
        result.measure(held_out.by_source("eval_loss", corpus.held_out_sizes) if corpus.held_out_sizes else {})
        if spec.task.has_preferences and not self._saved.cell:
            result.measure(dict.fromkeys(_OF_THE_REFERENCE))
        return held_out, scores, predictions

    def _new_corpus(self) -> Corpus:
        """There are no training rows, and with no held-out file the loss is that of the first test set."""
        spec, inputs, found = self._data.spec, self._data.inputs, dict[str, Split]()
        encoder, processor = vision_encoder(spec, inputs), own_processor(spec, inputs, self._tokenizer)
        for split, own in (self._data.read_as or {}).items():
            files = getattr(inputs, split)
            alone = inputs.model_copy(update={"held_out": [], "test": [], "test_sets": [], split: files})
            if split == "held_out" and type(self._task).examples is not Task.examples:
                alone.train = files  # A user's own task can only be asked for a whole corpus.
                found[split] = self._task.examples(own, alone, self._tokenizer).held_out
            else:
                found |= load_splits(own, alone, self._tokenizer, encoder, processor=processor)
        named = load_test_sets(spec, inputs, self._tokenizer, encoder, processor)
        splits = [*found.values(), *named.values()]
        stand_in = next(filter(form_of, splits), splits[0])
        return Corpus(stand_in, splits[0], found.get("test"), None, spec.seq_len, inputs, encoder, test_sets=named)

    def _warnings(self, outline: Any) -> Iterator[str]:
        corpus, evaluator, cell, result = self._corpus, self._evaluator, self._saved.cell, self._saved.result
        trained_on = np.load(cell.trained_rows) if cell and cell.trained_rows.exists() else np.empty(0, np.uint64)
        for split in filter(None, dict.fromkeys([corpus.held_out, corpus.test, *corpus.test_sets.values()])):
            for part in split.parts:
                yield from part.notes() + part.truncation_warnings(corpus.seq_len, MAX_LISTED)
                leaked = part.rows_among(trained_on)
                yield from part.describe_rows(leaked, "also in the training data, which flatters the scores")
        if self._data.read_as is None and result and result.environment.get("held_out") != corpus.held_out.fingerprint:
            yield "These held-out examples are not those that the cell was scored on. Its data or settings differ."
        if evaluator:
            yield from evaluator.warnings() + evaluator.position_warnings(outline)
        if evaluator and isinstance(own := evaluator.own, OpenQuestions):
            answers = [question.answer for questions in own.questions.values() for question in questions]
            if long := sum(len(answer) - 1 > own.max_new_tokens for answer in answers):
                yield f"{long:,} reference answers are longer than generation.max_new_tokens={own.max_new_tokens}."
        if self._data.read_as is not None and self._saved.form:
            yield from self._saved.form.warnings
        if self._data.spec.precision.fp8:
            yield "It was trained in fp8, and is scored in bf16."
        if self._saved.is_adapter and not cell and self._data.spec.quantization == "none":
            yield "This adapter is put on its unquantised base. If it was trained on another, set quantize."

    def _batches(self, name: str, progress: Progress) -> Iterator[MicroBatch]:
        split, size = self._corpus.held_out, self._data.spec.batch
        for number, batch in enumerate(HeldOutBatches(split, size)):
            progress(name, len(split), number * size)
            if isinstance(split.store, ChoiceStore):  # Only the right choices.
                rights = ((n, split.store.asked[split.usable[n]].right) for n in batch.positions)
                batch = MicroBatch.of([split.sides(n)[right].tokens for n, right in rights])
            yield batch

    @torch.no_grad()
    def _reference(self, result: Result, progress: Progress) -> Reference:
        """The log-probabilities of the model that the cell started from, which is loaded only if it must be."""
        cell, trained, spec = self._saved.cell, self._saved.spec, self._data.spec
        if not (cell and trained and self._saved.result):
            result.note("It is no cell, and has no reference but itself, which puts an unpaired answer's error at 50%.")
            return Reference()
        is_as_trained = (spec.precision, spec.quantization) == (trained.precision, trained.quantization)
        table = read_table(cell.reference_file) if is_as_trained else {}

        def missing(progress: Progress) -> Iterator[MicroBatch]:
            batches = (
                each for own in self._batches("the reference", progress) for each in (own, *self._task.probes(own))
            )
            return (batch for batch in batches if not all(key in table for key in sequence_keys(batch)))

        if next(missing(lambda *_: None), None) is None:
            return Reference(table)
        start = {
            "model": trained.model,
            "hardware": describe_hardware(spec.hardware, self.device),
            "precision": choose_precision(spec.precision, self.device),
            "fast": False,
        }
        adapter = fetch_adapter(trained.model.adapter) if trained.model.adapter else None
        inputs = Inputs(train=[], model=find_base_model(cell, trained, self._saved.result), adapter=adapter)
        with tempfile.TemporaryDirectory() as scratch:
            job = Job(kind="reference", spec=spec.model_copy(update=start), inputs=inputs, folder=Path(scratch))
            forward = starting_model(job, self._corpus)
            for batch in missing(progress):
                table |= zip(sequence_keys(batch), forward.log_probs(batch).per_sequence.tolist(), strict=True)
        return Reference(table)

    def _conditions(self, held_out: HeldOutLosses, predictions: list[Prediction]) -> dict[str, Any]:
        """What two models must share to be ranked. For a loss that is the tokens, and for accuracy only the text."""
        spec, corpus, digests = self._data.spec, self._corpus, self._data.digests
        job = Job(kind="baseline", spec=spec, inputs=self._data.inputs, folder=Path())
        found: dict[str, Any] = conditions(job, corpus, self._evaluator) | {"ranked_by": held_out.ranked_by}
        found = {key: value for key, value in found.items() if key not in ("training_data", "tokenizer", "unrelated")}

        def asked(name: str, split: Split, files: object) -> str:
            own = (each.reference.rpartition("</think>")[2] for each in predictions if each.split == name)
            return digest([files, split.column("row").tolist(), ["".join(text.split()) for text in own]])[:16]

        if "questions" in found:
            files = digests.get("test") or digests.get("held_out") or digests["train"]
            found["questions"] = asked("test" if corpus.test else "validation", corpus.test or corpus.held_out, files)
            found["max_new_tokens"] = spec.generation.max_new_tokens or "auto"
        for each in (each for each in self._data.inputs.test_sets if each.kind != "choices"):
            how = [[file.digest for file in each.files], each.kind, spec.scorer, spec.generation.max_new_tokens]
            if each.name in found.get("test_sets", ()):
                found["test_sets"][each.name] = asked(f"test/{each.name}", corpus.test_sets[each.name], how)
        return found


def _rank_by_first_set(scores: Scores, result: Result) -> None:
    name, first = next(iter(scores.sets.items()))
    scores.marks["test"], scores.classes = first.marks, {"test": first.classes} if first.classes else {}
    result.environment["questions"] = result.environment["test_sets"][name]
    if len(scores.sets) > 1:
        result.note(f"The loss, accuracy and verdict are those of the first test set, {name}.")


def _metrics(scores: Scores) -> dict[str, float | None]:
    splits = {"": scores.reported_split, "eval_": "validation"}
    found = {f"{prefix}accuracy": scores.accuracy(split) for prefix, split in splits.items()}
    return found | {f"{prefix}macro_f1": scores.macro_f1(split) for prefix, split in splits.items()} | scores.by_set()
