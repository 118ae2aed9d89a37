"""Everything that a cell is asked: its held-out and test questions, and its named test sets."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from lexp.data.corpus import Corpus
from lexp.data.split import Split
from lexp.devices.precision import Placement
from lexp.evaluation.answering import Answerer
from lexp.evaluation.classifier import Classifier
from lexp.evaluation.multiple_choice import MultipleChoice
from lexp.evaluation.questions import OpenQuestions
from lexp.ops.forward import Forward
from lexp.parallel.context import SINGLE_PROCESS, DistributedContext
from lexp.results.record import Prediction, Scores, SetScores
from lexp.spec.schema import Spec
from lexp.utils.digest import digest


class Evaluator:
    def __init__(self, spec: Spec, corpus: Corpus, tokenizer: Any) -> None:
        def answerer(splits: Mapping[str, Split], classifies: bool) -> Answerer:
            if classifies:
                return Classifier(spec, corpus.train, splits, tokenizer)
            # A mixture's sources have no say in how its test set is scored, so that mixtures can be compared on it.
            # Nor have chosen answers, which are seldom of the test set's kind.
            is_apart = corpus.files.sources or spec.task.has_preferences
            deciding = ["test"] if is_apart and "test" in splits else list(splits)
            return OpenQuestions(spec, splits, deciding, tokenizer)

        self._corpus = corpus
        # In `lexp eval` a test set may stand in for the held-out rows, and is then asked only once.
        is_test_set = corpus.held_out in (corpus.test, *corpus.test_sets.values())
        own = ({} if is_test_set else {"validation": corpus.held_out}) | ({"test": corpus.test} if corpus.test else {})
        self.own = answerer(own, spec.task.classifies) if own and corpus.files.answers_held_out(spec) else None
        """It answers the held-out rows and the one test set that has no name."""
        self.sets: dict[str, Answerer | MultipleChoice] = {}
        for named in corpus.files.test_sets:
            key, split = _key(named.name), corpus.test_sets[named.name]
            is_choices, classifies = named.kind == "choices", named.kind == "classes"
            self.sets[named.name] = MultipleChoice(key, split) if is_choices else answerer({key: split}, classifies)

    def summary(self) -> str:
        return "\n".join(each.summary() for each in (self.own, *self.sets.values()) if each)

    def warnings(self) -> list[str]:
        return list(dict.fromkeys(self._of_each(lambda answerer: answerer.warnings())))

    def class_warnings(self) -> list[str]:
        """Those of the warnings that a reader of the results needs, since they cap the accuracy."""
        answerers = (each for each in (self.own, *self.sets.values()) if isinstance(each, Classifier))
        return [warning for each in answerers for warning in each.warnings()]

    def position_warnings(self, model: Any) -> list[str]:
        return list(self._of_each(lambda answerer: answerer.position_warnings(model)))

    def _of_each(self, warnings: Callable[[Answerer], list[str]]) -> Iterator[str]:
        yield from warnings(self.own) if self.own else ()
        for name, each in self.sets.items():
            if isinstance(each, Answerer):
                yield from (line if isinstance(each, Classifier) else f"{name}: {line}" for line in warnings(each))

    def conditions(self) -> dict[str, Any]:
        """What two cells must share for their scores to be comparable."""
        found: dict[str, Any] = (
            {"test_sets": {name: self._fingerprint(name) for name in self.sets}} if self.sets else {}
        )
        if self.own:
            asked = self._corpus.test or self._corpus.held_out
            found |= {"questions": asked.fingerprint, "scorer": self.own.scorer}
            found |= {"max_new_tokens": self.own.max_new_tokens} if isinstance(self.own, OpenQuestions) else {}
        return found

    def _fingerprint(self, name: str) -> str:
        if isinstance(scored := self.sets[name], MultipleChoice):
            return scored.fingerprint
        how = scored.classes if isinstance(scored, Classifier) else [scored.scorer, scored.max_new_tokens]
        return digest([self._corpus.test_sets[name].fingerprint, how])[:16]

    def run(
        self,
        model: Any,
        placement: Placement,
        name: str,
        on_batch: Callable[[int], None],
        context: DistributedContext = SINGLE_PROCESS,
    ) -> list[Prediction]:
        """Answer and score the `validation` or the `test` questions. `on_batch` is told how many are done."""
        assert self.own is not None
        return self.own.run(model, placement, name, on_batch, context)

    def score_all(
        self, forward: Forward, batch: int, progress: Callable[[str, int, int], None], context: DistributedContext
    ) -> tuple[Scores, list[Prediction]]:
        """`progress` is told a set's name, its number of questions and how many are done."""
        scores, predictions = Scores(), []
        for name, questions in self.own.questions.items() if self.own else ():
            answers = self.run(forward.model, forward.placement, name, partial(progress, name, len(questions)), context)
            scores.marks[name] = [answer.score for answer in answers]
            if isinstance(self.own, Classifier):
                scores.classes[name] = self.own.class_predictions(answers)
            predictions += answers
        for name, scored in self.sets.items():
            on_batch = partial(progress, name, len(self._corpus.test_sets[name]))
            if isinstance(scored, MultipleChoice):
                scores.sets[name], answers = scored.scores(scored.log_probs(forward, batch, on_batch, context))
            else:
                answers = scored.run(forward.model, forward.placement, _key(name), on_batch, context)
                scores.sets[name] = SetScores(
                    fingerprint=self._fingerprint(name),
                    marks=[answer.score for answer in answers],
                    classes=scored.class_predictions(answers) if isinstance(scored, Classifier) else None,
                )
            predictions += answers
        return scores, predictions


def _key(name: str) -> str:
    """A named set's `split` among the predictions."""
    return f"test/{name}"
