"""`lexp -sc`: shell completion. Hydra installs it, and the answers come from the schema, with nothing composed."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from lexp.cli.conf_folders import SUFFIXES, ConfFolders
from lexp.cli.main import COMPLETION_FLAGS, SUBCOMMANDS
from lexp.spec import keys
from lexp.utils.errors import InputError
from lexp.utils.locations import user_path

_GROUPS = (*keys.GROUPS, "experiment")
_TAKE_SETTINGS = ("plan", "tune", "preview", "eval")
_TAKES_A_PATH = re.compile(r".*(path|\.id|\.adapter|continue_from|output_dir)")
_SAFE = re.compile(r"[\w./=,+~@-]+")  # Bash expands each candidate, as it would a command's words.


def main(arguments: list[str]) -> int:
    asked = [word for word in arguments if word not in COMPLETION_FLAGS]
    if len(asked) != 1 or not re.fullmatch(r"(install|uninstall|query)=(bash|zsh|fish)", asked[0]):
        raise InputError(
            '--shell-completion takes install= or uninstall=, and bash, zsh or fish: eval "$(lexp -sc install=bash)"'
        )
    if asked[0].startswith("query"):
        line = os.environ.get("COMP_LINE", "")
        line = line[: int(os.environ.get("COMP_POINT") or len(line))]
        *before, word = re.split(r"\s+", line.lstrip())
        if not word.lstrip("+~").startswith(("hydra.", "hydra/")):
            print(*complete(before[1:], word), sep="\n")
            return 0
        os.environ["COMP_LINE"] = f"lexp {word}"
    _ask_hydra(asked)
    return 0


def _ask_hydra(asked: list[str]) -> None:
    from lexp.cli.compose import CONFIG_NAME, composing

    sys.argv[0] = "lexp"  # The command that Hydra's script completes.
    with composing([]) as composer:
        composer.hydra.shell_completion(CONFIG_NAME, asked)


def complete(before: Sequence[str], word: str) -> list[str]:
    """The words that start with `word`. With none, the shell offers files."""
    if word.startswith("-") or (before and before[0] in SUBCOMMANDS and before[0] not in _TAKE_SETTINGS):
        return []
    key, equals, text = word.lstrip("+~").partition("=")
    sign = word[: len(word) - len(word.lstrip("+~"))]
    if equals and key in (*_GROUPS, *keys.fields()):
        given = [Path(value) for flag, value in pairwise(before) if flag in ("-cd", "--config-dir")]
        folders, last = ConfFolders(next(filter(Path.is_dir, given), None)), text.rpartition(",")[2]
        found = [word.removesuffix(last) + value for value in _values(key, last, folders)]
    else:
        names = [*(f"{name}=" for name in (*_GROUPS, *keys.fields())), "hydra.", "hydra/"]
        # A section's keys are offered once its name is typed.
        found = [sign + (name if "." in key else re.sub(r"\..*", ".", name)) for name in names]
        found = [name.removesuffix("=") for name in found] if sign == "~" else found
        found += [] if before else SUBCOMMANDS
        found += [path for path in _paths(word) if word and path.endswith(("/", *SUFFIXES))]
    return sorted({each for each in found if each.startswith(word) and _SAFE.fullmatch(each)})


def _values(key: str, start: str, folders: ConfFolders) -> list[str]:
    if key in _GROUPS:
        return folders.options(key)
    if _TAKES_A_PATH.fullmatch(key):
        return _paths(start)
    return [*_choices(keys.fields()[key].annotation), *["auto"] * (key in ("lr", "batch"))]


def _choices(kind: Any) -> Iterator[str]:
    if kind is bool or get_origin(kind) is Literal:
        yield from (str(value).lower() for value in get_args(kind) or (True, False))
    elif get_origin(kind) is not dict:
        for part in get_args(kind):
            yield from _choices(part)


def _paths(start: str) -> list[str]:
    name = start.rpartition("/")[2]
    folder = start.removesuffix(name)
    found = user_path(folder).glob("*")
    shown = (path for path in found if path.name.startswith(name) and (name or not path.name.startswith(".")))
    return [folder + path.name + "/" * path.is_dir() for path in shown]
