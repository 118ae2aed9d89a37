"""Close the cells that a killed sweep left open, and deliver what MLflow has not had."""

from pathlib import Path

from filelock import Timeout

from lexp.results.folder import find_cells
from lexp.sweep.cell import cell_lock
from lexp.sweep.queue import is_queued
from lexp.sweep.supervise import scrub
from lexp.tracking.forwarder import Forwarder


def deliver_backlog(path: Path, forwarder: Forwarder, *, check_all: bool = False) -> int:
    """Returns how many cells are now whole in MLflow. `check_all` includes those that were delivered once."""
    delivered = 0
    for folder in find_cells(path):
        record = folder.record()
        if record is None or not record.uid or (record.mlflow_run_id and not check_all) or is_queued(folder):
            continue
        try:
            with cell_lock(folder.path.parent, record.cell).acquire(blocking=False):
                if folder.result() is None and (draft := folder.record()):
                    scrub(folder, [])
                    folder.finish(draft, "interrupted", "The sweep was killed.")
                delivered += forwarder.deliver(folder, record.spec["name"])
        except Timeout:  # Another sweep is running it, and will deliver it.
            continue
    return delivered
