"""Which files of a folder or a glob are data, and of which split."""

import re
from collections.abc import Iterable
from pathlib import Path

from lexp.data.formats.read import SUFFIXES, TEXT_SUFFIXES, format_suffix
from lexp.data.formats.token_file import TOKEN_SUFFIXES

_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|changelog)(\..*)?|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow", re.IGNORECASE
)
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "held_out": {"val", "valid", "validation", "dev", "eval"},
    "test": {"test"},
}


def in_order(files: Iterable[Path]) -> list[Path]:
    """As a person would sort them: part2 before part10."""
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.as_posix()))


def data_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """The data files below a folder, and the other files that a person might have taken for data."""
    files = in_order(
        file
        for file in folder.rglob("*")
        if not any(part.startswith((".", "__", "~$")) for part in file.relative_to(folder).parts)
        and not _ABOUT_THE_DATA.fullmatch(file.name)
        and file.is_file()
    )
    # Text files beside tables are notes on them.
    tables = [file for file in files if format_suffix(file) in SUFFIXES - TEXT_SUFFIXES]
    data = tables or [file for file in files if format_suffix(file) in TEXT_SUFFIXES]
    data = data or [file for file in files if format_suffix(file) in TOKEN_SUFFIXES]
    return data, in_order(set(files) - set(data))


def by_split(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Names count only where some file's says `train`, since a lone test.txt may be anything."""
    splits: dict[str, list[Path]] = {name: [] for name in _SPLIT_WORDS}
    words = {file: set(re.findall(r"[a-z]+", file.relative_to(folder).as_posix().lower())) for file in files}
    labelled = any(found & _SPLIT_WORDS["train"] for found in words.values())
    for file, found in words.items():
        splits[next((name for name, own in _SPLIT_WORDS.items() if labelled and found & own), "train")].append(file)
    return splits
