"""Find the files of settings that a command names. Each is an experiment, known by its path."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lexp.cli.conf_folders import SUFFIXES, ConfFolders
from lexp.cli.output import remark
from lexp.cli.overrides import experiment_names, experiment_text, option_name, parse_arguments
from lexp.results.folder import CellFolder
from lexp.results.labels import short_path
from lexp.sweep.catalog import LATEST, find_sweep, list_sweeps
from lexp.sweep.lookup import Found, find_cell, is_same_command
from lexp.utils.errors import InputError
from lexp.utils.locations import DEFAULT_OUTPUT_DIR, user_path

_KEY = re.compile(r"[+~]*([\w.-]+|hydra/[\w/]+)=")


class SettingsFiles:
    def __init__(self, arguments: Sequence[str], folders: ConfFolders, config_name: str | None = None) -> None:
        self._folders = folders
        self._found: dict[str, str] = {}
        files = {word: folders.as_path(path) for word in arguments if (path := _as_file(word))}
        if config_name and files:
            raise InputError("--config-name and a file both give the settings to start from. Keep one.")
        named = [folders.as_path(short_path(file))] if config_name and (file := folders.primary(config_name)) else []
        given = [word for word in arguments if word not in files and _key(word) == "experiment"]
        self._settings = [word for word in arguments if word not in (*files, *given)]
        bases = [[base] for base in named or files.values()]
        later = [experiment_names(text) for axis in parse_arguments(given, folders) for text in axis.values]
        self.arguments = list(arguments)
        """The command's arguments, with its files in `experiment`, and by paths that will always mean the same."""
        if bases or any(folders.is_path(name) for names in later for name in names):
            stacks = [[*base, *names] for base in bases or [[]] for names in later or [[]]]
            texts = (experiment_text(list(map(self._pin, stack))) for stack in stacks)
            self.arguments = [f"experiment={','.join(texts)}", *self._settings]

    def pinned(self, words: Sequence[str]) -> list[str]:
        """The words of a command line, with the path of each file that it named by its cell."""
        moved = {name: path for name, path in self._found.items() if not user_path(name).exists()}
        moved |= {f"experiment={name}": f"experiment={experiment_text([path])}" for name, path in moved.items()}
        return [moved.get(word, word) for word in words]

    def _pin(self, name: str) -> str:
        if self._folders.is_path(name) and name not in self._found:
            path = user_path(name)
            if not path.exists() and path == CellFolder(path.parent).config_file:
                path = CellFolder(self._find_cell(str(path.parent))).config_file
            self._found[name] = self._folders.as_path(short_path(path))
        return self._found.get(name, name)

    def _find_cell(self, text: str) -> Path:
        """Look in the command's `output_dir`, and then in the usual one, since a cell may be repeated elsewhere."""
        typed = parse_arguments([word for word in self._settings if _key(word) == "output_dir"], self._folders)
        output_dir = user_path(option_name(typed[0].values[0])) if typed else DEFAULT_OUTPUT_DIR
        try:
            found = self._look_up(text, output_dir)
        except InputError:
            if not DEFAULT_OUTPUT_DIR.is_dir() or (
                text == "best" and output_dir.is_dir() and list_sweeps([output_dir])
            ):
                raise
            found = self._look_up(text, DEFAULT_OUTPUT_DIR)
        if found.remark:
            remark(found.remark)
        return found.path

    def _look_up(self, text: str, output_dir: Path) -> Found:
        """Repeated, a command starts from the same cell as before, though its own sweep is now the latest."""
        name, _, last = text.rpartition("/")
        if last == "best" and output_dir.is_dir() and (sweeps := list_sweeps([output_dir])):
            for first, *rest in filter(None, find_sweep(sweeps, name or LATEST).record.commands):
                file = Path(first.partition("=")[2].strip("'"))
                is_same = _key(first) == "experiment" and is_same_command(rest, self._settings)
                if is_same and file == (start := CellFolder(file.parent)).config_file and start.record():
                    return Found(start.path, f"{text} is {short_path(start.path)}, as when this sweep last ran.")
        return find_cell(text, output_dir)


def _key(word: str) -> str:
    return word.lstrip("+~").partition("=")[0]


def _as_file(word: str) -> str | None:
    """The file that an argument names, if it is no setting. A cell's folder has an = in its name."""
    path = user_path(word) if word.startswith("~/") else Path(word)
    is_setting = bool(_KEY.match(word))
    if is_setting and "/" not in word:
        return None
    with suppress(OSError):  # A long value is no name for a file.
        if word.endswith(SUFFIXES) and (not is_setting or path.is_file()):
            return word
        if "/" in word and (file := CellFolder(path).config_file).is_file():
            return str(file)
    return None
