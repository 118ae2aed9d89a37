"""Find whatever a command may run: a cell, a folder or a hub id, of a whole model or of an adapter."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lexp.data.prompt_form import PromptForm, form_of_files, saved_form, training_form
from lexp.data.resolve import resolve_files
from lexp.inference.find import find_base_model, finished_cell
from lexp.inputs import CLASSIFIER_FILE, ModelFiles, read_settings
from lexp.models.fetch import fetch_adapter, fetch_model
from lexp.models.vision.saved import SavedVision, saved_vision
from lexp.results.folder import CellFolder
from lexp.results.record import Result
from lexp.spec import keys
from lexp.spec.groups import ModelSpec
from lexp.spec.schema import Spec
from lexp.utils.digest import digest, file_digest
from lexp.utils.errors import InputError
from lexp.utils.locations import user_path


@dataclass(frozen=True, eq=False)
class SavedModel:
    name: str
    folder: Path
    """That of the whole model's weights, or of the adapter's."""
    model: ModelSpec
    """With `files`, what Transformers loads: the whole model, or the adapter's base."""
    files: ModelFiles
    cell: CellFolder | None = None
    result: Result | None = None
    spec: Spec | None = None

    @property
    def is_adapter(self) -> bool:
        return (self.folder / "adapter_config.json").exists()

    @property
    def random_base(self) -> Path | None:
        return self.cell.random_base if self.cell and not self.model.pretrained else None

    @property
    def tokenizer_files(self) -> ModelFiles:
        """An adapter that is no cell may bring a tokenizer, or a chat template, that its base lacks."""
        has_own = self.is_adapter and not self.cell and any(self.folder.glob("tokenizer*"))
        return ModelFiles(folder=self.folder) if has_own else self.files

    @cached_property
    def form(self) -> PromptForm | None:
        """How its prompts were made, if that is known."""
        return form_of_cell(self.cell, self.spec) if self.cell and self.spec else saved_form(self.folder)

    @cached_property
    def classifier(self) -> dict[str, Any]:
        """A classifier's labels and prompt, and nothing for any other model."""
        found = read_settings(file := self.folder / CLASSIFIER_FILE)
        if self.form and self.form.classifies and "labels" not in found:
            raise InputError(f"{file} is missing or damaged, and it holds this classifier's labels.")
        return found

    @cached_property
    def vision(self) -> SavedVision | None:
        return saved_vision(self.folder)


def form_of_cell(cell: CellFolder, spec: Spec) -> PromptForm | None:
    """A cell of an earlier release saved no form, which then comes from its data, or at least from its template."""
    if form := saved_form(cell.weights):
        return form
    if spec.task.classifies:
        return form_of_files(spec, [])
    with suppress(InputError):
        return training_form(spec, resolve_files(spec.model_copy(update={"scorer": "none"})))
    return PromptForm(kind="prompt", template=spec.data.template) if spec.data.template else None


def find_saved(name: str, changes: Mapping[str, Any]) -> SavedModel:
    """`changes` are `model.*` settings for a model that is no cell."""
    path = user_path(name)
    owner = CellFolder.holding(path)
    if any(each.exists() for each in (owner.result_file, owner.progress_file)):
        return saved_cell(*finished_cell(path), name)
    if path.exists() and not any((path / file).exists() for file in ("config.json", "adapter_config.json")):
        raise InputError(f"{name} is neither a cell nor a model: it has no result.json or config.json.")
    try:
        return _of_adapter(name, changes) if (path / "adapter_config.json").exists() else _whole(name, changes)
    except InputError as error:
        if "lacks config.json" in str(error):  # On the hub, it may be an adapter.
            with suppress(InputError):
                return _of_adapter(name, changes)
        raise InputError(str(error).replace("model.id=", "").replace("model.adapter=", "")) from None


def _whole(name: str, changes: Mapping[str, Any]) -> SavedModel:
    files = fetch_model(model := ModelSpec(id=name, **changes))
    assert files.folder is not None
    return SavedModel(name, files.folder, model, files)


def _of_adapter(name: str, changes: Mapping[str, Any]) -> SavedModel:
    adapter = fetch_adapter(name, with_tokenizer=True)
    if not (base := adapter.config.get("base_model_name_or_path")):
        raise InputError(f"The adapter in {name} does not name its base. Set base_model_name_or_path in its config.")
    model = ModelSpec(id=base, new_tokens=adapter.new_tokens, **changes)
    files, own = fetch_model(model), sorted([*adapter.folder.glob("tokenizer*"), *adapter.folder.glob("*.jinja")])
    files.tokenizer = digest([files.tokenizer, *map(file_digest, own)])[:16]
    return SavedModel(name, adapter.folder, model, files)


def saved_cell(cell: CellFolder, result: Result, name: str = "") -> SavedModel:
    """What a finished cell trained. `name` is what the user called it."""
    spec, name = keys.validate(result.spec), name or str(cell.path)
    if cell.adapter_config.exists():
        return SavedModel(name, cell.weights, spec.model, find_base_model(cell, spec, result), cell, result, spec)
    kept = spec.model.model_dump(include={"name", "config", "trust_remote_code"})
    model = ModelSpec(id=str(cell.weights.absolute()), **kept)
    files = fetch_model(model).model_copy(update={"takes_images": bool(spec.vision.native)})
    return SavedModel(name, cell.weights, model, files, cell, result, spec)
