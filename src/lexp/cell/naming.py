"""A cell's title, which names its MLflow run, and its folder's name."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from lexp.results.labels import label, typed_settings
from lexp.spec.keys import is_housekeeping
from lexp.spec.schema import Request

_LONE_TITLE_LENGTH, _MAX_NAME_LENGTH = 48, 100
_TRIED_BY_TRIALS = ("batch", "memory", "compile")

_folders: dict[Path, dict[str, str]] = {}
"""For each output folder, the names of its cells' folders by identity, when it was last listed."""


def title_settings(request: Request, overrides: list[str], swept: Collection[str]) -> dict[str, str]:
    """The cell's label, or else its values of the `swept` keys. A lone cell gets as many overrides as fit."""
    spec = request.spec
    typed = {key: _last_parts(text) for key, text in typed_settings(overrides).items() if not is_housekeeping(key)}
    tried = {key: text for key, text in typed.items() if spec.trial and key.partition(".")[0] in _TRIED_BY_TRIALS}
    tried |= {"lr": f"{spec.lr:g}"} if request.lr_auto and not request.timed_for else {}
    if spec.label:
        return typed_settings(overrides, spec.label) | tried
    if shown := {key: text for key, text in typed.items() if key in swept} | tried:
        return shown
    shown = {"method": spec.method.name}
    for key, text in typed.items():
        if len(label(shown | {key: text})) <= _LONE_TITLE_LENGTH:
            shown[key] = text
    return shown


def folder_name(method: str, title: Mapping[str, str], identity: str) -> str:
    words = [text if key == "label" else f"{key}={text}" for key, text in title.items() if key != "method"]
    cleaned = (re.sub(r"[^A-Za-z0-9=.-]+", "-", word).strip("-.") for word in words)
    readable = [word for word in cleaned if word]
    has_label = "label" in title and re.search("[A-Za-z0-9]", title["label"])
    start = [] if has_label else [re.sub(r"[^A-Za-z0-9.-]+", "-", method).strip("-.")]
    return f"{'_'.join([*start, *readable])[:_MAX_NAME_LENGTH]}-{identity}"


def existing_folder(output_dir: Path, identity: str) -> Path | None:
    """Find the folder whose name ends in the identity. `output_dir` is listed again only on a miss."""
    if not ((name := _folders.get(output_dir, {}).get(identity)) and (output_dir / name).is_dir()):
        _folders[output_dir] = {}
        with suppress(OSError):
            names = sorted(os.listdir(output_dir), key=len, reverse=True)  # noqa: PTH208  Of copies, the shortest wins.
            _folders[output_dir] = {each.rpartition("-")[2]: each for each in names}
        name = _folders[output_dir].get(identity)
    return output_dir / name if name else None


def _last_parts(text: str) -> str:
    """Shorten a path, or each path of a list, to its last part."""
    text = re.sub(r"[^\[,']*-([0-9a-f]{12})/config\.yaml", r"\1", text)  # A cell's settings go by its id.
    if text.startswith("["):
        return re.sub(r"[^\[,]*/(?![,\]])|/", "", text)
    return text.strip("'\"").rstrip("/").rpartition("/")[2] if "/" in text else text
