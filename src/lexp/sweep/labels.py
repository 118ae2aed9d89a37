"""Name cells by what sets them apart."""

from collections.abc import Sequence


def distinguishing(overrides: Sequence[Sequence[str]]) -> list[dict[str, str]]:
    """For each cell, its value of every key that varies among the cells."""
    settings = [dict(override.lstrip("+").partition("=")[::2] for override in cell) for cell in overrides]
    keys = dict.fromkeys(key for cell in settings for key in cell)
    varying = [key for key in keys if len({cell.get(key) for cell in settings}) > 1]
    return [{key: cell.get(key, "") for key in varying} for cell in settings]


def label(settings: dict[str, str]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items() if value)
