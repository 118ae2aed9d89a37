"""Classify texts by greedy decoding that can only spell a label: one pass over each text, and a few cached steps."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lexp.data.class_store import form_of
from lexp.data.columns import listed
from lexp.data.split import Split
from lexp.evaluation.answering import Answerer, Question
from lexp.evaluation.label_tree import LabelTree
from lexp.results.record import ClassPredictions, Prediction
from lexp.spec.schema import Spec
from lexp.utils.errors import InputError


class Classifier(Answerer):
    scorer = "classes"

    def __init__(self, spec: Spec, train: Split, splits: Mapping[str, Split], tokenizer: Any) -> None:
        super().__init__(spec, splits, tokenizer)
        forms = [form_of(part) for split in (train, *splits.values()) for part in split.parts]
        if not forms[0] or any(not form or form.labels != forms[0].labels for form in forms):
            raise InputError("The sources' templates give the labels different tokens. End them all alike.")
        self._train, self.classes, self._tree = train, list(forms[0].labels), LabelTree(forms[0].labels)
        self.max_new_tokens, self._stops, self._allowed = self._tree.depth, self._tree.stops, self._tree.allowed
        self.questions = {
            name: [
                Question(*split.store.question(entry), label, n)
                for n, (entry, label) in enumerate(zip(split.usable, split.column("label"), strict=True))
            ]
            for name, split in splits.items()
        }

    def summary(self) -> str:
        return f"Accuracy and macro-F1 are of {len(self.classes):,} classes, on {self._counts()} texts."

    def warnings(self) -> list[str]:
        found, trained = [], set(self._train.column("label"))
        trains = self._train.name == "training"  # In `lexp eval`, a scored split stands in for it.
        if untrained := [name for name in self.classes if trains and name not in trained]:
            found.append(f"{len(untrained):,} of the classes have no row that trains: {listed(untrained)}.")
        for split in self._splits.values():
            known = set(self.classes)
            is_new = np.array([label not in known for label in split.column("label")])
            names = listed(list(dict.fromkeys(split.column("label")[is_new])))
            found += split.describe_rows(split.usable[is_new], f"always wrong: the training data has no {names}")
        return found

    def class_predictions(self, predictions: list[Prediction]) -> ClassPredictions:
        names = [*self.classes, *sorted({each.reference for each in predictions}.difference(self.classes))]
        places = {name: n for n, name in enumerate(names)}
        return ClassPredictions(
            names=names,
            true=[places[each.reference] for each in predictions],
            predicted=[places[each.prediction] for each in predictions],
        )

    def _text(self, tokens: list[int]) -> str:
        return self._tree.label(tokens)

    def _score(self, prediction: str, reference: str) -> float:
        return float(prediction == reference)
