"""Locate, import and instantiate a class or function that a config names."""

import importlib
import pkgutil
import sys
from collections.abc import Mapping
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lexp.utils.errors import InputError, one_line

_SPECIAL = ("_target_", "_partial_", "_args_", "_recursive_", "_convert_")


def source_file(target: str) -> Path | None:
    """Find the file that defines `target` without importing it. None for an installed library."""
    top, *inner = target.replace(":", ".").split(".")
    if top in ("lexp", "torch"):
        return None
    importlib.invalidate_caches()
    module = top.isidentifier() and (find_spec(top) or PathFinder.find_spec(top, [str(Path.cwd())]))
    if not module:
        raise InputError(f"{target} names a module '{top}' that is neither installed nor in this folder.")
    for name in inner:
        child = PathFinder.find_spec(name, list(module.submodule_search_locations or []))
        if child is None:
            break
        module = child
    if not module.has_location or module.origin is None:
        return None
    file = Path(module.origin)
    return None if {"site-packages", "dist-packages"} & set(file.parts) else file


def load(target: str) -> Any:
    # Last on the path, so that a user's random.py or datasets/ shadows no library.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return pkgutil.resolve_name(target)
    except Exception as error:
        raise InputError(f"{target} cannot be imported. {one_line(error)}") from error


def instantiate(settings: Mapping[str, Any]) -> Any:
    """Call `_target_` with the other entries as arguments. lexp makes this call, so `_partial_` changes nothing."""
    return _build({**settings, "_partial_": False})


def instantiate_within(value: Any) -> Any:
    """Build every mapping with a `_target_` that the value holds, as Hydra's `instantiate` does."""
    if isinstance(value, list):
        return list(map(instantiate_within, value))
    if not isinstance(value, Mapping):
        return value
    return _build(value) if "_target_" in value else {name: instantiate_within(each) for name, each in value.items()}


def _build(settings: Mapping[str, Any]) -> Any:
    positional = list(settings.get("_args_", ()))
    named = {name: each for name, each in settings.items() if name not in _SPECIAL}
    if settings.get("_recursive_", True):
        positional, named = instantiate_within([positional, named])
    target = load(settings["_target_"])
    try:
        call = partial(target, *positional, **named)
        return call if settings.get("_partial_") else call()
    except TypeError as error:
        raise InputError(f"_target_: {settings['_target_']} refuses its arguments. {error}") from error


def partial_targets(value: Any) -> list[str]:
    """The `_target_` of each `_partial_` that the value holds."""
    if isinstance(value, list):
        return [target for each in value for target in partial_targets(each)]
    if not isinstance(value, Mapping):
        return []
    own = [str(value["_target_"])] if value.get("_partial_") and "_target_" in value else []
    return own + partial_targets(list(value.values()))
