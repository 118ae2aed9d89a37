"""Which files of a folder or a glob are data."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from lexp.data.formats.read import TABLE_SUFFIXES, TEXT_SUFFIXES, WORKBOOK_SUFFIXES, format_suffix
from lexp.data.formats.token_file import TOKEN_SUFFIXES
from lexp.data.splits import named_split

# A folder's data is of the first of these kinds that it has. Text files beside tables are notes on them.
_KINDS = (TABLE_SUFFIXES, TEXT_SUFFIXES, TOKEN_SUFFIXES, WORKBOOK_SUFFIXES, {".zip"})
DATA_SUFFIXES = set[str]().union(*_KINDS)

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|changelog)(\..*)?|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow", re.IGNORECASE
)


def in_order(files: Iterable[Path]) -> list[Path]:
    """As a person would sort them: part2 before part10."""
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.as_posix()))


def data_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """The data files below a folder, and the other files that a person might have taken for data."""
    hidden = (".", "__", "~$")
    entries = in_order(
        below / name
        for below, names in _walk(folder, hidden)
        for name in names
        if not name.startswith(hidden) and not _ABOUT_THE_DATA.fullmatch(name)
    )
    files = [entry for entry in entries if entry.is_file()]
    data = _choose_kind([found for kind in _KINDS if (found := [f for f in files if format_suffix(f) in kind])])
    return data, in_order(set(entries) - set(data))


def _choose_kind(kinds: list[list[Path]]) -> list[Path]:
    """The first kind's files, unless the training file is of another, as in train.xlsx beside test.csv or notes.txt."""
    first = kinds[0] if kinds else []
    training = next((files for files in kinds if any(named_split(file.name) == "train" for file in files)), first)
    if training is first:
        return first
    if all(named_split(file.name) for file in first):
        return in_order(first + training)
    are_notes = format_suffix(first[0]) in TEXT_SUFFIXES and format_suffix(training[0]) not in TOKEN_SUFFIXES
    return training if are_notes else first


def matching_files(pattern: str) -> list[Path]:
    return in_order({file for name in _expand(pattern) if (file := Path(name)).is_file()})


def _expand(pattern: str) -> list[str]:
    """`**` is walked here, since glob follows a loop of links until the system stops it."""
    parts = Path(pattern).parts
    if "**" not in parts:
        return glob.glob(pattern)  # noqa: PTH207  Path.glob takes no absolute pattern.
    at = parts.index("**")
    tops, rest = glob.glob(str(Path(*parts[:at]))), parts[at + 1 :] or ("*",)  # noqa: PTH207
    folders = (below for top in tops for below, _ in _walk(Path(top), (".",)))
    return [name for below in folders for name in _expand(str(Path(glob.escape(str(below)), *rest)))]


def _walk(top: Path, hidden: tuple[str, ...]) -> Iterator[tuple[Path, list[str]]]:
    """Each folder once, with its files' names. Links come after real folders, and none that leads back up counts."""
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
