"""Turn the data settings into files on this machine."""

import glob
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from lexp.data import arithmetic, folders, shapes, synthetic
from lexp.data.examples import Pictured
from lexp.data.formats.read import SUFFIXES, format_suffix
from lexp.data.formats.token_file import TOKEN_SUFFIXES
from lexp.data.hub import fetch_split
from lexp.data.image_column import IMAGE_SUFFIXES
from lexp.data.reader import read_examples, start_reading
from lexp.data.shards import are_tokens
from lexp.results.cache import cached
from lexp.spec.digest import digest, file_digest, files_digest
from lexp.spec.errors import InputError, suggestion
from lexp.spec.groups import DataSpec
from lexp.spec.inputs import DataFile, DataFiles
from lexp.spec.schema import Spec

_GENERATED_SIZES = {"train": 1000, "held_out": 100}
_MOST_GENERATED = 1_000_000
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_FOR_TEXT = ("prompt", "completion", "text", "messages", "template", "train_on_prompt", "max_characters")
_GLANCE_ROWS, _GLANCE_BELOW_BYTES = 2000, 64 * 2**20


def data_of(spec: Spec) -> DataFiles:
    """The files, checked as far as that is quick, and pinned together with the images that they name."""
    files = find_data(spec.data, with_test=spec.generates)
    _glance_at(files, spec)
    for group in (files.train, files.held_out, files.test) if spec.vision.is_on else ():
        group[:] = [_with_its_images(file, spec) for file in group]
    return files


def _with_its_images(file: DataFile, spec: Spec) -> DataFile:
    examples = read_examples(start_reading(file.path, spec, is_only_file=False), spec.data)
    named = [each.image for _, each in examples if isinstance(each, Pictured) and isinstance(each.image, Path)]
    with _reading():
        return DataFile(path=file.path, digest=digest([file.digest, files_digest(named)]))


def find_data(data: DataSpec, with_test: bool = True) -> DataFiles:
    notes: list[str] = []
    if data.generator == "synthetic":
        return _synthetic(data)
    if data.path is None:
        train, held_out, test = _generate(data)
    elif _is_repository(data.path, data.config or data.split or data.eval_split or data.test_split):
        train = [fetch_split(f"data.path={data.path}", data.path, data.config, data.split or "train", data.revision)]
        held_out, test = [], []
    else:
        (train, held_out), test = _training_files(data.path, data, notes), []

    held_out = _other_split("eval", data, notes) or held_out
    test = _other_split("test", data, notes) or test if with_test else []
    unrelated = _find("data.forgetting_path", data.forgetting_path, notes) if data.forgetting_path else []
    elsewhere = {file.resolve() for file in (*held_out, *test, *unrelated)}
    if rest := [file for file in train if file.resolve() not in elsewhere]:
        notes += _left_out(folders.in_order(set(train) - set(rest)), "of training, as used for scoring")
        train = rest
    found = {"train": train, "held_out": held_out, "test": test, "unrelated": unrelated}
    pinned = {name: _pinned(files) for name, files in found.items()}
    return DataFiles(notes=notes, has_text=not all(are_tokens(files) for files in pinned.values() if files), **pinned)


def _synthetic(data: DataSpec) -> DataFiles:
    for key in ("eval_path", "test_path", "forgetting_path"):
        if getattr(data, key):
            raise InputError(f"data=synthetic teaches nothing to score, so data.{key} does not apply.")
    return DataFiles(train=[synthetic.SOURCE], held_out=[synthetic.SOURCE], has_text=False)


def _other_split(which: str, data: DataSpec, notes: list[str]) -> list[Path]:
    """The held-out or the test files, if the settings name any."""
    path, config, split = (getattr(data, f"{which}_{key}") for key in ("path", "config", "split"))
    key, where = (f"data.{which}_path", path) if path else ("data.path", data.path)
    if path and not _is_repository(path, config or split):
        return _find(key, path, notes)
    if not (path or split):
        return []
    if not where or not _is_repository(where, split or config):
        raise InputError(f"data.{which}_split applies to a data set on the hub. For a file, set data.{which}_path.")
    own_config, revision = (data.config, data.revision) if where == data.path else (None, None)
    split = split or {"eval": "validation", "test": "test"}[which]
    return [fetch_split(f"{key}={where}", where, config or own_config, split, revision)]


def _glance_at(files: DataFiles, spec: Spec) -> None:
    """Most mistakes show in the first rows, and finding them there spares the wait for a download."""
    if spec.generates and (spec.data.pack or any(map(are_tokens, (files.train, files.held_out, files.test)))):
        raise InputError("Packed sequences and token files hold no questions to answer. Set scorer=none.")
    if spec.vision.is_on and any(map(are_tokens, (files.train, files.held_out, files.test))):
        raise InputError("Token files hold no images for the vision encoder. Give a table of images and their text.")
    for key in _FOR_TEXT if not files.has_text else ():
        if getattr(spec.data, key):
            raise InputError(f"This data is token ids already, so data.{key} does not apply.")
    for group in (files.train, files.held_out, files.test):
        if group and not are_tokens(group) and group[0].path.stat().st_size < _GLANCE_BELOW_BYTES:
            reading = start_reading(group[0].path, spec, is_only_file=len(group) == 1)
            sum(1 for _ in islice(read_examples(reading, spec.data), _GLANCE_ROWS))


def _pinned(paths: list[Path]) -> list[DataFile]:
    with _reading():
        return [DataFile(path=path.absolute(), digest=file_digest(path)) for path in paths]


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None


def _is_repository(where: str, config_or_split: str | None) -> bool:
    """A hub id, or with a config or split named, a folder laid out as the hub's are."""
    path = Path(where)
    if path.exists():
        return path.is_dir() and bool(config_or_split)
    return (
        bool(_HUB_ID.fullmatch(where))
        and format_suffix(path) not in SUFFIXES | TOKEN_SUFFIXES
        and not path.parent.exists()
    )


def _training_files(where: str, data: DataSpec, notes: list[str]) -> tuple[list[Path], list[Path]]:
    files, folder = _find("data.path", where, notes), Path(where).expanduser()
    for key in ("config", "split", "revision"):
        if getattr(data, key):
            raise InputError(f"data.{key} applies to a data set on the hub, and data.path={where} is a file.")
    if not folder.is_dir():
        return files, []
    splits = folders.by_split(folder, files)
    if data.eval_path:
        notes += _left_out(splits["held_out"] + splits["test"], "of training, as another split")
        return splits["train"], []
    notes += _left_out(splits["test"], "of training, as a test set")
    notes += _left_out(splits["held_out"], "of training, as the held-out set")
    return splits["train"], splits["held_out"]


def _find(key: str, where: str, notes: list[str]) -> list[Path]:
    path = Path(where).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        files, others = folders.data_files(path)
        images = {file for file in others if file.suffix.lower() in IMAGE_SUFFIXES}
        if images and not files:
            raise InputError(f"{key}={where} has images but no text. Add a metadata.csv of file_name and text.")
        if not files:
            raise InputError(
                f"{key}={where} holds no data file: none ends in {', '.join(sorted(SUFFIXES | TOKEN_SUFFIXES))}."
            )
        notes += _left_out([file for file in others if file not in images], "as not data")
        return files
    # Path.glob takes no absolute pattern.
    if matches := [file for name in glob.glob(str(path), recursive=True) if (file := Path(name)).is_file()]:  # noqa: PTH207
        return folders.in_order(matches)
    near = [str(file) for file in islice(path.parent.iterdir(), 1000)] if path.parent.is_dir() else []
    raise InputError(f"{key}={where}: no such file or folder.{suggestion(str(path), near)}")


def _left_out(files: list[Path], why: str) -> list[str]:
    names = ", ".join(file.name for file in files[:3]) + (f" and {len(files) - 3} more" if len(files) > 3 else "")
    return [f"Left out {why}: {names}."] if files else []


def _generate(data: DataSpec) -> tuple[list[Path], list[Path], list[Path]]:
    # Held-out and test rows come first, so they do not depend on how many rows train.
    sizes = {
        "held_out": data.eval_size or _GENERATED_SIZES["held_out"],
        "test": 0 if data.test_path else data.test_size or 0,
        "train": data.train_size or _GENERATED_SIZES["train"],
    }
    if sum(sizes.values()) > _MOST_GENERATED:
        raise InputError(f"data={data.name} has at most {_MOST_GENERATED:,} rows; lower data.train_size.")

    draws = data.generator == "shapes"

    def write(folder: Path) -> None:
        rows = shapes.pictures(data.split_seed, folder) if draws else arithmetic.problems(data.split_seed)
        for part, size in sizes.items():
            with (folder / f"{part}.jsonl").open("w", encoding="utf-8") as file:
                file.writelines(json.dumps(row) + "\n" for row in islice(rows, size))

    folder = cached(
        "generated", [file_digest(Path(str((shapes if draws else arithmetic).__file__))), data.split_seed, sizes], write
    )
    return [folder / "train.jsonl"], [folder / "held_out.jsonl"], [folder / "test.jsonl"] * bool(sizes["test"])
