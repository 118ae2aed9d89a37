"""The questions that a model is scored on, and its marks."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch

from lexp.data.corpus import Corpus, Split
from lexp.devices.precision import Placement
from lexp.evaluation.generate import generate, pads_safely, room_for
from lexp.evaluation.scorers import last_number, load_scorer, scorer_name
from lexp.evaluation.team import SOLO, Team
from lexp.models.tokenizer import decode, special_tokens, stop_tokens
from lexp.results.record import Prediction
from lexp.spec.errors import InputError
from lexp.spec.schema import Spec

_ROOM_BEYOND_THE_LONGEST = 1.25


@dataclass(frozen=True)
class Question:
    prompt: list[int]
    """The tokens that come before the last answer in training."""
    answer: list[int]
    reference: str


class Exam:
    def __init__(self, spec: Spec, corpus: Corpus, tokenizer: Any) -> None:
        self._tokenizer, self._batch = tokenizer, spec.generation.batch
        self._special = special_tokens(tokenizer)
        self._splits = splits = {"validation": corpus.held_out, "test": corpus.test}
        self.questions = {name: self._questions(split) for name, split in splits.items() if split is not None}
        every = [question for questions in self.questions.values() for question in questions]
        self.scorer = scorer_name(spec.scorer, [question.reference for question in every])
        self._score = load_scorer(self.scorer)
        longest = max(len(question.answer) for question in every)
        self.max_new_tokens = spec.generation.max_new_tokens or math.ceil(_ROOM_BEYOND_THE_LONGEST * longest)
        self._stops = stop_tokens(tokenizer, [question.answer for question in every])

    def summary(self) -> str:
        counts = " and ".join(f"{len(questions):,} {name}" for name, questions in self.questions.items())
        return f"Accuracy is by {self.scorer}, on {counts} questions, with up to {self.max_new_tokens} new tokens."

    def warnings(self) -> list[str]:
        """Also tries the scorer, so that a faulty one is found before training."""
        references = [question.reference for questions in self.questions.values() for question in questions]
        self._score(references[0], references[0])
        lacking = sum(last_number(text) is None for text in references) if self.scorer == "final_number" else 0
        return [f"{lacking:,} reference answers have no final number, and always count as wrong."] if lacking else []

    def sit(
        self, model: Any, placement: Placement, name: str, on_batch: Callable[[int], None], team: Team = SOLO
    ) -> list[Prediction]:
        """`on_batch` is told how many questions are done."""
        questions = self.questions[name]
        most = room_for(model, max(len(question.prompt) for question in questions), self.max_new_tokens)
        own: dict[int, str] = {}
        batches, seat = list(self._batches(questions, pads_safely(model))), team.seat
        for start in range(0, len(batches), seat.replicas):
            on_batch(sum(map(len, batches[:start])))
            batch = batches[start + seat.replica] if start + seat.replica < len(batches) else []
            prompts = [questions[n].prompt for n in batch] or [self._stops[:1]]  # A filler keeps the ranks in step.
            pixels = self._pixels(name, batch)
            with torch.no_grad(), team.generating():
                new = team.run(
                    partial(generate, model, placement, prompts, self._stops, most, team.in_lockstep, pixels)
                )
            own |= dict(zip(batch, map(self._decode, new), strict=False))
        answers = dict(ChainMap(*team.collect(own)))
        return [
            Prediction(
                split=name,
                prompt=self._decode(question.prompt),
                reference=question.reference,
                prediction=answers[n],
                score=self._score(answers[n], question.reference),
            )
            for n, question in enumerate(questions)
        ]

    def _pixels(self, name: str, batch: list[int]) -> torch.Tensor | None:
        split = self._splits[name]
        return torch.from_numpy(split.pixels(batch)) if batch and split and split.images else None

    def _batches(self, questions: list[Question], may_pad: bool) -> Iterator[list[int]]:
        """Longest first, so that there is little padding, and a lack of memory shows at once."""
        order = sorted(range(len(questions)), key=lambda n: -len(questions[n].prompt))
        for _, alike in groupby(order, key=lambda n: may_pad or len(questions[n].prompt)):
            group = list(alike)
            yield from (group[start : start + self._batch] for start in range(0, len(group), self._batch))

    def _questions(self, split: Split) -> list[Question]:
        questions = []
        for position in split.usable:
            prompt, answer = split.store.question(position)
            if not prompt:
                raise InputError(f"Accuracy needs a prompt and an answer, and {split.place(position)} has no prompt.")
            reference = self._decode(answer[:-1] if answer[-1] in self._special else answer)
            questions.append(Question(prompt, answer, reference))
        return questions

    def _decode(self, tokens: list[int]) -> str:
        return decode(self._tokenizer, tokens)
