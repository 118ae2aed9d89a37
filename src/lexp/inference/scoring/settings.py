"""The settings that a model is scored with: those of its training, less its data's, under the user's own."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from lexp.data.prompt_form import PromptForm
from lexp.data.source_settings import FORMS
from lexp.inference.saved import SavedModel
from lexp.spec.groups import DataSpec, HardwareSpec, MemorySpec, PrecisionSpec, StrategySpec, TaskSpec, VisionSpec
from lexp.spec.schema import Spec
from lexp.utils.errors import InputError

MODEL_KEYS = ("revision", "config", "trust_remote_code")
_SCORED = ("eval_path", "test_path", "eval_split", "test_split")
_OF_TRAINING = ("path", "weights", "generator", "split", "train_size", "max_characters", "shuffle", "forgetting")
_APPLY = ("data", "task", "generation", "precision", "hardware", "scorer", "seq_len", "batch", "quantize", "output_dir")
_KEPT_FOR_NEW_DATA = {
    *("prompt", "completion", "text", "messages", "chosen", "rejected", "label", "image", "columns", "template"),
    *("train_on_prompt", "pack", "token_type", "split_seed", "config", "revision"),
}
_ONE_DEVICE = {"devices": 1, "nodes": 1, "tp": 1, "pp": 1, "strategy": StrategySpec(), "memory": MemorySpec()}


def check_keys(typed: Collection[str]) -> None:
    for key in typed:
        section, _, name = key.partition(".")
        if key == "data.path":
            raise InputError("data.path is data to train on. Score a file with data.test_path or data.eval_path.")
        if key in ("model", "model.id", "model.adapter"):
            raise InputError(f"Name the model by itself, without {key}=, as in lexp eval best my-model.")
        applies = section in _APPLY or (section == "model" and name.partition(".")[0] in MODEL_KEYS)
        if not applies or (section == "data" and (name in _OF_TRAINING or name.startswith("forgetting"))):
            raise InputError(f"{key} does not apply, since lexp eval trains nothing and uses one device. Leave it out.")


@dataclass(frozen=True)
class Asked:
    """The command's settings. Only the `typed` keys count, and the rest of `spec` are defaults."""

    spec: Spec
    typed: Collection[str]

    def within(self, section: str) -> dict[str, Any]:
        """The typed keys of a section, with their values."""
        names = {key.split(".")[1] for key in self.typed if key.startswith(f"{section}.")}
        names = {"target" if name == "_target_" else name for name in names}
        return {name: getattr(getattr(self.spec, section), name) for name in names}

    @property
    def has_new_data(self) -> bool:
        given = dict(self.spec.data) if "data" in self.typed else self.within("data")
        return any(map(given.get, _SCORED))


@dataclass(frozen=True)
class Settings:
    spec: Spec
    form: PromptForm | None
    """The form that its questions are asked in."""
    like: SavedModel
    """The model whose training these settings come from: itself, or for one that lexp did not train, another."""


def settings_for(saved: SavedModel, models: Collection[SavedModel], asked: Asked) -> Settings:
    """A model that is no cell is read and asked like the first cell, apart from any form that it has itself."""
    lead = next((each for each in models if each.spec), None) or next((each for each in models if each.form), saved)
    lead = saved if saved.spec else lead
    has_own_form = saved.form and (saved.form.classifies or not (lead.form and lead.form.classifies))
    like = saved if has_own_form else lead
    spec = lead.spec or asked.spec
    if not saved.spec:
        spec = _for_other_model(spec, saved, like.form if like is not lead or not lead.spec else None)
    changes = _ONE_DEVICE | {"hardware": HardwareSpec(), "batch": 1, "model": saved.model}
    spec = _with_typed(spec.model_copy(update=changes), asked)
    spec = spec.model_copy(update={"data": _data(spec, like.form, asked)})
    if asked.has_new_data and spec.data.has_test and spec.scorer == "none" and "scorer" not in asked.typed:
        spec = spec.model_copy(update={"scorer": "auto"})
    if asked.has_new_data and not (spec.data.eval_path or spec.data.eval_split):
        spec = spec.for_questions()
    return Settings(spec, like.form, like if like.spec or not lead.spec else lead)


def _for_other_model(spec: Spec, saved: SavedModel, form: PromptForm | None) -> Spec:
    vision = saved.vision.vision if saved.vision else VisionSpec(processor=spec.vision.processor)
    changes = {"precision": PrecisionSpec(), "quantize": "none", "vision": vision}
    if form and form.classifies:
        task = {"name": "classify", "_target_": "lexp.tasks.classify.Classify", "examples": "classes"}
        changes["task"] = TaskSpec.model_validate(task | {"args": {"chat": form.kind == "chat"}})
    if form and not isinstance(spec.data.path, list):
        changes["data"] = spec.data.model_copy(update={"template": form.template})
    return spec.model_copy(update=changes)


def _with_typed(spec: Spec, asked: Asked) -> Spec:
    changes = {key: getattr(asked.spec, key) for key in _APPLY if key in asked.typed}
    for section in ("task", "generation", "precision", "hardware"):
        changes.setdefault(section, getattr(spec, section).model_copy(update=asked.within(section)))
    return spec.model_copy(update=changes)


def _data(spec: Spec, form: PromptForm | None, asked: Asked) -> DataSpec:
    """New files are scored whole, and read with only those of the training data's keys that shape an example."""
    data, typed = spec.data, asked.within("data")
    template = form.template if form and (asked.has_new_data or "data" in asked.typed) else data.template
    if "data" in asked.typed:
        is_trained_form = form and "template" not in typed
        data = data.model_copy(update={"template": template}) if is_trained_form and template else data
    elif asked.has_new_data:
        path = data.path if isinstance(data.path, str) else "new data"
        data = DataSpec(path=path).model_copy(
            update=data.model_dump(include=_KEPT_FOR_NEW_DATA) | {"template": template}
        )
        data = data.model_copy(update={"pack": data.pack and not (typed.get("test_path") or typed.get("test_split"))})
    if spec.task.classifies:  # Only `prompt` may name the text's column beside a template.
        data = data.model_copy(update={"text": None, "prompt": data.text or data.prompt})
        return data.model_copy(update={{"text": "prompt"}.get(key, key): value for key, value in typed.items()})
    named = [keys for keys in FORMS if any(map(typed.get, keys))]
    return data.model_copy(update={key: None for keys in FORMS if named and keys not in named for key in keys} | typed)
