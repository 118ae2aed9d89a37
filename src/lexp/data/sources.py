"""Resolve the data settings to local files, and hash their content."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from lexp.data import generated
from lexp.data.file_sets import FileReport, FileSet
from lexp.data.formats.decoding import check_encoding_name
from lexp.data.formats.read import DATA_SUFFIXES, format_suffix, parsing_key, wrap_os_errors
from lexp.data.hf_datasets import fetch_split
from lexp.data.images import image_paths
from lexp.data.reader import read_context
from lexp.data.task_rows import checked_rows
from lexp.data.token_files import are_token_files, is_token_file
from lexp.data.tokenise import TEXT_SETTINGS
from lexp.inputs import DataFile, DataFiles, pin
from lexp.spec.groups import DataSpec
from lexp.spec.schema import Spec
from lexp.utils.digest import digest, files_digest
from lexp.utils.errors import InputError
from lexp.utils.locations import user_path

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_CHECKED_ROWS, _MAX_CHECKED_BYTES = 2000, 64 * 2**20


def resolve_data(spec: Spec) -> DataFiles:
    """Find one source's files, and check them."""
    return checked(find_data(spec.data, with_test=spec.generates), spec)


def checked(files: DataFiles, spec: Spec) -> DataFiles:
    """Run the quick checks, and hash each file together with the images that it names."""
    _check_early(files, spec)
    for group in (files.train, files.held_out, files.test) if spec.vision.has_images else ():
        group[:] = [file if is_token_file(file.path) else _pin_images(file, spec) for file in group]
    return files


def _pin_images(file: DataFile, spec: Spec) -> DataFile:
    named = image_paths(file, spec)
    with wrap_os_errors():
        images = files_digest(named)
    return file.model_copy(update={"digest": digest([file.digest, images]), "images": images})


def find_data(
    data: DataSpec,
    with_test: bool = True,
    scored: Sequence[Path] = (),
    holds_out: bool = True,
    with_own_test: bool = False,
) -> DataFiles:
    """Find one source's files. In a mixture, `scored` are the files that score the whole, and so do not train.

    `with_own_test` takes the files of `data.path` that are named as a test split, unless a named set has them.
    """
    if data.generator == "synthetic":
        return _synthetic(data)
    report = FileReport()
    with wrap_os_errors():
        return _pinned(_files_by_split(data, with_test, report, scored, holds_out, with_own_test), data, report)


def find_scored(data: DataSpec, split: str) -> DataFiles:
    """Find only the `held_out`, `test` or `unrelated` files."""
    report = FileReport()
    with wrap_os_errors():
        return _pinned({"train": [], split: _scored_files(split, data, report)}, data, report)


def _pinned(found: dict[str, list[Path]], data: DataSpec, report: FileReport) -> DataFiles:
    if data.encoding:
        check_encoding_name(data.encoding)
    # The unrelated text is read with none of the training data's settings.
    pinned: dict[str, Any] = {
        name: [_pin_file(file, None if name == "unrelated" else data.encoding) for file in files]
        for name, files in found.items()
    }
    has_text = not all(are_token_files(files) for files in pinned.values() if files)
    return DataFiles(listing=report.used, notes=report.notes, has_text=has_text, **pinned)


def _files_by_split(
    data: DataSpec, with_test: bool, report: FileReport, scored: Sequence[Path], holds_out: bool, with_own_test: bool
) -> dict[str, list[Path]]:
    assert not isinstance(data.path, list), "a mixture's sources are found one at a time"
    local = None
    if data.path is None:
        train, held_out, test = generated.generate_splits(data)
    elif is_repository(data.path, data.config or data.split or data.eval_split or data.test_split):
        train = [fetch_split(f"data.path={data.path}", data.path, data.config, data.split or "train", data.revision)]
        held_out, test = [], []
    else:
        local, train, held_out, test = _local_files(data.path, data, report), [], [], []

    scoring = FileReport()  # Listed after the training files.
    held_out = _scored_files("held_out", data, scoring) or held_out
    test = _scored_files("test", data, scoring) or test if with_test else []
    unrelated = _scored_files("unrelated", data, scoring)
    if local:
        elsewhere = [*scored, *held_out, *(test or unscored_test_files(data)), *unrelated]
        test = local.own_test(elsewhere) if with_own_test else test
        train, own_held_out = local.for_training(elsewhere, holds_out and not held_out, with_own_test)
        held_out = held_out or own_held_out
    report.used += scoring.used
    report.notes += scoring.notes
    return {"train": train, "held_out": held_out, "test": test, "unrelated": unrelated}


def unscored_test_files(data: DataSpec) -> list[Path]:
    """List the test files to keep out of training when they are named sets, or there is no scorer."""
    found = []
    for path in [data.test_path] if isinstance(data.test_path, str) else [each["path"] for each in data.named_sets]:
        with suppress(InputError):  # They need not exist.
            found += FileSet("data.test_path", path, FileReport()).for_scoring("test", _is_training_path(path, data))
    return found


def _is_training_path(path: str, data: DataSpec) -> bool:
    return user_path(path).resolve() in [user_path(each).resolve() for each in data.paths]


def _synthetic(data: DataSpec) -> DataFiles:
    for key in ("eval_path", "test_path", "forgetting_path"):
        if getattr(data, key):
            raise InputError(f"data=synthetic teaches nothing to score, so data.{key} does not apply.")
    return DataFiles(train=[generated.SYNTHETIC_FILE], held_out=[generated.SYNTHETIC_FILE], has_text=False)


def _scored_files(split: str, data: DataSpec, report: FileReport) -> list[Path]:
    if split != "unrelated":
        return _other_split("eval" if split == "held_out" else "test", data, report)
    where = data.forgetting_path
    return FileSet("data.forgetting_path", where, report).for_scoring(split) if where else []


def _other_split(which: str, data: DataSpec, report: FileReport) -> list[Path]:
    """Find the held-out or the test files, if the settings name any."""
    path, config, split = (getattr(data, f"{which}_{key}") for key in ("path", "config", "split"))
    if isinstance(path, list):
        return []
    key, where = (f"data.{which}_path", path) if path else ("data.path", next(iter(data.paths), None))
    if path and not is_repository(path, config or split):
        split = "held_out" if which == "eval" else "test"
        return FileSet(key, path, report).for_scoring(split, _is_training_path(path, data))
    if not (path or split):
        return []
    if not where or not is_repository(where, split or config):
        raise InputError(f"data.{which}_split applies to a data set on the hub. For a file, set data.{which}_path.")
    own_config, revision = (data.config, data.revision) if where in data.paths else (None, None)
    split = split or {"eval": "validation", "test": "test"}[which]
    return [fetch_split(f"{key}={where}", where, config or own_config, split, revision)]


def _check_early(files: DataFiles, spec: Spec) -> None:
    """Check the settings and the first rows, where most mistakes show, before any model is downloaded."""
    asks = spec.generates and bool(files.test or not spec.data.named_sets)
    if spec.task.examples != "answers" and (spec.data.pack or not _are_text(files.train, files.held_out)):
        raise InputError(f"task={spec.task.name} needs rows of text, and not token ids or data.pack.")
    if spec.task.classifies and spec.vision.has_images:
        raise InputError(f"task={spec.task.name} reads no images. Set vision.native=false, or use task=sft for them.")
    if asks and (spec.data.pack or any(map(are_token_files, (files.train, files.held_out, files.test)))):
        raise InputError("Packed sequences and token files hold no questions to answer. Set scorer=none.")
    if spec.vision.is_on and any(map(are_token_files, (files.train, files.held_out, files.test))):
        raise InputError("Token files hold no images for the vision encoder. Give a table of images and their text.")
    if spec.vision.is_on and spec.data.pack:
        raise InputError("data.pack would cut images apart. Leave it out.")
    for key in (*TEXT_SETTINGS, "max_characters") if not files.has_text else ():
        if getattr(spec.data, key):
            raise InputError(f"This data is token ids already, so data.{key} does not apply.")
    for group in (files.train, files.held_out, files.test):
        if group and not are_token_files(group) and group[0].path.stat().st_size < _MAX_CHECKED_BYTES:
            read_as = spec.for_questions() if group is files.test else spec
            rows = checked_rows(read_context(group[0].path, read_as, is_only_file=len(group) == 1), read_as)
            sum(1 for _ in islice(rows, _CHECKED_ROWS))


def _are_text(*groups: list[DataFile]) -> bool:
    return not any(are_token_files(files) or files == [generated.SYNTHETIC_FILE] for files in groups)


def _pin_file(path: Path, encoding: str | None) -> DataFile:
    path = path.absolute()
    pins = pin([path])
    read_as = None if is_token_file(path) else parsing_key(path, encoding)
    return DataFile(path=path, digest=digest([pins[path], read_as]) if read_as else pins[path], pins=pins)


def is_repository(where: str, config_or_split: str | None) -> bool:
    """Whether this is a hub id or, with a config or split named, a folder in the hub's layout."""
    path = Path(where)
    if path.exists():
        return path.is_dir() and bool(config_or_split)
    return bool(_HUB_ID.fullmatch(where)) and format_suffix(path) not in DATA_SUFFIXES and not path.parent.exists()


def _local_files(where: str, data: DataSpec, report: FileReport) -> FileSet:
    files = FileSet("data.path", where, report)
    for key in ("config", "split", "revision"):
        if getattr(data, key):
            raise InputError(f"data.{key} applies to a data set on the hub, and data.path={where} is a file.")
    return files
