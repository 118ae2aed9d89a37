"""Run a sweep's cells one after another."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Self

import yaml
from filelock import Timeout

from lexp.results import atomic
from lexp.results.folder import CellFolder
from lexp.results.record import Progress, Result
from lexp.spec.errors import InputError
from lexp.spec.identity import own_code
from lexp.spec.job import Job
from lexp.spec.legality import why_unsupported
from lexp.spec.schema import Request
from lexp.sweep.backlog import deliver_backlog
from lexp.sweep.baseline import BaselineError, provide_baseline
from lexp.sweep.cell import Cell, cell_lock
from lexp.sweep.disk import disk_warnings
from lexp.sweep.display import Display
from lexp.sweep.inputs import InputFinder, Preparer
from lexp.sweep.supervise import supervise
from lexp.sweep.workers import Workers
from lexp.tracking.forwarder import Forwarder


@dataclass(frozen=True)
class Outcome:
    cell: Cell
    folder: CellFolder
    result: Result


class Sweep:
    """`plan` finds every mistake that it can before anything trains; `run` then takes a cell at a time."""

    def __init__(self, workers: Workers, display: Display) -> None:
        self.forwarder = Forwarder()
        self._workers, self._display = workers, display
        self._finder, self._preparer = InputFinder(), Preparer(workers)
        self._cells: dict[object, Cell] = {}
        self._outcomes: dict[object, Outcome] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.forwarder.close()

    @property
    def outcomes(self) -> list[Outcome]:
        """In the order of the requests."""
        return [self._outcomes[key] for key in self._cells if key in self._outcomes]

    def plan(self, requests: Sequence[Request]) -> list[int]:
        """Returns the positions of the requests that still have to run."""
        for request in requests:
            own_code(request.spec)
            self._finder.data(request.spec)
        self._workers.warm_up()
        self._display.waiting("Finding the model and the hardware")
        for request in requests:
            self._finder.inputs(request.spec)
        self.forwarder.connect()
        first: dict[object, int] = {}
        for position, request in enumerate(requests):
            first.setdefault(self._cell(request).key, position)
        finished = [self._cells[key] for key in first if self._cells[key].finished_result()]
        pending = {position: self._cells[key] for key, position in first.items() if self._cells[key] not in finished}

        self._display.begin(list(self._cells.values()))
        self._display.waiting("Loading the libraries and preparing the data")
        prepared = []
        for cell in pending.values():
            if not why_unsupported(cell.spec):
                prepared.append((cell, self._preparer.prepare(cell)))
                self._display.prepared(*prepared[-1])
        for output_dir in {cell.output_dir for cell in self._cells.values()}:
            try:
                (output_dir / ".locks").mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"output_dir={output_dir} cannot be written: {error.strerror}.") from error
            deliver_backlog(output_dir, self.forwarder)
        for warning in disk_warnings(prepared):
            self._display.warn(warning)
        for cell in finished:
            self._run(cell)
        return list(pending)

    def run(self, request: Request) -> Result:
        cell = self._cell(request)
        if cell.key not in self._outcomes:
            self._run(cell)
        return self._outcomes[cell.key].result

    def _cell(self, request: Request) -> Cell:
        cell = Cell(request, self._finder.inputs(request.spec), self._workers.machine)
        return self._cells.setdefault(cell.key, cell)

    def _run(self, cell: Cell) -> None:
        lock = cell_lock(cell.output_dir, cell.identity)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            self._display.held_elsewhere(cell)
            lock.acquire(poll_interval=0.5)
        try:
            skipped = cell.finished_result() is not None
            folder = cell.folder() if skipped else self._open_folder(cell)
            try:
                if not skipped:
                    self._train(cell, folder)
            finally:
                if (result := folder.result()) is not None:
                    if result.status in ("ok", "diverged"):
                        folder.drop_checkpoints()
                    self.forwarder.deliver(folder, cell.spec.name)
                if (result := folder.result()) is not None:
                    self._outcomes[cell.key] = Outcome(cell, folder, result)
                    self._display.ended(cell, result, skipped)
        finally:
            lock.release()

    def _open_folder(self, cell: Cell) -> CellFolder:
        folder = cell.folder()
        earlier = folder.record()
        if earlier is not None and earlier.status == "ok":
            names = (folder.path.with_name(f"{folder.path.name}.earlier-{n}") for n in count(1))
            folder.path.rename(next(name for name in names if not name.exists()))
            earlier = None
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.reserve_space()
        atomic.write_text(folder.config_file, yaml.safe_dump(cell.recorded_spec(), sort_keys=False))
        folder.write_progress(Progress(draft=cell.draft(earlier)))
        folder.result_file.unlink(missing_ok=True)
        return folder

    def _train(self, cell: Cell, folder: CellFolder) -> None:
        draft = folder.record()
        assert draft is not None
        if reason := why_unsupported(cell.spec):
            folder.finish(draft, "unsupported", reason)
            return
        try:
            provide_baseline(cell, folder, self._workers, self._display.scoring_untrained)
        except BaselineError as error:
            self._display.warn(f"The untrained model could not be scored, so there is no baseline. {error}")
        peak = self._preparer.prepare(cell).peak_tflops
        job = Job(task="train", spec=cell.spec, inputs=cell.inputs, folder=folder.path, peak_tflops=peak)

        def on_poll() -> None:
            self._display.refresh()
            self.forwarder.forward(folder, cell.spec.name)

        self.forwarder.open(folder, cell.spec.name)
        self._display.started(cell, folder)
        supervise(job, draft, self._workers, on_poll, self._display.stopping)
