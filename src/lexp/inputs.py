"""A cell's model and data, found on this machine and pinned to their content."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from lexp.spec.groups import DataSpec, ModelSpec, TaskSpec, VisionSpec
from lexp.spec.schema import Spec
from lexp.utils.digest import digest, file_digest
from lexp.utils.errors import InputError

ROUGH_TOKENIZER = "rough"
"""Names the tokenizer that estimates lengths for a plan, when the model's own is unavailable."""
NEW_TOKENS_FILE = "adapter_new_tokens.json"
"""Beside an adapter, it lists the `model.new_tokens` that it was trained with."""
CLASSIFIER_FILE = "classifier.json"
"""Beside a classifier's weights, it holds the labels and the form of the prompt."""
PROMPT_FILE = "prompt.json"
"""Beside any weights, it says how their prompts were made."""

DATA_NAMES = {"name", "revision", "forgetting_path"} | {
    f"{of}{what}" for of in ("", "eval_", "test_") for what in ("path", "config", "split")
}
"""The `data` keys that only say where the rows are. Hashes of their content stand in for them."""
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")

Pins = dict[Path, str]
"""Each file's hash at the time when the sweep found it."""


def pin(files: Iterable[Path]) -> Pins:
    return {file: file_digest(file) for file in files}


def check_unchanged(*pinned: Pins) -> None:
    """Refuse files that changed after they were hashed, since identities and cache keys are made of the hashes."""
    for pins in pinned:
        for file, known in pins.items():
            if not file.is_file() or file_digest(file) != known:
                raise InputError(f"{file} has changed since the command started. Run it again once the file is ready.")


class ModelFiles(BaseModel):
    folder: Path | None = None
    """None for a model that is built from its architecture alone."""
    revision: str | None = None
    """The hub's commit, or a hash of a local folder."""
    tokenizer: str | None = None
    """A hash of the files that make the tokenizer."""
    has_tokenizer: bool = True
    """False for a model that is built from its architecture to train on token ids."""
    takes_images: bool = False
    """Whether this cell gives it images, through its own processor."""
    config: dict[str, Any] = {}
    """The content of its config.json."""
    pins: Pins = {}
    """Empty for the hub's files, which do not change."""

    def settings(self, model: ModelSpec) -> dict[str, Any]:
        """The model's config.json with the user's changes, read without Transformers."""
        changes = model.config if model.pretrained else model.architecture | model.config
        return (self.config.get("text_config") or {}) | self.config | changes

    def tokenizer_for(self, model: ModelSpec) -> str | None:
        """A hash of the tokenizer with `model.new_tokens` added."""
        return digest([self.tokenizer, model.new_tokens])[:16] if model.new_tokens else self.tokenizer

    @property
    def is_local(self) -> bool:
        return self.revision is not None and self.revision.startswith("local-")


class DataFile(BaseModel):
    path: Path
    digest: str
    """A hash of everything that decides its rows."""
    pins: Pins = {}
    images: str | None = None
    """One hash of the image files that it names."""


class SplitFiles(BaseModel):
    train: list[DataFile]
    held_out: list[DataFile] = []
    """Empty if rows are to be split off from `train`."""
    test: list[DataFile] = []
    unrelated: list[DataFile] = []

    def digests(self) -> dict[str, list[str]]:
        found = {name: [file.digest for file in getattr(self, name)] for name in SplitFiles.model_fields}
        return {name: digests for name, digests in found.items() if digests or name in ("train", "held_out")}


class Source(SplitFiles):
    """One source of a mixture. Files that score the mixture as a whole are a source too, with no `train`."""

    name: str
    data: DataSpec
    """The settings that it is read with."""
    holds_out: bool = True
    """False if `data.eval_path` names one held-out set for the whole mixture."""

    def content(self) -> list[object]:
        """What identifies it. A name is a part of that if a metric is named after it."""
        settings = self.data.model_dump(mode="json", exclude=DATA_NAMES, exclude_defaults=True)
        return [self.name if self.holds_out else None, settings, self.digests()]


class NamedSet(BaseModel):
    """A test set that is scored by itself, under its name."""

    name: str
    kind: Literal["questions", "choices", "classes"]
    files: list[DataFile]
    data: DataSpec
    """The settings that it is read with."""
    choices: str | None = None
    """The column of choices, if it was named."""

    def read_as(self, spec: Spec) -> Spec:
        task = spec.task if self.kind == "classes" else TaskSpec.model_validate({})
        vision = spec.vision if self.kind == "questions" else VisionSpec()
        return spec.model_copy(update={"data": self.data, "task": task, "vision": vision})

    def content(self) -> list[object]:
        settings = self.data.model_dump(mode="json", exclude=DATA_NAMES, exclude_defaults=True)
        return [self.kind, settings, self.choices, [file.digest for file in self.files]]


class DataFiles(SplitFiles):
    test_sets: list[NamedSet] = []
    classes: list[str] = []
    """The labels that a classifier can answer with."""
    sources: list[Source] = []
    """Empty unless this is a mixture, whose splits then have the files of all its sources."""
    listing: list[str] = []
    """Which files of a folder, a glob or an archive went to which split."""
    notes: list[str] = []
    has_text: bool = True
    """False if they all hold token ids."""

    def answers_held_out(self, spec: Spec) -> bool:
        """Whether scoring covers the held-out rows. Beside named sets, it does only for a scorer that those leave."""
        is_scorer_left = spec.scorer != "auto" and all(each.kind != "questions" for each in self.test_sets)
        return bool(self.test or self.classes or not self.test_sets or is_scorer_left)


class Adapter(BaseModel):
    folder: Path
    digest: str
    config: dict[str, Any]
    new_tokens: list[str] = []
    pins: Pins = {}


class Continued(BaseModel):
    """The last checkpoint of a finished cell."""

    checkpoint: Path
    digest: str
    step: int


class Inputs(DataFiles):
    model: ModelFiles
    encoder: ModelFiles | None = None
    projection: Path | None = None
    """The folder of an earlier cell's image projection, to start from."""
    adapter: Adapter | None = None
    continued: Continued | None = None

    def check_weights_unchanged(self) -> None:
        """Check the model, encoder and adapter. Data needs no check once its tokens are cached."""
        check_unchanged(*(files.pins for files in (self.model, self.encoder, self.adapter) if files))

    def content(self) -> dict[str, object]:
        """The hashes and revisions that identify these inputs, whatever their paths."""
        return {
            "model": self.model.revision,
            **self.digests(),
            **({"sources": [source.content() for source in self.sources]} if self.sources else {}),
            **({"test_sets": {each.name: each.content() for each in self.test_sets}} if self.test_sets else {}),
            **({"encoder": self.encoder.revision} if self.encoder else {}),
            **({"adapter": self.adapter.digest} if self.adapter else {}),
            **({"continued": self.continued.digest} if self.continued else {}),
        }


def read_settings(file: Path) -> dict[str, Any]:
    """Read a JSON config. A missing or damaged one gives {}, and Transformers later says what is wrong."""
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
