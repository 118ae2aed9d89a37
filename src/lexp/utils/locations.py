"""The locations of the built-in config, the results and the cache."""

import os
import tempfile
from functools import cache
from pathlib import Path

DEFAULT_OUTPUT_DIR = Path("multirun")
SPARE_CACHE = ".lexp_cache"
"""The cache in the current folder, used if the home folder is read-only, as on many clusters."""


def user_path(text: str | Path) -> Path:
    """Expand a leading `~`. `Path.expanduser` would raise for one that names no user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def builtin_conf() -> Path:
    package = Path(__file__).resolve().parent.parent
    shipped = package / "conf"
    return shipped if shipped.is_dir() else package.parent.parent / "conf"


def cache_dir() -> Path:
    """The cache's folder. It holds only what lexp can rebuild, such as tokenised data."""
    if chosen := os.environ.get("LEXP_CACHE"):
        return user_path(chosen).absolute()
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lexp"
    return usual if _is_writable(usual) else Path.cwd() / SPARE_CACHE


@cache
def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
