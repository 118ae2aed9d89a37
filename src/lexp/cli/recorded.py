"""Read the settings that lexp itself wrote, in a cell's `config.yaml` or with `--cfg job`, so that they repeat it."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lexp.results.folder import CellFolder
from lexp.spec import keys
from lexp.utils.errors import InputError
from lexp.utils.secrets import HIDDEN

_ONLY_DESCRIBE = ("label", "name", "tags")
_UNDER_ONE_LABEL = ("experiment", "seed", "lr_scale")
# In a template three stars are the user's own text, except where a credential would stand.
_OWN_TEXT = (".template", ".new_tokens")
_REDACTED = re.compile(rf"(://|=|bearer ){re.escape(HIDDEN)}", re.IGNORECASE)


def whole_groups(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The groups that a file of lexp's spells out under their names. A file written by hand has none."""
    named = {group: own for group in keys.GROUPS if isinstance(own := settings.get(group), dict) and "name" in own}
    return named if len(named) > len(keys.GROUPS) / 2 else {}


def as_plain_text(value: Any) -> Any:
    """Escape every `${`, since lexp writes its settings with their interpolations filled in."""
    if isinstance(value, dict):
        return {key: as_plain_text(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(as_plain_text, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


@dataclass(frozen=True)
class Recorded:
    """Such a file. Each of its groups replaces an option, where a file written by hand would only change one."""

    file: Path
    groups: dict[str, Any]
    settings: dict[str, Any]
    """Its other keys."""
    lr_factors: tuple[float, float] | None
    """The cell's `lr` and `lr_scale`, if the file has only their product. The identity is made of the two."""

    @classmethod
    def of(cls, file: Path, body: dict[str, Any], is_one_cell: bool) -> "Recorded":
        groups, factors = whole_groups(body), _lr_factors(file, body)
        settings: dict[str, Any] = {}
        for key, value in body.items():
            if key not in groups:
                is_section = isinstance(value, dict) and key not in keys.fields()
                settings |= {f"{key}.{name}": each for name, each in value.items()} if is_section else {key: value}
        if is_one_cell and body.get("quantize") and isinstance(body.get("lr"), int | float):  # A cell's own file.
            for key in (*keys.SWEEP_WIDE, "rerun", *_derived(body, keeps_lr=bool(factors))):
                settings.pop(key, None)
        return cls(file, groups, settings, factors)

    def complete(self, tree: dict[str, Any], typed: Collection[str]) -> None:
        """Put back into the composed settings what the file leaves out, or ask for it."""
        if self.lr_factors and (tree["lr"], tree["lr_scale"]) == (self.settings["lr"], 1):
            tree["lr"], tree["lr_scale"] = self.lr_factors
        # A label covers a cell's seeds and `lr_scale`, and would hide any other change.
        changes = [key for key in typed if not keys.is_housekeeping(key) and key not in _UNDER_ONE_LABEL]
        if changes and "label" not in typed and tree["label"] == self.settings.get("label"):
            tree["label"] = None
        found = dict.fromkeys(key for top in tree if top not in _ONLY_DESCRIBE for key in _hidden(tree[top], top))
        if hidden := [key for key in found if not any(f"{key}.".startswith(f"{given}.") for given in typed)]:
            raise InputError(
                f"{self.file} has {HIDDEN} in place of a secret, which lexp never stores. "
                f"Give it again after the file: {' '.join(f'{key}=...' for key in hidden)}"
            )


def _derived(body: dict[str, Any], keeps_lr: bool) -> list[str]:
    """The keys whose values lexp chose. Left out, they are chosen again, and so suit another method or task too."""
    with suppress(InputError):  # The composed settings are validated later, with what the command changes.
        spec = keys.validate(body)
        chosen = {
            "lr": spec.lr == spec.default_lr and not keeps_lr,
            "quantize": spec.quantize == spec.method.quantize,
            "epochs": spec.epochs == 1,
            "objective": spec.objective == "eval_loss" and spec.task.is_sft,
        }
        return [key for key, is_derived in chosen.items() if is_derived]
    return []


def _lr_factors(file: Path, body: dict[str, Any]) -> tuple[float, float] | None:
    record = CellFolder(file.parent).record()
    lr, scale = (record.spec.get(key) if record else None for key in ("lr", "lr_scale"))
    if not lr or not scale or (body.get("lr"), body.get("lr_scale")) != (float(f"{lr * scale:.12g}"), 1):
        return None
    return None if (lr, scale) == (body["lr"], 1) else (lr, scale)


def _hidden(value: Any, key: str) -> Iterator[str]:
    """The keys whose values were redacted. A list is given whole."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _hidden(each, f"{key}.{name}")
    elif isinstance(value, list):
        yield from (key for each in value if any(_hidden(each, key)))
    elif isinstance(value, str) and (_REDACTED.search(value) if key.endswith(_OWN_TEXT) else HIDDEN in value):
        yield key
