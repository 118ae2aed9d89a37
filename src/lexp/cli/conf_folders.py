"""Find config groups' options in the built-in folder and the user's own."""

from pathlib import Path

from lexp.utils.digest import digest
from lexp.utils.errors import InputError, suggestion
from lexp.utils.locations import builtin_conf, user_path

SUFFIXES = (".yaml", ".yml")


class ConfFolders:
    def __init__(self, extra: Path | None = None) -> None:
        if extra is not None and not extra.is_dir():
            raise InputError(f"--config-dir {extra}: no such folder.")
        self.builtin = builtin_conf()
        candidates = [folder.resolve() for folder in (Path("conf"), extra) if folder and folder.is_dir()]
        self.own = [folder for folder in dict.fromkeys(candidates) if folder != self.builtin]

    def builtin_digest(self) -> str:
        """A hash of the built-in files' contents, which in a clone may be edited while a process lives."""
        return digest({str(file): file.read_bytes().hex() for file in self.builtin.rglob("*.yaml")})

    def has_own_group(self, name: str) -> bool:
        return any((folder / name).is_dir() for folder in self.own)

    def options(self, group: str) -> list[str]:
        return sorted(
            {
                file.relative_to(folder / group).with_suffix("").as_posix()
                for folder in (self.builtin, *self.own)
                for file in (folder / group).rglob("*.yaml")
            }
        )

    def file(self, group: str, option: str) -> Path:
        """An option's file. Hydra would ignore a different file of the same name, so that is refused."""
        paths = [folder / group / f"{option.removesuffix('.yaml')}.yaml" for folder in (self.builtin, *self.own)]
        found = [path for path in paths if path.is_file()]
        if not found:
            raise InputError(self._unknown(group, option, paths))
        for other in found[1:]:
            if other.read_bytes() != found[0].read_bytes():
                raise InputError(f"{other} would be ignored, because {found[0]} has the same name. Rename it.")
        return found[0]

    def is_path(self, experiment: str) -> bool:
        """Whether an experiment is named by its file's path. `ranks.yaml` is an option, if there is such a one."""
        return experiment.endswith(SUFFIXES) and experiment.removesuffix(".yaml") not in self.options("experiment")

    def as_path(self, path: str) -> str:
        """Write a path so that it is not taken for an option."""
        return path if self.is_path(path) else f"./{path}"

    def is_in_group(self, file: Path) -> bool:
        """Whether an experiment's file lies in an `experiment/` folder. Any other is like a primary config."""
        return any(file.absolute().is_relative_to(folder / "experiment") for folder in (self.builtin, *self.own))

    def experiment(self, name: str, beside: Path | None = None) -> Path:
        """An experiment's file. One that a file outside `experiment/` extends may lie `beside` that."""
        if beside and not self.is_in_group(beside):
            with_suffix = beside.parent / (name if name.endswith(SUFFIXES) else f"{name}.yaml")
            if with_suffix.is_file() and with_suffix != beside:
                return with_suffix
        if not self.is_path(name):
            return self.file("experiment", name)
        if not (path := user_path(name)).is_file():
            raise InputError(f"{path}: no such file. Name a file of settings, such as a cell's config.yaml.")
        return path

    def primary(self, name: str) -> Path | None:
        """The file that `--config-name` names, or None for the built-in one."""
        file = name if name.endswith(SUFFIXES) else f"{name}.yaml"
        found = next((path for folder in (*self.own, Path()) if (path := folder / file).is_file()), None)
        if found is None and file != "config.yaml":
            raise InputError(f"--config-name {name}: there is no {file} in ./conf, --config-dir or this folder.")
        return found

    def _unknown(self, group: str, option: str, paths: list[Path]) -> str:
        for path in paths:
            if path.with_suffix(".yml").is_file():
                return f"Rename {path.with_suffix('.yml')} to end in .yaml, which is all that Hydra reads."
        options = self.options(group)
        hint = suggestion(option, options)
        if key := {"model": "model.id", "data": "data.path"}.get(group):
            hint += f" For your own {group}, write {key}={option}."
        return f"{group}={option} is not an option.{hint} The options are {', '.join(options)}."
