"""Find the files that a path names, sort them into splits, and say which went where."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from lexp.data.columns import IMAGE_SUFFIXES
from lexp.data.formats.compression import is_archive, unzip
from lexp.data.formats.read import (
    COMPRESSED_SUFFIX,
    DATA_SUFFIXES,
    SUFFIXES_BY_KIND,
    TEXT_SUFFIXES,
    TOKEN_SUFFIXES,
    format_suffix,
)
from lexp.data.hf_datasets import stale_shards
from lexp.utils.errors import InputError, suggestion
from lexp.utils.locations import user_path

_MAX_LISTED = 10
_METADATA_FILE = re.compile(
    r"(readme|licen[cs]e|changelog)(\..*)?|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow", re.IGNORECASE
)

_WORDS = {
    "train": r"(pre)?train(ing|val)?",
    "held_out": r"val|valid|validation|validate|dev|devel|eval|evaluation|holdout|heldout",
    "test": r"test(ing|s|[ab]|dev)?|devtest",
}
_FILLERS = r"sets?|data|dataset|split|part|shard|of"
_SPLIT_WORD = re.compile(f"(?:{'|'.join(f'(?P<{split}>{words})' for split, words in _WORDS.items())})(?:{_FILLERS})?")
_SUFFIXES = re.compile(f"({'|'.join([*map(re.escape, sorted(DATA_SUFFIXES)), COMPRESSED_SUFFIX])})+$", re.I)


@dataclass
class FileReport:
    used: list[str] = field(default_factory=list)
    """Each split's files."""
    notes: list[str] = field(default_factory=list)
    """What was left out, or is in doubt."""


class FileSet:
    """The data files of one setting: a file, a folder, a zip archive or a glob."""

    def __init__(self, key: str, where: str, report: FileReport) -> None:
        self._setting, self._report = f"{key}={where}", report
        self._names: dict[Path, str] = {}
        path = user_path(where)
        self._is_one_file = path.is_file() and not is_archive(path)
        if path.is_file():
            self.files = self._unpack([path], path.parent)
        elif path.is_dir():
            self.files = self._unpack(self._in_folder(path), path)
        elif matches := _matching_files(str(path)):
            root = Path(os.path.commonpath([file.absolute().parent for file in matches]))
            self.files = self._unpack(self._without_stale([file.absolute() for file in matches], root), root)
        else:
            near = [str(file) for file in islice(path.parent.iterdir(), 1000)] if path.parent.is_dir() else []
            raise InputError(f"{self._setting}: no such file or folder.{suggestion(str(path), near)}")
        if not self.files:
            raise InputError(f"{self._setting} holds no rows.")
        self._splits = _by_split({file: self._names[file] for file in self.files})

    def for_training(
        self, elsewhere: Sequence[Path], holds_out: bool, tests: bool = False
    ) -> tuple[list[Path], list[Path]]:
        """Choose the training files and, if it `holds_out`, the held-out ones. Files used `elsewhere` do not train."""
        splits, scored = self._splits, {file.resolve() for file in elsewhere}
        train = [file for file in splits.train if file.resolve() not in scored] or splits.train
        held_out = splits.held_out if holds_out else []
        self._report_used("Training files", train)
        self._report_used("Held-out files", held_out)
        test = self.own_test(elsewhere) if tests else []
        self._report_used("Test files", test)
        kept = {*train, *held_out, *test}
        left_out = {file: None for file in self.files if file not in kept}
        self._note("Left out of training, as used for scoring", [f for f in left_out if f.resolve() in scored])
        unused = {file for file in left_out if file.resolve() not in scored}
        self._note("Left out of training, as another split", [file for file in splits.held_out if file in unused])
        self._note("Left out of training, as a test set", [file for file in splits.test if file in unused])
        ambiguous = [file for file in splits.ambiguous if file in kept]
        self._note("Trained on, though the name may mean another split", ambiguous)
        return train, held_out

    def own_test(self, elsewhere: Sequence[Path]) -> list[Path]:
        """The files that are named as the test split, and not used `elsewhere`."""
        scored = {file.resolve() for file in elsewhere}
        return [file for file in self._splits.test if file.resolve() not in scored]

    def for_scoring(self, split: str, is_trained_on: bool = False) -> list[Path]:
        """Choose the files to score: all, unless their names divide them into training files and this split's."""
        splits = self._splits
        own = {"held_out": splits.held_out, "test": splits.test}.get(split)
        if is_trained_on and not own and (splits.held_out or splits.test):
            raise InputError(
                f"{self._setting} is data.path too, and none of its files is named as that split. Name one."
            )
        files = own if own and (splits.names_training or is_trained_on) else self.files
        self._report_used({"held_out": "Held-out files", "test": "Test files"}.get(split, "Unrelated files"), files)
        return files

    def _in_folder(self, folder: Path) -> list[Path]:
        files, others = _data_files(folder)
        images = {file for file in others if file.suffix.lower() in IMAGE_SUFFIXES}
        if images and not files:
            raise InputError(f"{self._setting} has images but no text. Add a metadata.csv of file_name and text.")
        if not files:
            endings = ", ".join(sorted(DATA_SUFFIXES))
            raise InputError(f"{self._setting} holds no data file: none ends in {endings}.")
        self._add_names(others, folder)
        self._note("Left out as not data", [file for file in others if file not in images])
        return self._without_stale(files, folder)

    def _without_stale(self, files: list[Path], root: Path) -> list[Path]:
        stale = stale_shards(files, root)
        self._add_names(_natural_sorted(stale), root)
        self._note("Left out as no part of the saved data set", _natural_sorted(stale))
        return [file for file in files if file not in stale]

    def _unpack(self, files: list[Path], root: Path) -> list[Path]:
        """Replace each archive with its data files."""
        self._add_names(files, root)
        found = []
        for file in files:
            if not is_archive(file):
                found.append(file)
                continue
            folder = unzip(file)
            members = self._in_folder(folder)
            self._names |= {each: (file.relative_to(root) / each.relative_to(folder)).as_posix() for each in members}
            found += members
        return found

    def _add_names(self, files: list[Path], root: Path) -> None:
        self._names |= {file: file.relative_to(root).as_posix() for file in files}

    def _report_used(self, heading: str, files: list[Path]) -> None:
        if files and not self._is_one_file:
            self._report.used.append(f"{heading}: {self._listed(files)}")

    def _note(self, heading: str, files: list[Path]) -> None:
        if files:
            self._report.notes.append(f"{heading}: {self._listed(files)}.")

    def _listed(self, files: list[Path]) -> str:
        names = ", ".join(self._names[file] for file in files[:_MAX_LISTED])
        more = f" and {len(files) - _MAX_LISTED:,} more" if len(files) > _MAX_LISTED else ""
        return names + more


def _natural_sorted(files: Iterable[Path]) -> list[Path]:
    """Sort with numbers by value: part2 before part10."""
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.as_posix()))


def _data_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """List the data files below a folder, and the other files that a person might have taken for data."""
    hidden = (".", "__", "~$")
    entries = _natural_sorted(
        below / name
        for below, names in _walk(folder, hidden)
        for name in names
        if not name.startswith(hidden) and not _METADATA_FILE.fullmatch(name)
    )
    files = [entry for entry in entries if entry.is_file()]
    by_kind = [[file for file in files if format_suffix(file) in kind] for kind in SUFFIXES_BY_KIND]
    data = _choose_kind([found for found in by_kind if found])
    return data, _natural_sorted(set(entries) - set(data))


def _choose_kind(kinds: list[list[Path]]) -> list[Path]:
    """Take the first kind, unless the training file is of another, as in train.xlsx beside test.csv or notes.txt."""
    first = kinds[0] if kinds else []
    training = next((files for files in kinds if any(_named_split(file.name) == "train" for file in files)), first)
    if training is first:
        return first
    if all(_named_split(file.name) for file in first):
        return _natural_sorted(first + training)
    are_notes = format_suffix(first[0]) in TEXT_SUFFIXES and format_suffix(training[0]) not in TOKEN_SUFFIXES
    return training if are_notes else first


def _matching_files(pattern: str) -> list[Path]:
    return _natural_sorted({file for name in _expand(pattern) if (file := Path(name)).is_file()})


def _expand(pattern: str) -> list[str]:
    """Expand a glob. `**` is walked here, since glob follows a loop of links until the system stops it."""
    parts = Path(pattern).parts
    if "**" not in parts:
        return glob.glob(pattern)  # noqa: PTH207  Path.glob takes no absolute pattern.
    at = parts.index("**")
    tops, rest = glob.glob(str(Path(*parts[:at]))), parts[at + 1 :] or ("*",)  # noqa: PTH207
    folders = (below for top in tops for below, _ in _walk(Path(top), (".",)))
    return [name for below in folders for name in _expand(str(Path(glob.escape(str(below)), *rest)))]


def _walk(top: Path, hidden: tuple[str, ...]) -> Iterator[tuple[Path, list[str]]]:
    """Walk each folder once. Links come after real folders, and those that lead back up are skipped."""
    starts, seen = [top], set(top.resolve().parents)
    for start in starts:
        for name, children, files in os.walk(start):
            folder = Path(name)
            if (real := folder.resolve()) in seen:
                children.clear()
                continue
            seen.add(real)
            children[:] = sorted(child for child in children if not child.startswith(hidden))
            links = (folder / child for child in children if (folder / child).is_symlink())
            starts += [link for link in links if link.resolve() not in real.parents]
            yield folder, files


@dataclass
class _Splits:
    train: list[Path] = field(default_factory=list)
    held_out: list[Path] = field(default_factory=list)
    test: list[Path] = field(default_factory=list)
    ambiguous: list[Path] = field(default_factory=list)
    """Training files whose own name has another split's word in it."""
    names_training: bool = False
    """Whether some name says `train`."""


class _ParsedName:
    """What a file's or a folder's name says about its split."""

    def __init__(self, name: str) -> None:
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", _SUFFIXES.sub("", name)).lower()
        words = re.findall(r"[^\W\d_]+", re.sub(r"(h[eo]ld)[\W_]out", r"\1out", spaced))
        found = {word: match.lastgroup for word in words if (match := _SPLIT_WORD.fullmatch(word))}
        self.says_train = "train" in found.values()
        self.other = next((found[word] for word in reversed(words) if found.get(word, "train") != "train"), None)
        self.rest = tuple(word for word in words if word not in found and not re.fullmatch(_FILLERS, word))
        self.hints_at_other = bool(self.other) or any(word.startswith("test") for word in words)
        # The last word has the say in unit_test_train, but not in test_not_in_train.
        last = next((found[word] for word in reversed(words) if word in found), None)
        if last == "train" and self.rest and not {"in", "from", "not"} & set(words):
            self.other = None


def _named_split(name: str) -> str | None:
    """The split that one file's name says, with no regard to its neighbours."""
    read = _ParsedName(name)
    return read.other or ("train" if read.says_train else None)


def _by_split(files: Mapping[Path, str]) -> _Splits:
    """Assign files by their relative paths, ignoring folders common to all. Some file is always left to train on."""
    shared = len(Path(os.path.commonpath([Path(name).parent for name in files.values()])).parts)
    paths = {file: tuple(name.split("/")[shared:]) for file, name in files.items()}
    names = {parts[:end]: _ParsedName(parts[end - 1]) for parts in paths.values() for end in range(1, len(parts) + 1)}
    _match_train_twins(names)
    plain = [(parts[:-1], name) for parts, name in names.items() if not name.other]
    beside_training = {folder for folder, name in plain if name.says_train}
    counterparts = {(folder, name.rest) for folder, name in plain}
    splits = _Splits(names_training=any(name.says_train for name in names.values()))

    def split_of(parts: tuple[str, ...]) -> str:
        own = [(parts[: end - 1], names[parts[:end]]) for end in range(len(parts), 0, -1)]
        in_training = any(name.says_train for _, name in own)
        for folder, name in own:
            # A word such as "test" or "dev" may be the topic, so it counts only with some further sign.
            is_bare = not name.rest or (folder, name.rest) in counterparts
            is_opposed = folder in beside_training or (splits.names_training and not in_training)
            if name.other and (is_opposed or (is_bare and not name.says_train)):
                return name.other
        return "train"

    for file, parts in paths.items():
        getattr(splits, split_of(parts)).append(file)
    if not splits.train and splits.held_out:
        splits.train, splits.held_out = splits.held_out, []
    elif not splits.train:
        splits.train, splits.test = splits.test, []
    splits.ambiguous = [file for file in splits.train if names[paths[file]].hints_at_other and len(files) > 1]
    return splits


def _match_train_twins(names: Mapping[tuple[str, ...], _ParsedName]) -> None:
    """Count `mytest` as a split if `mytrain` lies beside it, though neither has a separate word for that."""
    lowered = {(*parts[:-1], parts[-1].lower()): name for parts, name in names.items()}
    for (*folder, text), name in lowered.items():
        for split, words in (("test", "test"), ("held_out", "valid|eval|val|dev")):
            twin = lowered.get((*folder, re.sub(words, "train", text)), name)
            if twin is not name and not (name.other or name.says_train):
                name.other, twin.says_train = split, True
