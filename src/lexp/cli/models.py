"""The argument of the commands that take a cell or any other model."""

from pathlib import Path

from lexp.cli.selection import CELL_HELP, cell_path
from lexp.results.labels import short_path
from lexp.sweep.lookup import is_hub_id
from lexp.utils.errors import InputError
from lexp.utils.locations import user_path

MODEL_HELP = f"{CELL_HELP}; or any model's folder or hub id"


def model_name(text: str, output_dir: Path) -> str:
    """Resolve a cell's short name to its folder. A path or a hub id stays as it is."""
    path = user_path(text)
    if not path.exists() and is_hub_id(text, output_dir):
        return text
    if (found := cell_path(text, output_dir)) != path:
        return short_path(found)
    if not path.exists() and path.parent != Path() and path.parent.is_dir():
        raise InputError(f"{text}: no such folder. lexp ls lists the cells.")
    return text
