"""Load experiment files, expand their `sweep` and `cells`, and drop the settings of a replaced model or data set."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from lexp.cli.conf_folders import SUFFIXES, ConfFolders
from lexp.cli.overrides import Axis, to_text
from lexp.cli.recorded import Recorded, whole_groups
from lexp.cli.yaml_files import read_yaml
from lexp.spec import keys
from lexp.spec.limits import check_cell_count
from lexp.utils.errors import InputError

SWEEP_KEYS = ("sweep", "cells")
_SOURCE_KEYS = {"model": "id", "data": "path"}
_INDEPENDENT_OF_SOURCE = {"defaults", "shuffle", "split_seed", "train_on_prompt", "pack"}

Point = dict[str, str]
"""One cell's overrides, with values in Hydra's grammar."""


@dataclass
class _Layer:
    """One experiment file."""

    verbatim: dict[str, Any]
    included: list[Any] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    recorded: Recorded | None = None


class Experiment(NamedTuple):
    """A Hydra config, in its parts."""

    file: Path
    included: list[Any]
    options: dict[str, Any]
    """Each group's option: its name, or the settings of one that a cell recorded."""
    settings: dict[str, Any]
    recorded: Recorded | None


def load_experiment(files: Sequence[Path], chosen_groups: Sequence[str], folders: ConfFolders) -> Experiment:
    """Load each file over the one before. It may say `method: qlora` and `lora.rank: 8`, as the command line does."""
    config, included, recorded = OmegaConf.create({}), [], None
    options: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    for layer in (layer for file in files for layer in _layers(file, folders, ())):
        recorded = layer.recorded or recorded
        config.merge_with(layer.verbatim)
        included += layer.included
        options |= layer.options
        replaced = [
            *layer.options,
            *(group for group, key in _SOURCE_KEYS.items() if f"{group}.{key}" in layer.settings),
        ]
        settings = _without_sources(settings, replaced) | layer.settings
    for key, value in _without_sources(settings, chosen_groups).items():
        OmegaConf.update(config, key, value)
    tree: Any = OmegaConf.to_container(config)
    return Experiment(files[-1], included, options, tree, recorded)


def _layers(file: Path, folders: ConfFolders, extended_by: tuple[Path, ...]) -> list[_Layer]:
    """Read the experiments that this one extends, and then itself."""
    if file.resolve() in extended_by:
        raise InputError(f"{file} extends itself, through its defaults.")
    body, bases = read_yaml(file), []
    own = _Layer(verbatim={key: body.pop(key) for key in (*SWEEP_KEYS, "hydra") if key in body})
    defaults = body.pop("defaults", None) or []
    for entry in defaults if isinstance(defaults, list) else [defaults]:
        if isinstance(entry, dict) and all(str(key).startswith("override ") for key in entry):
            own.options |= {key.removeprefix("override ").lstrip(" /"): option for key, option in entry.items()}
        elif isinstance(entry, dict) and all(str(key).lstrip("/") in (*keys.GROUPS, "experiment") for key in entry):
            own.options |= {key.lstrip("/"): option for key, option in entry.items()}  # As a primary config has them.
        elif isinstance(entry, dict) and not folders.is_in_group(file):  # Its groups count from the top of ./conf.
            own.included.append({re.sub(r"^(optional )?/?", r"\1/", str(key)): each for key, each in entry.items()})
        elif not isinstance(entry, str) or (entry.startswith("/") and not entry.endswith(SUFFIXES)):
            own.included.append(entry)
        elif entry != "_self_" and not _is_built_in(entry, file, folders):
            bases += _layers(folders.experiment(entry, beside=file.absolute()), folders, (*extended_by, file.resolve()))
    if chosen := own.options.pop("experiment", None):
        bases += _layers(folders.file("experiment", str(chosen)), folders, (*extended_by, file.resolve()))
    if whole_groups(body):
        own.recorded = Recorded.of(file, body, is_one_cell=not any(map(own.verbatim.get, SWEEP_KEYS)))
        own.options |= own.recorded.groups
    for key, value in (own.recorded.settings if own.recorded else keys.flatten(body)).items():
        _check_key(key, file)
        (own.options if key in keys.GROUPS and isinstance(value, str) else own.settings)[key] = value
    return [*bases, own]


def _is_built_in(entry: str, file: Path, folders: ConfFolders) -> bool:
    """Whether an entry of `defaults` names lexp's own config or schema, which every file extends anyway."""
    if entry not in ("config", "schema") or entry in folders.options("experiment"):
        return False
    return file.stem == entry or not file.with_name(f"{entry}.yaml").is_file()


def _without_sources(settings: dict[str, Any], groups: Sequence[str]) -> dict[str, Any]:
    """Drop an experiment's settings for each of `groups` in which it named a model or data set of its own."""
    gone = tuple(f"{group}." for group in groups if f"{group}.{_SOURCE_KEYS.get(group)}" in settings)
    return {key: value for key, value in settings.items() if not key.startswith(gone)}


def points(config: Mapping[str, Any], command_line: Sequence[Axis], file: Path | None) -> list[Point]:
    """Expand `cells` × `sweep` into each cell's overrides. A key on the command line replaces that axis."""
    sweep, cells = config.get("sweep") or {}, config.get("cells") or [{}]
    if not isinstance(sweep, dict):
        raise InputError(f"{file}: sweep should map keys to lists of values.")
    if not isinstance(cells, list) or not all(isinstance(cell, dict) for cell in cells):
        raise InputError(f"{file}: cells should be a list, each entry mapping keys to values.")
    axes = {}
    for key, values in keys.flatten(sweep).items():
        _check_key(key, file)
        if not isinstance(values, list) or not values:
            raise InputError(f"{file}: sweep.{key} should be a list of values, such as [1, 2].")
        axes[key] = [to_text(value) for value in values]
    listed = [{key: to_text(value) for key, value in keys.flatten(cell).items()} for cell in cells]
    given = {axis.key: axis.values for axis in command_line}
    for key in {key for cell in listed for key in cell}:
        _check_key(key, file)
        if key in axes and key not in given:
            raise InputError(f"{file}: {key} is set in both sweep and cells. Keep one.")
    axes |= given
    check_cell_count(len(listed) * math.prod(map(len, axes.values())))
    return [cell | dict(zip(axes, values, strict=True)) for cell in listed for values in product(*axes.values())]


def _check_key(key: str, file: Path | None) -> None:
    try:
        keys.check_key(key[1:] if key.startswith("~") and keys.has_entries(key[1:]) else key)
    except InputError as mistake:
        raise InputError(f"{file}: {mistake}") from None


def discard_replaced_presets(
    tree: dict[str, Any], options: Mapping[str, Path | dict[str, Any]], explicit: set[str], folders: ConfFolders
) -> None:
    """Reset a preset's settings where `model.id` or `data.path` replaces its source, except for `explicit` keys."""
    for group, source in _SOURCE_KEYS.items():
        settings = tree[group]
        if f"{group}.{source}" not in explicit:
            continue
        option = options[group]
        preset = read_yaml(option, group) if isinstance(option, Path) else _preset_within(option, group, folders)
        # With no id, a model preset is its architecture.
        if settings[source] == preset.get(source) or (group == "model" and settings[source] is None):
            continue
        settings["name"] = "mixture" if isinstance(settings[source], list) else Path(str(settings[source])).name
        defaults = keys.defaults()[group]
        for key in preset.keys() - _INDEPENDENT_OF_SOURCE - {"name"}:
            inner = {name.split(".")[2] for name in explicit if name.startswith(f"{group}.{key}.")}
            if inner:
                settings[key] = {name: value for name, value in settings[key].items() if name in inner}
            elif f"{group}.{key}" not in explicit and key in defaults:
                settings[key] = defaults[key]
    is_shaped = tree["model"].get("architecture") and any(key.startswith("model.architecture") for key in explicit)
    if tree["model"]["pretrained"] is True and is_shaped:
        raise InputError(
            "model.architecture shapes only a model trained from scratch. "
            "Set model.pretrained=false, or change a pretrained model's settings under model.config."
        )


def _preset_within(recorded: dict[str, Any], group: str, folders: ConfFolders) -> dict[str, Any]:
    """The part of a cell's model or data that came with its source. What its command had set stays."""
    source, name = _SOURCE_KEYS[group], recorded["name"]
    preset = read_yaml(folders.file(group, name), group) if name in folders.options(group) else {}
    if preset.get(source) != recorded.get(source):
        preset = {}
    return dict.fromkeys([*preset, "revision", "generator"]) | {source: recorded.get(source)}
