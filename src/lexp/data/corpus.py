"""Load a cell's training, held-out and test splits, and report what was cut, dropped or leaked."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lexp.data import generated
from lexp.data.choice_store import load_choices
from lexp.data.class_store import ClassStore, load_classes
from lexp.data.image_chats import ImageChats
from lexp.data.images import ImageStore
from lexp.data.source_settings import naming_source
from lexp.data.split import MAX_LISTED, Positions, Split
from lexp.data.store import TokenStore
from lexp.data.token_files import are_token_files
from lexp.data.tokenise import load_tokens
from lexp.inputs import DataFile, DataFiles, Inputs
from lexp.models.vision.tokens import IMAGE_TOKEN
from lexp.spec.groups import DataSpec, TaskSpec, VisionSpec
from lexp.spec.schema import Spec
from lexp.utils.errors import InputError

if TYPE_CHECKING:
    from lexp.models.vision.encoder import VisionEncoder
    from lexp.models.vision.processor import Processor

__all__ = ["Corpus", "Split", "load_corpus", "load_splits", "load_test_sets", "own_processor", "vision_encoder"]

_MAX_DEFAULT_HELD_OUT = 200


@dataclass(frozen=True)
class Corpus:
    train: Split
    held_out: Split
    test: Split | None
    unrelated: Split | None
    seq_len: int
    files: DataFiles
    encoder: "VisionEncoder | None" = None
    processor: "Processor | None" = None
    """The model's own, if it is given images."""
    test_sets: dict[str, Split] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.processor and self.image_source is None:
            too_long = any(len(source.too_long) for source in self.train.sources)
            remedy = "Raise seq_len, which no image fits in." if too_long else "Name their column with data.image."
            raise InputError(f"No training row has an image. {remedy}")
        if self.processor and self.processor.cross_attends:
            asked = (split for split in self.test_sets.values() if split.images)
            for part in (*self.train.parts, *self.held_out.parts, *(self.test.parts if self.test else ()), *asked):
                _require_one_image(part)

    @cached_property
    def image_source(self) -> Split | None:
        """The first source with images for the model's own tower. One with a weight of 0 is the last resort."""
        chats = [source for source in (*self.train.parts, *self.train.sources) if source.images]
        return next((source for source in chats if any(source.pixels([n]) for n in range(len(source)))), None)

    @property
    def splits(self) -> list[Split]:
        return [
            split
            for split in (self.train, self.held_out, self.test, *self.test_sets.values(), self.unrelated)
            if split is not None
        ]

    @property
    def parts(self) -> list[Split]:
        """Each source's part of each split."""
        return [part for split in self.splits for part in split.parts]

    @property
    def held_out_sizes(self) -> dict[str, int]:
        """For a mixture whose sources have held-out examples of their own: how many, in order."""
        has_own = any(source.holds_out for source in self.files.sources)
        return {part.source: len(part) for part in self.held_out.parts if has_own}

    @property
    def longest(self) -> int:
        return int(max(split.column("longest").max() for split in self.splits))

    def summary(self) -> str:
        sizes = (
            f"{len(self.train):,} training examples ({int(self.train.column('length').sum()):,} tokens), "
            f"{len(self.held_out):,} held out; {self.train.forms()}"
        ) + (f"; an image is {self.encoder.tokens:,} tokens" if self.encoder else "")
        return ". ".join([sizes, *self.files.listing])

    def warnings(self, named: int = MAX_LISTED) -> list[str]:
        found = list(self.files.notes)
        for part in self.parts:
            found += part.notes() + part.truncation_warnings(self.seq_len, named)
        for part in self.train.parts:
            if not self.files.classes and (difference := part.selection_bias()):
                found.append(
                    f"data.train_size takes the first rows{f' of {part.source}' * bool(part.source)}, and they differ "
                    f"from the rest in {difference}, as in a sorted file. Shuffle the file, or train on all of it."
                )
        for part in self.parts[len(self.train.parts) :]:
            leaked = part.rows_within(self.train)
            found += part.describe_rows(leaked, "also in the training data, which flatters the scores", named)
            if part in self.held_out.parts and part.store.has_sides:
                asked = np.setdiff1d(part.usable[np.isin(part.column("prompt"), self.train.column("prompt"))], leaked)
                remedy = "for unseen prompts, set data.eval_path"
                found += part.describe_rows(
                    asked, f"asked in the training data too, with other answers; {remedy}", named
                )
        return list(dict.fromkeys(found))


def _require_one_image(split: Split) -> None:
    """Llama 3.2 Vision attends to the blank images that even out a batch, so its rows need equally many."""
    for position in split.usable:
        has_one = np.count_nonzero(split.store[position][0] == IMAGE_TOKEN) == 1
        if not (has_one and IMAGE_TOKEN in next(split.store.questions(position))[0]):
            raise InputError(
                f"{split.place(position)}: this model sees images by cross-attention, so every row needs exactly one, "
                "before its first answer. Otherwise its loss would depend on its batch. Remove such rows."
            )


def load_corpus(spec: Spec, inputs: Inputs, load_tokenizer: Callable[[], Any]) -> Corpus:
    """Load the data of one source."""
    tokenizer, encoder = cache(load_tokenizer), vision_encoder(spec, inputs)
    processor = own_processor(spec, inputs, tokenizer)
    found = load_splits(spec, inputs, tokenizer, encoder, processor=processor)
    train, held_out = found["train"], limit_held_out(found["held_out"], spec)
    test, unrelated = found.get("test"), found.get("unrelated")
    named = load_test_sets(spec, inputs, tokenizer, encoder, processor)
    return Corpus(train, held_out, test, unrelated, spec.seq_len, inputs, encoder, processor, named)


def load_test_sets(
    spec: Spec,
    inputs: Inputs,
    tokenizer: Callable[[], Any],
    encoder: "VisionEncoder | None",
    processor: "Processor | None",
) -> dict[str, Split]:
    found = {}
    for named in inputs.test_sets:
        own, data = named.read_as(spec), named.data
        with naming_source(named.name):
            if named.kind == "choices":
                store = load_choices(named, own, inputs.model, tokenizer)
                split = Split("test", store, named.files, _shuffled(_rows(store), data.split_seed), data.test_size)
            else:
                alone = inputs.model_copy(update={"train": [], "held_out": [], "test": named.files, "unrelated": []})
                split = load_splits(own, alone, tokenizer, encoder, processor=processor)["test"]
        split.name, found[named.name] = f"test/{named.name}", split
    return found


def load_splits(
    spec: Spec,
    inputs: Inputs,
    tokenizer: Callable[[], Any],
    encoder: "VisionEncoder | None",
    holds_out: bool = True,
    processor: "Processor | None" = None,
) -> dict[str, Split]:
    """Load the splits that have files. With no held-out files, rows are split off from `train`, if it `holds_out`."""
    data, spec = spec.data, spec.with_own_vision(processor is not None)

    def load_store(
        files: list[DataFile], read_as: Spec, held_out: bool
    ) -> tuple[TokenStore, ImageStore | ImageChats | None]:
        if files == [generated.SYNTHETIC_FILE]:
            return generated.SyntheticStore(spec, inputs.model, held_out=held_out), None
        if read_as.task.classifies:
            return load_classes(files, read_as, inputs, tokenizer), None
        has_chats = read_as.vision.native and not are_token_files(files)
        own = ImageChats(files, read_as, processor) if processor and has_chats else None
        images = ImageStore(files, spec, encoder) if encoder and read_as.vision.is_on else own
        return load_tokens(files, read_as, inputs.model, tokenizer, images), None if data.pack else images

    def load_split(name: str, files: list[DataFile], size: int | None, read_as: Spec = spec) -> Split:
        other, images = load_store(files, read_as, held_out=True)
        return Split(name, other, files, _shuffled(_rows(other), data.split_seed), size, images=images)

    found = {}
    if inputs.train:
        store, images = load_store(inputs.train, spec, held_out=False)
        rows = _rows(store)
        if holds_out and not inputs.held_out:
            drawn = _draw_held_out(store, data)
            found["held_out"], rows = (
                Split("held-out", store, inputs.train, drawn, images=images),
                np.delete(rows, drawn),
            )
        if isinstance(store, ClassStore) and data.train_size:
            rows = store.spread(_shuffled(rows, data.split_seed))
        train = Split("training", store, inputs.train, rows, data.train_size, data.max_characters, images)
        found = {"train": train} | found
    if inputs.held_out:
        found["held_out"] = load_split("held-out", inputs.held_out, data.eval_size)
    if inputs.test:
        found["test"] = load_split("test", inputs.test, data.test_size, spec.for_questions())
    if inputs.unrelated:
        # The training data's columns and template say nothing about this text.
        own = DataSpec(path="", train_on_prompt=True)
        as_text = spec.model_copy(update={"task": TaskSpec.model_validate({}), "data": own, "vision": VisionSpec()})
        found["unrelated"] = load_split("unrelated", inputs.unrelated, data.forgetting_size, as_text)
    for split in found.values():
        split.is_packed = data.pack
        if not len(split):
            reasons = " ".join(split.truncation_warnings(spec.seq_len, MAX_LISTED))
            remedy = " Raise seq_len." if "seq_len" in reasons else ""
            raise InputError(f"No {split.name} row has a token to train. {reasons}{remedy}".strip())
    return found


def limit_held_out(split: Split, spec: Spec) -> Split:
    """Apply `trainer.limit_val_batches`. The rows that it leaves out are not trained on either."""
    if spec.trainer.limit_val_batches is None:
        return split
    rows = _shuffled(np.unique(split.column("row")), spec.data.split_seed)
    size = spec.trainer.held_out_rows(len(rows), spec.global_batch)
    limited = Split(split.name, split.store, split.files, rows, size, images=split.images)
    limited.source, limited.is_packed = split.source, split.is_packed
    return limited if size < len(rows) else split


def _draw_held_out(store: TokenStore, data: DataSpec) -> Positions:
    rows = _rows(store)
    size = data.eval_size or min(max(1, len(rows) // 10), _MAX_DEFAULT_HELD_OUT)
    if size >= len(rows):
        raise InputError(
            f"data.path={data.path} has {len(rows)} row(s), too few to hold out {size} and train on the rest. "
            + ("Lower data.eval_size" if data.eval_size else "Add rows")
            + ", or give data.eval_path."
        )
    drawn = _shuffled(rows, data.split_seed)
    return drawn[np.isin(drawn, store.index["row"][store.index["uncut_trained"] > 0])][:size]


def own_processor(spec: Spec, inputs: Inputs, tokenizer: Callable[[], Any]) -> "Processor | None":
    if not inputs.model.takes_images:
        return None
    from lexp.models.load import load_config
    from lexp.models.vision.processor import Processor

    config = load_config(spec.model, inputs.model)
    return Processor(spec.model, inputs.model, config, tokenizer(), spec.vision.processor)


def vision_encoder(spec: Spec, inputs: Inputs) -> "VisionEncoder | None":
    if not spec.vision.is_on:
        return None
    from lexp.models.vision.encoder import VisionEncoder

    return VisionEncoder(spec.vision, inputs.encoder.folder if inputs.encoder else None)


def _shuffled(rows: Positions, seed: int) -> Positions:
    """Shuffle with RandomState, whose sequence is frozen, so that a sample outlives NumPy upgrades."""
    return np.random.RandomState(seed).permutation(rows)


def _rows(store: TokenStore) -> Positions:
    return np.arange(int(store.index["row"][-1]) + 1 if len(store.index) else 0)
