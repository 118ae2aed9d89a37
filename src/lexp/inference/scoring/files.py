"""Find the files that a model is scored on, and how to read them so that it is asked as it was trained."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lexp.cell.own_vision import uses_own_vision
from lexp.data.classes import count_labels, find_classes, has_known_label
from lexp.data.columns import listed
from lexp.data.examples import Pair
from lexp.data.named_sets import with_choices_named, with_named_sets
from lexp.data.prompt_form import PromptForm, form_of_files
from lexp.data.reader import read_context, read_examples
from lexp.data.resolve import resolve_files
from lexp.data.row_parts import PLACEHOLDER, answer_turn
from lexp.data.sources import checked, find_scored
from lexp.data.task_rows import checked_rows
from lexp.data.token_files import are_token_files
from lexp.data.tokenise import TASK_SETTINGS, TEXT_SETTINGS
from lexp.inference.saved import SavedModel
from lexp.inference.scoring.settings import Asked, Settings
from lexp.inputs import DataFile, DataFiles, Inputs, NamedSet
from lexp.models.fetch import fetch_encoder
from lexp.results.cache import cached
from lexp.spec.groups import DataSpec
from lexp.spec.schema import Spec
from lexp.utils.digest import digest
from lexp.utils.errors import InputError

_COLUMN_KEYS = ("prompt", "completion", "text", "messages", "image", "columns", *TASK_SETTINGS)
_KINDS = {"chat": "chats", "prompt": "plain prompts", "text": "plain text"}


@dataclass
class ScoredData:
    spec: Spec
    inputs: Inputs
    digests: dict[str, list[str]]
    """Of each split's files, as the user has them."""
    read_as: dict[str, Spec] | None = None
    """The settings for each new file's split. None if the data is read and split as in training."""
    notes: list[str] = field(default_factory=list)


def find_scored_data(saved: SavedModel, settings: Settings, asked: Asked) -> ScoredData:
    spec, files = settings.spec, saved.files
    try:
        if not saved.spec and not spec.vision.is_on:
            files = files.model_copy(update={"takes_images": uses_own_vision(_on_scored_rows(spec, asked), files)})
            spec = spec.with_own_vision(files.takes_images)
        inputs = Inputs(train=[], model=files)
        if spec.vision.is_on and saved.vision:
            pinned = saved.vision.vision.model_copy(update={"revision": saved.vision.encoder_revision})
            inputs.encoder, inputs.projection = fetch_encoder(pinned, True, saved.folder), saved.folder
        if asked.has_new_data:
            scored = _new_data(with_choices_named(spec), inputs, saved, settings, asked)
        else:
            inputs = inputs.model_copy(update=dict(resolve_files(spec)))
            scored = ScoredData(spec, inputs, inputs.digests(), notes=list(inputs.notes))
    except InputError as mistake:
        is_own = not (asked.has_new_data or "data" in asked.typed)
        remedy = " Run this where it was trained, or give data.test_path or data.eval_path." * is_own
        raise InputError(f"{saved.name}: {mistake}{remedy}") from None
    has_rows = {
        "eval": scored.inputs.held_out or scored.inputs.train,
        "test": scored.inputs.test or scored.inputs.test_sets,
    }
    for split in (split for split in has_rows if asked.within("data").get(f"{split}_size") and not has_rows[split]):
        raise InputError(f"data.{split}_size has no rows to draw from. Give data.{split}_path, or leave it out.")
    return scored


def _on_scored_rows(spec: Spec, asked: Asked) -> Spec:
    """The settings with the scored file as `data.path`, which is where images are looked for."""
    path = next((each for each in (spec.data.eval_path, spec.data.test_path) if isinstance(each, str)), None)
    data = DataSpec(path=path, **spec.data.model_dump(include={"image", "encoding"})) if path else None
    return spec.model_copy(update={"data": data}) if data and asked.has_new_data else spec


def _new_data(spec: Spec, inputs: Inputs, saved: SavedModel, settings: Settings, asked: Asked) -> ScoredData:
    read_as: dict[str, Spec] = {}
    scored, files = ScoredData(spec, inputs, {}, read_as), DataFiles(train=[], has_text=False)
    for split, key in (("held_out", "eval_path"), ("test", "test_path")):
        own = spec.for_questions() if split == "test" else spec
        earlier = settings.like.spec.data if settings.like.spec else None
        is_its_own = earlier and _is_same_path(getattr(own.data, key), getattr(earlier, key))
        if earlier and is_its_own:
            own = _with_data(own, encoding=own.data.encoding or earlier.encoding)
        found = find_scored(own.data, split)
        if not (group := getattr(found, split)):
            continue
        own = _fitted(own, group, asked, scored.notes)
        group = getattr(checked(found, own), split)
        scored.digests[split], files.has_text = [file.digest for file in group], files.has_text or found.has_text
        scored.notes += found.notes
        if settings.form and not is_its_own and "template" not in asked.within("data"):
            own, group = _in_form(own, group, settings.form, scored.notes)
        read_as[split] = own
        setattr(files, split, group)
    if spec.task.classifies:
        trained = list((saved.classifier or settings.like.classifier).get("labels", ()))
        files.classes = _classes(trained, files, read_as)
        scored.notes += [f"It chooses among the scored rows' {len(files.classes):,} labels."] * (not trained)
    files = with_named_sets(files, spec)
    if not (read_as or files.test_sets):
        raise InputError("scorer=none leaves these test sets unscored. Leave it out.")
    if settings.form and (settings.form.kind == "chat" or settings.form.template):
        bare = [
            each.name for each in files.test_sets if each.kind == "questions" and _is_bare(each.read_as(spec), each)
        ]
        scored.notes += [
            f"{name}: a named set is asked as it stands, and not in the form of training. Give it a template of its "
            "own, or score it alone as data.test_path=FILE."
            for name in bare
        ]
    scored.inputs, scored.notes = inputs.model_copy(update=dict(files)), scored.notes + files.notes
    return scored


def _is_bare(spec: Spec, named: NamedSet) -> bool:
    return not spec.data.template and form_of_files(spec, named.files).kind == "prompt"


def _is_same_path(path: object, other: object) -> bool:
    return isinstance(path, str) and isinstance(other, str) and Path(path).resolve() == Path(other).resolve()


def _with_data(spec: Spec, **changes: object) -> Spec:
    return spec.model_copy(update={"data": spec.data.model_copy(update=changes)})


def _fitted(spec: Spec, files: list[DataFile], asked: Asked, notes: list[str]) -> Spec:
    """Give up as few of the training data's keys as lets these files be read. The user's own keys all stay."""
    typed = {*asked.within("data"), *["prompt"] * ("text" in asked.within("data"))}
    if are_token_files(files):
        unset = DataSpec(path="").model_dump(include={*TEXT_SETTINGS, *_COLUMN_KEYS} - typed)
        return _with_data(spec, **unset)
    mistakes = []
    for changes in _readings(spec, typed):
        own = _with_data(spec, **changes)
        try:
            next(checked_rows(read_context(files[0].path, own, len(files) == 1), own), None)
        except InputError as mistake:
            mistakes += [mistake] * bool(own.data.template or not spec.data.template)
            continue
        if spec.data.template and not own.data.template and form_of_files(own, files).kind == "prompt":
            continue  # Its prompts would be asked without the template.
        if dropped := [f"data.{key}" for key in changes if getattr(spec.data, key) and not changes[key]]:
            notes.append(f"{files[0].path.name} has other columns, and is read without {' and '.join(dropped)}.")
        return own
    raise mistakes[-1]


def _readings(spec: Spec, typed: set[str]) -> Iterator[dict[str, str | None]]:
    template, unnamed = spec.data.template, dict.fromkeys(key for key in _COLUMN_KEYS if key not in typed)
    if "columns" not in typed:
        yield {"columns": None}  # First, or a header would be taken for a row.
    yield from ({}, unnamed)
    if template and "template" not in typed:
        if len(PromptForm(kind="prompt", template=template).columns) == 1:
            yield unnamed | {"template": PLACEHOLDER.sub(lambda place: "{prompt}" if place[1] else place[0], template)}
        if not spec.task.classifies:
            yield unnamed | {"template": None}


def _in_form(spec: Spec, files: list[DataFile], form: PromptForm, notes: list[str]) -> tuple[Spec, list[DataFile]]:
    """Rewrite plain prompts as the chats that the model trained on, or with the white space that ended its prompts."""
    if spec.task.classifies or spec.vision.has_images or are_token_files(files):
        return spec, files
    found, name = form_of_files(spec, files), files[0].path.name
    lacks_form = found.kind == "prompt" and (form.kind == "chat" or not found.ending.endswith(form.ending))
    if not lacks_form or spec.task.has_preferences:
        if found.kind != form.kind:
            notes.append(f"{name} holds {_KINDS[found.kind]}, and the model was trained on {_KINDS[form.kind]}.")
        return spec, files
    how = "as the user's turn in a chat" if form.kind == "chat" else f"with {form.ending!r} after it"
    notes.append(f"Each prompt of {name} is asked {how}, as in training. data.template={{prompt}} asks it bare.")
    rewritten = [_rewritten(file, spec, form.model_copy(update={"template": None})) for file in files]
    return _with_data(spec, **dict.fromkeys((*_COLUMN_KEYS, "template", "encoding"))), rewritten


def _rewritten(file: DataFile, spec: Spec, form: PromptForm) -> DataFile:
    def as_row(pair: Pair) -> dict[str, Any]:
        if form.kind != "chat":
            return {"prompt": form.text({"prompt": pair.prompt}), "completion": pair.completion}
        turns, tools = form.chat(pair.prompt, answer_turn(pair.completion))
        return {"messages": [turn.message for turn in turns]} | ({"tools": tools} if tools else {})

    def build(folder: Path) -> None:
        with (folder / name).open("w", encoding="utf-8") as out:
            for line, pair in read_examples(ctx := read_context(file.path, spec, False), spec.data):
                if not isinstance(pair, Pair):
                    raise ctx.error(line, "this row is a chat, and earlier ones are plain prompts. Keep one kind")
                out.write(json.dumps(as_row(pair)) + "\n")

    name = f"{file.path.name.partition('.')[0] or 'rows'}.jsonl"
    key = [name, file.digest, spec.data.model_dump(include={*TEXT_SETTINGS, *TASK_SETTINGS}), form.model_dump()]
    return DataFile(path=cached("asked", key, build) / name, digest=digest(key))


def _classes(trained: list[str], files: DataFiles, read_as: dict[str, Spec]) -> list[str]:
    """The classifier's own classes. Any other model chooses among the labels of the scored files."""
    counts = {split: count_labels(getattr(files, split), spec) for split, spec in read_as.items()}
    classes = trained or find_classes(sum(counts.values(), Counter()), "The scored data")
    for split, labels in counts.items():
        if not has_known_label(labels, classes):
            path, found = getattr(files, split)[0].path, listed(list(labels)[:3]) or "nothing"
            raise InputError(f"{path} has the labels {found}, and the model has {listed(classes[:3])}.")
    return classes
