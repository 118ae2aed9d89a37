"""Make a cell's folder ready for an attempt to train it, and lose nothing that it held."""

from collections.abc import Callable

import yaml

from lexp.cell.cell import Cell
from lexp.cell.datasets import datasets_of
from lexp.plan.forecast import Forecast
from lexp.results import atomic
from lexp.results.damage import has_damaged_result
from lexp.results.folder import CellFolder
from lexp.results.labels import short_path
from lexp.results.record import Result
from lexp.tracking.forwarder import Forwarder


def make_way(folder: CellFolder, forwarder: Forwarder, warn: Callable[[str], None]) -> Result | None:
    """Set an `ok` or damaged result aside. Returns the record of any other attempt, which the new one continues."""
    earlier = folder.record()
    if has_damaged_result(folder):
        warn(f"{short_path(folder.result_file)} is damaged, so {_recover(folder)}")
        return None
    if earlier is not None and earlier.status == "ok":
        forwarder.catch_up(CellFolder(folder.set_aside()))  # Its run still names this folder.
        return None
    return earlier


def _recover(folder: CellFolder) -> str:
    """With no checkpoint to resume from, keep the folder aside, as it may hold weights."""
    if any(folder.checkpoints.glob("step-*.ckpt")):
        return "the cell goes on from its checkpoint."
    return f"the cell trains again. Its earlier files are kept in {short_path(folder.set_aside())}."


def begin(cell: Cell, folder: CellFolder, earlier: Result | None, forecast: Forecast) -> Result:
    """Create the folder with the cell's settings, and return the draft of its result."""
    folder.path.mkdir(parents=True, exist_ok=True)
    folder.reserve_space()
    atomic.write_text(folder.config_file, yaml.safe_dump(cell.config(), sort_keys=False))
    draft = cell.draft(earlier)
    draft.predicted_bytes, draft.datasets = forecast.parts, datasets_of(cell.spec.data, cell.inputs)
    draft.measure({"memory_predicted_bytes": forecast.peak or None})
    return draft
