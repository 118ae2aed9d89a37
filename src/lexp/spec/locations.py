"""Where the built-in config and the cache are."""

import os
from pathlib import Path


def builtin_conf() -> Path:
    package = Path(__file__).resolve().parent.parent
    shipped = package / "conf"
    return shipped if shipped.is_dir() else package.parent.parent / "conf"


def cache_dir() -> Path:
    """Holds only what lexp can make again, such as tokenised data."""
    if chosen := os.environ.get("LEXP_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lexp"
