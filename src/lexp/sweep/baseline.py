"""Have the untrained model scored once, for all the cells that start from it."""

import shutil
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path

from lexp.data.cache import cached
from lexp.results.folder import CellFolder
from lexp.results.units import show_duration
from lexp.spec.identity import own_code
from lexp.spec.job import Job
from lexp.sweep.cell import Cell
from lexp.sweep.supervise import last_words
from lexp.sweep.workers import Workers

_DECIDED_BY = {"model", "data", "seq_len", "precision", "quantize", "scorer"}


class BaselineError(Exception):
    pass


def provide_baseline(cell: Cell, folder: CellFolder, workers: Workers, on_start: Callable[[], None]) -> None:
    spec = cell.spec

    def build(kept: Path) -> None:
        on_start()
        with tempfile.TemporaryDirectory(dir=kept) as scratch:
            made = CellFolder(Path(scratch))
            workers.start(Job(task="baseline", spec=spec, inputs=cell.inputs, folder=made.path), made.log_file)
            if (status := workers.wait(spec.timeout)) is None:
                workers.send(signal.SIGKILL)
                workers.wait(timeout=None)
                raise BaselineError(f"It was still running at the timeout of {show_duration(spec.timeout or 0)}.")
            if status:
                raise BaselineError(last_words(made.log_file))
            made.baseline_file.rename(CellFolder(kept).baseline_file)

    if spec.generates or spec.data.forgetting_path:
        drawn_by = None if spec.model.pretrained else spec.seed
        settings = [
            spec.model_dump(include=_DECIDED_BY),
            spec.generation.max_new_tokens,
            drawn_by,
            own_code(spec).get(spec.scorer),
        ]
        found = cached("baselines", [settings, cell.inputs.content(), cell.device.label, cell.versions], build)
        shutil.copy(CellFolder(found).baseline_file, folder.baseline_file)
