"""Label cells by the settings that distinguish them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from lexp.results.record import Result
from lexp.spec.keys import is_housekeeping
from lexp.utils.printable import printable


def distinguishing(cells: Sequence[Mapping[str, str]], order: Sequence[str] = ()) -> list[dict[str, str]]:
    """Reduce each cell's settings to the keys that vary among the cells."""
    keys = dict.fromkeys([*order, *(key for cell in cells for key in cell)])
    varying = [key for key in keys if len({cell.get(key) for cell in cells}) > 1]
    return [{key: printable(cell.get(key, "")) for key in varying} for cell in cells]


def label(settings: Mapping[str, str]) -> str:
    parts = (value if key == "label" else f"{key}={value}" for key, value in settings.items() if value)
    return printable(" ".join(parts))


def typed_settings(overrides: Sequence[str], own_label: str | None = None) -> dict[str, str]:
    """Parse overrides by key. A label replaces them all, except `lr_scale` and `seed`, which any study may sweep."""
    typed = dict(override.partition("=")[::2] for override in overrides)
    if not own_label:
        return typed
    swept = {key: typed[key] for key in ("lr_scale", "seed") if key in typed}
    return {"label": " ".join(own_label.splitlines())} | swept


def title_of(result: Result) -> str:
    """The cell's title. An import, or a result of lexp 0.2, has none, and is known by its label or its overrides."""
    shown = [override for override in result.overrides if not is_housekeeping(override)]
    title = result.title or label(typed_settings(shown, result.spec.get("label")))
    return title or result.source or f"method={result.spec['method']['name']}"


def short_path(path: Path) -> str:
    """Make a path relative to the current folder, if it lies below it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
