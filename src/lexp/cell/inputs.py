"""Find or download each distinct model and data set of a sweep once."""

from collections.abc import Callable, Sequence
from functools import cache

from lexp.cell.continuation import find_continued
from lexp.cell.identity import user_code_digests
from lexp.cell.own_vision import may_use_own_vision, uses_own_vision
from lexp.data.resolve import resolve_files
from lexp.inputs import DataFiles, Inputs, ModelFiles
from lexp.models.fetch import fetch_adapter, fetch_encoder, fetch_model, fetch_outline
from lexp.models.vision.saved import PROJECTION_FILE
from lexp.results.metrics import of_set, set_of
from lexp.spec.groups import ModelSpec
from lexp.spec.schema import Spec
from lexp.utils.digest import digest
from lexp.utils.errors import InputError

_OF_KIND = {"questions": ["accuracy"], "choices": ["accuracy", "accuracy_norm"], "classes": ["accuracy", "macro_f1"]}
_INPUT_KEYS = {"model", "vision", "data", "task", "continue_from", "scorer", "objective"}
"""The keys that finding the inputs reads. Specs that agree on them share their inputs."""


class InputFinder:
    def __init__(self, with_weights: bool = True, fetch: Callable[[ModelSpec, bool], ModelFiles] | None = None) -> None:
        self._with_weights = with_weights
        self._encoders: dict[str, ModelFiles | None] = {}
        self._fetch = fetch or (fetch_model if with_weights else fetch_outline)
        self._models: dict[str, ModelFiles] = {}
        self._data: dict[str, DataFiles] = {}
        self._own_vision: dict[str, bool] = {}
        self._inputs: dict[str, Inputs] = {}
        self._adapter, self._continued = cache(fetch_adapter), cache(find_continued)

    def find_all(self, specs: Sequence[Spec], warm_up: Callable[[], object], announce: Callable[[str], None]) -> None:
        """Find every spec's inputs, quick checks first. After those, `warm_up` starts what can run meanwhile."""
        for spec in specs:
            user_code_digests(spec)
        distinct = {_inputs_key(spec): spec for spec in specs}.values()
        for spec in distinct:
            self._needs_tokenizer(spec)
        warm_up()
        announce("Finding the model and the hardware")
        for spec in distinct:
            self.inputs(spec)

    def data(self, spec: Spec) -> DataFiles:
        settings = spec.data.model_dump(exclude={"weights"})
        key = digest([settings, spec.task.examples, spec.generates, spec.vision.is_on, bool(spec.vision.native)])
        if key not in self._data:
            self._data[key] = resolve_files(spec)
        return self._data[key]

    def _needs_tokenizer(self, spec: Spec) -> bool:
        """Check the data. If it has images, its faults may depend on the model, so they wait until that is known."""
        try:
            return self.data(spec).has_text
        except InputError:
            if spec.vision.native or not may_use_own_vision(spec):
                raise
            return True

    def model(self, spec: Spec) -> ModelFiles:
        if (key := digest([spec.model, has_text := self._needs_tokenizer(spec)])) not in self._models:
            self._models[key] = self._fetch(spec.model, has_text)
        if (use := digest([key, spec.data, spec.vision, spec.task.has_preferences])) not in self._own_vision:
            self._own_vision[use] = uses_own_vision(spec, self._models[key])
        return self._models[key].model_copy(update={"takes_images": self._own_vision[use]})

    def inputs(self, spec: Spec) -> Inputs:
        if (key := _inputs_key(spec)) not in self._inputs:
            self._inputs[key] = self._find(spec)
        return self._inputs[key]

    def _find(self, spec: Spec) -> Inputs:
        adapter = self._adapter(spec.model.adapter) if spec.model.adapter else None
        continued = self._continued(spec.continue_from) if spec.continue_from else None
        model = self.model(spec)
        data = self.data(spec.with_own_vision(model.takes_images))
        _check_scoring(spec, data)
        found = Inputs(model=model, adapter=adapter, continued=continued, **dict(data))
        return self._with_encoder(spec, found) if spec.vision.is_on else found

    def _with_encoder(self, spec: Spec, found: Inputs) -> Inputs:
        starts = found.adapter and found.adapter.folder, spec.model.pretrained and found.model.folder
        start = next((folder for folder in starts if folder and (folder / PROJECTION_FILE).is_file()), None)
        if (key := digest([spec.vision, start])) not in self._encoders:
            self._encoders[key] = fetch_encoder(spec.vision, self._with_weights, start)
        return found.model_copy(update={"encoder": self._encoders[key], "projection": start})


def _inputs_key(spec: Spec) -> str:
    return repr(spec.model_dump(include=_INPUT_KEYS))


def _check_scoring(spec: Spec, data: DataFiles) -> None:
    """Refuse an objective that the test sets will not give, and a scorer that nothing would use."""
    wholes = [(whole, each.name) for each in data.test_sets for whole in _OF_KIND[each.kind]]
    offered = [of_set(whole + when, name) for when in ("", "_before") for whole, name in wholes]
    is_displaced = spec.objective == "accuracy" and data.test_sets and not data.answers_held_out(spec)
    if is_displaced or (set_of(spec.objective) and spec.objective not in offered):
        known = f"The test sets give {', '.join(offered[: len(wholes)])}." if wholes else "No test set has a name."
        raise InputError(f"objective={spec.objective} is not measured. {known}")
    if data.classes and spec.scorer not in ("auto", "none") and all(s.kind != "questions" for s in data.test_sets):
        raise InputError(f"A class is either right or wrong, so scorer={spec.scorer} does not apply. Leave it out.")
