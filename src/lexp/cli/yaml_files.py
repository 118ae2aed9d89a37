"""Read the user's YAML files, keeping text as it was written, and limit what aliases and `${...}` expand to."""

import re
from pathlib import Path
from typing import Any

import yaml
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import GrammarParseError, OmegaConfBaseException

from lexp.cli.recorded import as_plain_text, whole_groups
from lexp.compat.hydra import FileConfigSource, get_yaml_loader
from lexp.spec import keys
from lexp.utils.errors import InputError

_MAX_ALIAS_EXPANSION = 50_000
_MAX_DEPTH = 40
_CHARACTERS_IN_A_VALUE = 100
_TEXT, _NULL, _MERGE = (f"tag:yaml.org,2002:{name}" for name in ("str", "null", "merge"))
_MAX_INTERPOLATED = 10_000
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")

KeyPath = tuple[str, ...]


class OwnConfSource(FileConfigSource):
    """A Hydra config source that reads the user's folders with `read_yaml`."""

    @staticmethod
    def scheme() -> str:
        return "lexp"

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))  # Private, as is the next: see tests/compat.
        header = self._get_header_dict(file.read_bytes()[:512].decode("utf-8-sig", errors="replace"))
        package = header.get("package") or "_group_"
        section = package.replace("_group_", config_path.partition("/")[0]).removeprefix("_global_").strip(".")
        config = OmegaConf.create(read_yaml(file, section))
        return ConfigResult(config=config, path=self.full_path(), provider=self.provider, header=header)


def read_yaml(file: Path, section: str = "") -> dict[str, Any]:
    """Read a file of settings. `section` is the group whose keys it holds."""
    try:
        content = _load(file, section)
        if not isinstance(content, dict):
            raise InputError(f"{file} should hold keys and values.")
        content = as_plain_text(content) if whole_groups(content) else content
        loaded: Any = OmegaConf.to_container(OmegaConf.create(content))
    except GrammarParseError as error:
        raise InputError(f"{file}: {explain_interpolation(error)}") from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError, ValueError) as error:
        raise InputError(f"{file} is not valid: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise _too_deep(file) from None
    return {str(key): value for key, value in loaded.items()}


def _load(file: Path, section: str) -> object:
    with file.open("rb") as stream:  # As bytes, so that YAML finds the encoding itself.
        loader = get_yaml_loader()(stream)
        if (root := loader.get_single_node()) is None:
            return {}
    _check_size(root, file)
    return loader.construct_document(_with_text_kept(root, section))


def _check_size(root: yaml.Node, file: Path) -> None:
    """Refuse cycles, deep nesting, and aliases that expand too far, without expanding them."""
    seen: set[yaml.Node] = set()
    repeated = 0

    def visit(node: yaml.Node, parents: tuple[yaml.Node, ...]) -> None:
        nonlocal repeated
        if node in parents:
            raise InputError(f"{file}: the value on line {node.start_mark.line + 1} has an alias to itself. Remove it.")
        if len(parents) > _MAX_DEPTH:
            raise _too_deep(file)
        if node in seen:
            repeated += 1 + len(node.value) // _CHARACTERS_IN_A_VALUE
        if repeated > _MAX_ALIAS_EXPANSION:
            raise InputError(
                f"{file}: its aliases expand past the limit of {_MAX_ALIAS_EXPANSION:,} values. Use fewer."
            )
        seen.add(node)
        for child in _children(node):
            visit(child, (*parents, node))

    visit(root, ())


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [part for pair in node.value for part in pair]
    return list(node.value) if isinstance(node, yaml.SequenceNode) else []


def _too_deep(file: Path) -> InputError:
    return InputError(f"{file} is nested more than {_MAX_DEPTH} levels deep. Flatten it.")


def _with_text_kept(node: yaml.Node, key: str) -> yaml.Node:
    """Copy a node so that `label: 1.10` and `label: no` load as text. `key` is its dotted key."""
    value, tag = node.value, node.tag
    if isinstance(node, yaml.MappingNode):
        outer = "" if key in ("", "sweep", "cells") else f"{key}."
        value = [
            (name, _with_text_kept(item, key))
            if name.tag == _MERGE
            else (_with_text_kept(name, key) if key == "tags" else name, _with_text_kept(item, f"{outer}{name.value}"))
            for name, item in value
        ]
    elif isinstance(node, yaml.SequenceNode):
        value = [_with_text_kept(item, key) for item in value]
    elif keys.is_text(key) and tag != _NULL:
        tag = _TEXT
    return type(node)(tag, value, node.start_mark, node.end_mark)


def check_interpolations(tree: dict[str, Any]) -> None:
    """Refuse cycles, and references that multiply as YAML's aliases can. OmegaConf would expand them all."""
    followed = 0

    def visit(value: Any, path: KeyPath, through: tuple[KeyPath, ...]) -> None:
        nonlocal followed
        followed += bool(through)
        if path in through:
            raise InputError(f"{'.'.join(path)} holds a ${{...}} that leads back to itself. Give it a value.")
        if followed > _MAX_INTERPOLATED:
            raise InputError(
                f"{'.'.join(through[0])}: its ${{...}} expand past the limit of {_MAX_INTERPOLATED:,} values."
            )
        for name, child in _entries(value).items():
            visit(child, (*path, name), through)
        for dots, key in _REFERENCE.findall(value) if isinstance(value, str) else ():
            target, found = (*path[: -len(dots)], *re.findall(r"[\w-]+", key)), tree
            for name in target:
                found = _entries(found).get(name, {})
            visit(found, target, (*through, path))

    visit(tree, (), ())


def _entries(value: Any) -> dict[str, Any]:
    entries = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return {str(name): child for name, child in entries}


def explain_interpolation(error: OmegaConfBaseException) -> str:
    """The message for a `${...}` that cannot be resolved. Most often it was meant as plain text."""
    problem, key = str(error).partition("\n")[0], error.full_key or "A value"
    if missing := re.search(r"Interpolation key '(.*)' not found", problem):
        name = missing[1]
        return (
            f"{key} holds ${{{name}}}, and there is no key '{name}' to fill it from. "
            f"To keep it as text, write \\${{{name}}}."
        )
    return f"{key} holds a ${{...}} that cannot be filled in ({problem}). To keep it as text, write \\${{ for ${{."
