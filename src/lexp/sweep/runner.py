"""Run a sweep's cells: skip finished ones, resume interrupted ones, and start the rest through an executor."""

import math
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import Timeout

from lexp.cell.cell import Cell
from lexp.cell.inputs import InputFinder
from lexp.cell.prepare import Preparer
from lexp.devices.machine import check_processes
from lexp.display.display import Display
from lexp.plan.budget import MemoryBudget
from lexp.plan.changes import Remedies
from lexp.plan.forecaster import Forecaster
from lexp.plan.host import host_shortfall
from lexp.results.folder import CellFolder, cell_lock
from lexp.results.record import REVISION, Progress, Result
from lexp.runtime.job import Prepared
from lexp.runtime.supervisor import JobHandle, stop_gracefully
from lexp.runtime.workers import Workers
from lexp.spec.limits import check_length
from lexp.spec.schema import Request
from lexp.sweep import attempt
from lexp.sweep.backlog import deliver_backlog
from lexp.sweep.disk import disk_warnings, trim_paused
from lexp.sweep.executors.base import Executor
from lexp.sweep.executors.local import LocalExecutor
from lexp.sweep.executors.slurm_queue import is_queued
from lexp.sweep.handover import take_over_checkpoint
from lexp.sweep.journal import Journal
from lexp.sweep.outdated import check_earlier_result
from lexp.tracking.forwarder import Forwarder
from lexp.utils.errors import InputError


class BudgetSpentError(Exception):
    """The sweep's `budget` ran out. Running cells have stopped, each with a checkpoint."""


@dataclass(frozen=True)
class Outcome:
    cell: Cell
    folder: CellFolder
    result: Result


@dataclass(frozen=True)
class _Running:
    folder: CellFolder
    draft: Result
    handle: JobHandle
    locks: ExitStack


class Sweep:
    """A set of cells. `plan` finds what mistakes it can before anything trains; `run` and `run_all` then train."""

    def __init__(self, workers: Workers, display: Display) -> None:
        self.forwarder = Forwarder(display.say)
        self.workers, self.display = workers, display
        self.executor: Executor = LocalExecutor(workers, display)
        """It may be replaced before `plan` is called."""
        self.budget = math.inf
        """Seconds from the sweep's start, after which nothing trains."""
        self.ran_out_of_time = False
        self.journal = Journal()
        self.swept: Collection[str] = ()
        """The keys whose values differ among the cells, which then name them."""
        self._started_at = time.monotonic()
        self._inputs, self._preparer = InputFinder(), Preparer(workers)
        self.forecaster = Forecaster(workers, self._preparer)
        self._remedies = Remedies(self.forecaster, self.cell_for)
        self._cells: dict[object, Cell] = {}
        self._trials: set[Cell] = set()
        self._target_shares: dict[Cell, float] = {}
        self._outcomes: dict[object, Outcome] = {}
        self._running: dict[Cell, _Running] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.executor.close()
        self.forwarder.close()

    @property
    def outcomes(self) -> list[Outcome]:
        """The cells that have a result, in the order of the requests."""
        return [self._outcomes[key] for key in self._cells if key in self._outcomes]

    @property
    def seconds_left(self) -> float:
        return self.budget - (time.monotonic() - self._started_at)

    def check(self, requests: Sequence[Request]) -> None:
        """Find every mistake that can be found before anything trains."""
        self._find_inputs(requests)
        self._prepare([cell for cell in map(self.cell_for, requests) if not cell.finished_result()])

    def plan(self, requests: Sequence[Request]) -> list[int]:
        """Check the requests and predict their memory. Returns the positions of those that still have to run."""
        self._find_inputs(requests)
        first: dict[Cell, int] = {}
        for position, cell in enumerate(map(self.cell_for, requests)):
            first.setdefault(self._cells.setdefault(cell.key, cell), position)
        finished = {cell: result for cell in first if (result := self._checked_result(cell))}
        pending = {position: cell for cell, position in first.items() if cell not in finished}

        self.display.begin(list(self._cells.values()), len(pending))
        prepared = self._prepare(list(pending.values()))
        delivered = {cell.folder() for cell, result in finished.items() if result.mlflow_run_id}
        for output_dir in {cell.output_dir for cell in self._cells.values()}:
            _make_output_dir(output_dir)
            deliver_backlog(output_dir, self.forwarder, but=delivered)
        self._record()
        for warning in disk_warnings(prepared):
            self.display.warn(warning)
        self.display.waiting("Predicting each cell's memory")
        forecasts = self.forecaster.forecasts(list(pending.values()))  # Now, while no step is being timed.
        for cell, forecast in zip(pending.values(), forecasts, strict=True):
            if forecast.steps:  # Cells that share their data were prepared only once, at one length.
                check_length(cell.spec, forecast.steps)
        if too_large := [
            cell for cell in pending.values() if self.shortfall(cell) and not cell.spec.skip_predicted_oom
        ]:
            self.display.will_not_fit(too_large)
        if not self.executor.has_queue:
            self._warn_of_host_memory([cell for cell in pending.values() if not self.shortfall(cell)])
        self._skip(finished)
        return list(pending)

    def _skip(self, finished: dict[Cell, Result]) -> None:
        """Take stored results as outcomes. A cell is locked and read again only if there is something to write."""
        for name in {cell.spec.name for cell in finished}:
            self.forwarder.look_up([result for cell, result in finished.items() if cell.spec.name == name], name)
        for cell, result in finished.items():
            folder = cell.folder()
            is_tidy = result.status == "ok" and not folder.checkpoints.exists()
            if is_tidy and self.forwarder.has(folder, result, cell.spec.name):
                self._outcomes[cell.key] = Outcome(cell, folder, result)
                self.display.ended(cell, result, skipped=True)
            else:
                self._run([cell])

    def run(self, request: Request) -> Result:
        self._check_processes(request)  # A sweeper plugin's cells are not planned.
        cell = self._cell(request)
        _make_output_dir(cell.output_dir)
        self._record()
        self.run_all([request])
        return self._outcomes[cell.key].result

    def end(self) -> None:
        """Record that every cell has had its turn."""
        self._record(has_ended=not self.ran_out_of_time)

    def _record(self, has_ended: bool = False) -> None:
        self.journal.record(self._cells.values(), has_ended)
        self.forwarder.follow(self.journal.records)

    def run_all(self, requests: Sequence[Request]) -> None:
        self._run([cell for cell in dict.fromkeys(map(self._cell, requests)) if cell.key not in self._outcomes])

    def advance(self, requests: Sequence[Request], share: float) -> list[Outcome]:
        """Train each request up to this share of its steps, and pause it there, for a search."""
        cells = [self._cell(request) for request in requests]
        self._target_shares |= dict.fromkeys(cells, share)
        self._run([cells[position] for position in self.plan(requests)])
        return [self._outcomes[cell.key] for cell in cells]

    def amend(self, cell: Cell, **changes: object) -> None:
        """Change fields of a cell's result, unless another sweep has trained the cell further meanwhile."""
        folder, known = (outcome := self._outcomes[cell.key]).folder, outcome.result
        if known == (amended := known.model_copy(update=changes)):
            return
        with suppress(Timeout), cell_lock(cell.output_dir, cell.identity).acquire(blocking=False):
            if folder.result() == known:
                folder.write_result(amended.model_copy(update={"ended_at": time.time()}))
                self._deliver(cell, folder)
        self._trim_paused()

    def run_trial(self, request: Request) -> Outcome:
        """Run a trial as a cell that stays out of the table. One that exceeded `memory_limit` before is not retried."""
        self._trials.add(cell := self.cell_for(request))
        self.display.trial(cell)
        _make_output_dir(cell.output_dir)
        self._check_earlier_result(cell)
        earlier = cell.folder().result()
        if earlier is not None and earlier.status == "oom" and cell.spec.memory_limit and not cell.spec.rerun:
            self._finish(cell, cell.folder(), skipped=True)
        else:
            self._run([cell])
        return self._outcomes[cell.key]

    def cell_for(self, request: Request) -> Cell:
        """Build the cell for a request, but leave it out of this sweep's cells."""
        spec = request.spec
        inputs, device = self._inputs.inputs(spec), self.executor.device_for(spec)
        return Cell(request, inputs, device, self.workers.machine.versions, swept=self.swept)

    def _cell(self, request: Request) -> Cell:
        cell = self.cell_for(request)
        if cell.key not in self._cells:
            self._check_earlier_result(cell)
        return self._cells.setdefault(cell.key, cell)

    def _check_earlier_result(self, cell: Cell) -> None:
        if warning := check_earlier_result(cell, self._preparer):
            self.display.warn(warning)

    def _find_inputs(self, requests: Sequence[Request]) -> None:
        def warm_up() -> None:
            """Import the workers' libraries while the models download, unless the cells will probably be skipped."""
            if requests and ((first := requests[0].spec).rerun or not self.journal.has_ended_before(first.output_dir)):
                self.workers.warm_up()

        self._inputs.find_all([request.spec for request in requests], warm_up, self.display.waiting)
        for request in requests:
            self._check_processes(request)

    def _check_processes(self, request: Request) -> None:
        if not self.executor.has_queue:
            check_processes(request.spec, self.executor.device_for(request.spec))

    def _prepare(self, cells: Sequence[Cell]) -> list[tuple[Cell, Prepared]]:
        self.display.waiting("Loading the libraries and preparing the data")
        if cells:
            self.forwarder.connect()  # MLflow loads while the workers' libraries do.
        prepared = []
        for cell in cells:
            if not cell.why_unsupported:
                prepared.append((cell, self._preparer.prepare(cell)))
                self.display.prepared(*prepared[-1])
        return prepared

    def _reusable_result(self, cell: Cell) -> Result | None:
        """The cell's stored result, if this sweep needs no more training from it."""
        has_reached = cell in self._target_shares and cell.has_reached(self._target_shares[cell])
        return cell.folder().result() if has_reached else cell.finished_result()

    def _checked_result(self, cell: Cell) -> Result | None:
        """`_reusable_result`, once any record of an earlier revision has been checked."""
        if (result := self._reusable_result(cell)) and result.revision >= REVISION:
            return result
        self._check_earlier_result(cell)
        return self._reusable_result(cell)

    def shortfall(self, cell: Cell) -> str | None:
        """Why the cell is predicted not to fit, if it is."""
        forecast, budget = self.forecaster.forecast(cell), MemoryBudget.of(cell.spec, cell.device)
        if forecast.status == "ok" and budget is not None and not budget.holds(forecast.peak):
            return budget.shortfall(forecast.peak)
        return None

    def _warn_of_host_memory(self, cells: Sequence[Cell]) -> None:
        needs = {
            cell: host.side_by_side(min(cell.spec.side_by_side, len(cells)) if cell.spec.ranks == 1 else 1)
            for cell in cells
            if (host := self.forecaster.forecast(cell).host)
        }
        if short := sorted((cell for cell in needs if host_shortfall(needs[cell])), key=needs.__getitem__):
            others = f" So may {len(short) - 1} more of the cells." * (len(short) > 1)
            self.display.warn(
                f"{short[-1].folder().path.name} may be killed. {host_shortfall(needs[short[-1]])}{others}"
            )

    def _run(self, cells: Sequence[Cell]) -> None:
        waiting = list(cells)
        try:
            while waiting or self._running:
                for cell in list(waiting):
                    if self._try_start(cell):
                        waiting.remove(cell)
                    elif not self.executor.has_queue:
                        break
                if waiting or self._running:
                    self._check_budget()
                    self.executor.wait()
                    self._poll()
        except (KeyboardInterrupt, BudgetSpentError):
            if self._running:
                with suppress(OSError):  # A hang-up leaves no terminal to write to.
                    self.display.stopping(self.ran_out_of_time)
                stop_gracefully([running.handle for running in self._running.values()], self.executor.wait)
            raise
        finally:
            with ExitStack() as stack:
                for cell in self._running:
                    stack.callback(self._conclude, cell)

    def _check_budget(self) -> None:
        if self.seconds_left <= 0:
            self.ran_out_of_time = True
            raise BudgetSpentError

    def _try_start(self, cell: Cell) -> bool:
        """Start the cell, or finish it if it needs no training. Returns False if it must wait."""
        is_pending = self._reusable_result(cell) is None
        is_left_out = cell.spec.skip_predicted_oom and is_pending and self.shortfall(cell)
        trains = not cell.why_unsupported and is_pending and not is_left_out
        with ExitStack() as locks:
            if trains and not self.executor.reserve(cell):
                return False
            locks.callback(self.executor.release, cell)
            try:
                locks.enter_context(cell_lock(cell.output_dir, cell.identity).acquire(blocking=False))
                is_free = not is_queued(cell.folder())
            except Timeout:
                is_free = False
            if not is_free:
                self.display.held_elsewhere(cell)
                return False
            if self._reusable_result(cell) is not None:
                self._finish(cell, cell.folder(), skipped=True)
            elif cell.why_unsupported or is_left_out:
                reason = (
                    cell.why_unsupported or f"Not run, as skip_predicted_oom asks. {self._remedies.after_oom(cell)}"
                )
                folder, draft = self._open_folder(cell)
                folder.finish(draft, "unsupported" if cell.why_unsupported else "oom", reason)
                self._finish(cell, folder, skipped=False)
            elif not trains:  # Its result has just gone.
                return False
            else:
                self._start(cell, locks)
        return True

    def _start(self, cell: Cell, locks: ExitStack) -> None:
        self._check_budget()
        peak = self._preparer.prepare(cell).peak_tflops
        folder, draft = self._open_folder(cell)
        try:
            if not self.executor.has_queue:
                self.forwarder.open(folder, cell.spec.name)
            self.display.starting(cell, folder)
            job = cell.job("train", folder.path, peak, self._target_shares.get(cell, 1))
            if host := self.forecaster.forecast(cell).host:
                job.host_bytes = host.peak, host.with_margin
            handle = self.executor.start(cell, job)
        except KeyboardInterrupt:
            folder.finish(draft, "interrupted", "The sweep was interrupted.")
            self._finish(cell, folder, skipped=False)
            raise
        self._running[cell] = _Running(folder, draft, handle, locks.pop_all())

    def _poll(self) -> None:
        for cell, running in list(self._running.items()):
            if running.handle.is_over():
                self._conclude(cell)
                self._trim_paused()
            elif running.handle.has_started:
                self.display.follow(cell, running.folder, self._target_shares.get(cell, 1))
                self.forwarder.forward(running.folder, cell.spec.name, is_here=not self.executor.has_queue)
        self.display.refresh()

    def _conclude(self, cell: Cell) -> None:
        running = self._running.pop(cell)
        with running.locks:
            try:
                running.handle.finalize(running.draft)
                result = running.folder.result()
                if result is not None and result.status == "oom" and cell not in self._trials:
                    advised = f"{result.error} {self._remedies.after_oom(cell)}"
                    running.folder.write_result(result.model_copy(update={"error": advised}))
                elif result is not None and result.status == "interrupted" and self.ran_out_of_time:
                    spent = {"error": "The budget ran out. The same command continues.", "undecided": True}
                    running.folder.write_result(result.model_copy(update=spent))
            finally:
                self._finish(cell, running.folder, skipped=False)

    def _finish(self, cell: Cell, folder: CellFolder, skipped: bool) -> None:
        if (result := folder.result()) is not None and result.status in ("ok", "diverged"):
            folder.drop_checkpoints()
        if (result := self._deliver(cell, folder)) is not None:
            self.display.ended(cell, result, skipped)

    def _deliver(self, cell: Cell, folder: CellFolder) -> Result | None:
        self.forwarder.deliver(folder, cell.spec.name)
        if (result := folder.result()) is not None:
            self._outcomes[cell.key] = Outcome(cell, folder, result)
        return result

    def _trim_paused(self) -> None:
        paused = {each.cell: each.result for each in self.outcomes if each.result.status == "pruned"}
        for warning in trim_paused({cell: result for cell, result in paused.items() if cell not in self._running}):
            self.display.warn(warning)

    def _open_folder(self, cell: Cell) -> tuple[CellFolder, Result]:
        folder = cell.folder()
        earlier = attempt.make_way(folder, self.forwarder, self.display.warn)
        draft = attempt.begin(cell, folder, earlier, self.forecaster.forecast(cell))
        draft.sweep = self.journal.id
        in_this_sweep = {other.identity for other in self._cells.values()}
        if not cell.why_unsupported and (note := take_over_checkpoint(cell, folder, in_this_sweep, self._preparer)):
            draft.note(note)
        folder.write_progress(Progress(draft=draft))
        folder.result_file.unlink(missing_ok=True)
        return folder, draft


def _make_output_dir(output_dir: Path) -> None:
    try:
        (output_dir / ".locks").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"output_dir={output_dir} cannot be written: {error.strerror}.") from error
