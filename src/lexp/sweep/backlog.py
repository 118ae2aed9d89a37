"""Close the cells that a killed sweep left open, and deliver the results that MLflow lacks."""

from collections.abc import Container
from pathlib import Path

from filelock import Timeout

from lexp.results.finding import find_cells, readable_cells
from lexp.results.folder import CellFolder, cell_lock
from lexp.runtime.supervisor import redact_logs
from lexp.sweep.executors.slurm_queue import is_queued
from lexp.tracking.forwarder import Forwarder


def deliver_backlog(
    path: Path, forwarder: Forwarder, *, check_all: bool = False, but: Container[CellFolder] = ()
) -> int:
    """Deliver the cells below `path`, but for some, and count them. `check_all` includes any delivered before."""
    delivered = 0
    every_cell = ((cell, cell.record()) for cell in find_cells(path) if cell not in but)
    found = every_cell if check_all else readable_cells(path, but)
    cells = [
        (folder, each.cell) for folder, each in found if each and each.uid and (check_all or not each.mlflow_run_id)
    ]
    for done, (folder, identity) in enumerate(cells):
        if is_queued(folder):
            continue
        try:
            with cell_lock(folder.path.parent, identity).acquire(blocking=False):
                if folder.result() is None and (draft := folder.record()):
                    redact_logs(folder, [])
                    folder.finish(draft, "interrupted", "The sweep was killed.")
                delivered += forwarder.catch_up(folder)
        except Timeout:  # Another sweep is running it, and will deliver it.
            continue
        if done + 1 < len(cells):
            forwarder.show_progress(f"Sending results to MLflow: {done + 1:,} of {len(cells):,}")
    return delivered
