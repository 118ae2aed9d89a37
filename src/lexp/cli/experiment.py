"""Experiment files: settings, with a `sweep` product and a `cells` list that multiply."""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lexp.cli.overrides import Axis, to_text
from lexp.spec import keys
from lexp.spec.errors import InputError

SWEEP_KEYS = ("sweep", "cells")
SOURCE_KEYS = {"model": "id", "data": "path"}

Point = dict[str, str]
"""One cell's overrides, with values in Hydra's grammar."""


def read_yaml(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:  # As bytes, so that YAML finds the encoding itself.
            loaded = OmegaConf.to_container(OmegaConf.load(stream))
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise InputError(f"{file} is not valid: {' '.join(str(error).split())}") from None
    if not isinstance(loaded, dict):
        raise InputError(f"{file} should hold keys and values.")
    return {str(key): value for key, value in loaded.items()}


def load_experiment(file: Path, chosen_groups: Sequence[str]) -> dict[str, Any]:
    """The file as a Hydra config. It may say `method: qlora` and `lora.rank: 8`, as the command line does."""
    body = read_yaml(file)
    defaults = list(body.pop("defaults", None) or [])
    config = OmegaConf.create({key: body.pop(key) for key in (*SWEEP_KEYS, "hydra") if key in body})
    settings = keys.flatten(body)
    for group in SOURCE_KEYS.keys() & set(chosen_groups):
        if f"{group}.{SOURCE_KEYS[group]}" in settings:  # The command line's model or data replaces it whole.
            settings = {key: value for key, value in settings.items() if not key.startswith(f"{group}.")}
    for key, value in settings.items():
        _check_key(key, file)
        if key in keys.GROUPS and isinstance(value, str):
            defaults.append({f"override /{key}": value})
        else:
            OmegaConf.update(config, key, value)
    # Hydra wants overrides last in the list.
    overrides = [entry for entry in defaults if isinstance(entry, dict) and next(iter(entry)).startswith("override ")]
    included = [entry for entry in defaults if entry not in overrides and entry != "_self_"]
    tree: Any = OmegaConf.to_container(config)
    return {"defaults": [*included, "_self_", *overrides], **tree}


def points(config: Mapping[str, Any], command_line: Sequence[Axis], file: Path | None) -> list[Point]:
    """Every cell's overrides. A key on the command line replaces the experiment's axis."""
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
    return [cell | dict(zip(axes, values, strict=True)) for cell in listed for values in product(*axes.values())]


def _check_key(key: str, file: Path | None) -> None:
    try:
        keys.check_key(key)
    except InputError as mistake:
        raise InputError(f"{file}: {mistake}") from None
