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
from lexp.spec import keys
from lexp.sweep.lookup import find_cell
from lexp.utils.errors import InputError

_KEY = re.compile(r"[+~]*([\w.-]+|hydra/[\w/]+)=")


class SettingsFiles:
    def __init__(self, arguments: Sequence[str], folders: ConfFolders, config_name: str | None = None) -> None:
        self._folders = folders
        files = {word: folders.as_path(path) for word in arguments if (path := _as_file(word))}
        others = [word for word in arguments if word not in files]
        self.arguments = others
        """The command's arguments, with its files in `experiment`."""
        if config_name and files:
            raise InputError("--config-name and a file both give the settings to start from. Keep one.")
        named = [folders.as_path(short_path(file))] if config_name and (file := folders.primary(config_name)) else []
        if bases := named or list(files.values()):
            given = [word for word in others if word.lstrip("+~").partition("=")[0] == "experiment"]
            later = [experiment_names(text) for axis in parse_arguments(given, folders) for text in axis.values]
            stacks = (experiment_text([base, *names]) for base in bases for names in later or [[]])
            self.arguments = [f"experiment={','.join(stacks)}", *(word for word in others if word not in given)]
        self._found: dict[str, str] = {}

    def pin(self, name: str) -> str:
        """An experiment's name, or a file's path. `best/config.yaml` would later mean another file."""
        if not self._folders.is_path(name):
            return name.removesuffix(".yaml")
        if name not in self._found:
            self._found[name] = self._folders.as_path(short_path(self._find(Path(name).expanduser())))
        return self._found[name]

    def pinned(self, words: Sequence[str]) -> list[str]:
        """The words of a command line, with the path of each file that it named by its cell."""
        moved = {name: path for name, path in self._found.items() if not Path(name).expanduser().exists()}
        moved |= {f"experiment={name}": f"experiment={experiment_text([path])}" for name, path in moved.items()}
        return [moved.get(word, word) for word in words]

    def _find(self, path: Path) -> Path:
        if path.exists() or path != CellFolder(path.parent).config_file:
            return path
        usual = Path(keys.fields()["output_dir"].default)
        typed = [axis.values[0] for axis in parse_arguments(self.arguments, self._folders) if axis.key == "output_dir"]
        output_dir = Path(option_name(typed[0])).expanduser() if typed else usual
        found = None
        if output_dir != usual and usual.is_dir():
            with suppress(InputError):  # A cell may be repeated in a new folder.
                found = find_cell(str(path.parent), output_dir, self.arguments)
            output_dir = usual
        found = found or find_cell(str(path.parent), output_dir, self.arguments)
        if found.remark:
            remark(found.remark)
        return CellFolder(found.path).config_file


def _as_file(word: str) -> str | None:
    """The file that an argument names, if it is no setting. A cell's folder has an = in its name."""
    path = Path(word).expanduser() if word.startswith("~/") else Path(word)
    is_setting = bool(_KEY.match(word))
    if is_setting and "/" not in word:
        return None
    with suppress(OSError):  # A long value is no name for a file.
        if word.endswith(SUFFIXES) and (not is_setting or path.is_file()):
            return word
        if "/" in word and (file := CellFolder(path).config_file).is_file():
            return str(file)
    return None
