"""Start cells through an executor, each under its lock, watch them, and deliver their results."""

import math
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from filelock import Timeout

from lexp.cell.cell import Cell
from lexp.cell.prepare import Preparer
from lexp.display.display import Display
from lexp.plan.changes import Remedies
from lexp.plan.forecaster import Forecaster
from lexp.results.folder import CellFolder, cell_lock
from lexp.results.record import Progress, Result
from lexp.runtime.supervisor import JobHandle, stop_gracefully
from lexp.runtime.workers import Workers
from lexp.sweep import attempt
from lexp.sweep.disk import trim_paused
from lexp.sweep.executors.base import Executor
from lexp.sweep.executors.local import LocalExecutor
from lexp.sweep.executors.slurm_queue import is_queued
from lexp.sweep.handover import take_over_checkpoint
from lexp.sweep.journal import Journal
from lexp.tracking.forwarder import Forwarder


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


class Runner:
    """Runs cells until they end or the budget does. One whose stored result will do is skipped."""

    def __init__(
        self,
        workers: Workers,
        display: Display,
        forwarder: Forwarder,
        journal: Journal,
        preparer: Preparer,
        forecaster: Forecaster,
        remedies: Remedies,
        cells: Collection[Cell],
    ) -> None:
        """`cells` is a live view of the sweep's."""
        self._display, self._forwarder, self._journal = display, forwarder, journal
        self._preparer, self._forecaster, self._remedies, self._cells = preparer, forecaster, remedies, cells
        self.executor: Executor = LocalExecutor(workers, display)
        """It may be replaced before the sweep is planned."""
        self.budget = math.inf
        """Seconds from the sweep's start, after which nothing trains."""
        self.ran_out_of_time = False
        self.outcomes: dict[object, Outcome] = {}
        """By each cell's key."""
        self._trials: set[Cell] = set()
        self.target_shares: dict[Cell, float] = {}
        """The share of its steps at which each cell of a search pauses."""
        self._started_at = time.monotonic()
        self._running: dict[Cell, _Running] = {}

    @property
    def seconds_left(self) -> float:
        return self.budget - (time.monotonic() - self._started_at)

    def reusable_result(self, cell: Cell) -> Result | None:
        """The cell's stored result, if this sweep needs no more training from it."""
        has_reached = cell in self.target_shares and cell.has_reached(self.target_shares[cell])
        return cell.folder().result() if has_reached else cell.finished_result()

    def run(self, cells: Sequence[Cell]) -> None:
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
                    self._display.stopping(self.ran_out_of_time)
                stop_gracefully([running.handle for running in self._running.values()], self.executor.wait)
            raise
        finally:
            with ExitStack() as stack:
                for cell in self._running:
                    stack.callback(self._conclude, cell)

    def skip(self, finished: dict[Cell, Result]) -> None:
        """Take stored results as outcomes. A cell is locked and read again only if there is something to write."""
        for name in {cell.spec.name for cell in finished}:
            self._forwarder.look_up([result for cell, result in finished.items() if cell.spec.name == name], name)
        for cell, result in finished.items():
            folder = cell.folder()
            is_tidy = result.status == "ok" and not folder.checkpoints.exists()
            if is_tidy and self._forwarder.has(folder, result, cell.spec.name):
                self.outcomes[cell.key] = Outcome(cell, folder, result)
                self._display.ended(cell, result, skipped=True)
            else:
                self.run([cell])

    def amend(self, cell: Cell, **changes: object) -> None:
        """Change fields of a cell's result, unless another sweep has trained the cell further meanwhile."""
        folder, known = (outcome := self.outcomes[cell.key]).folder, outcome.result
        if known == (amended := known.model_copy(update=changes)):
            return
        with suppress(Timeout), cell_lock(cell.output_dir, cell.identity).acquire(blocking=False):
            if folder.result() == known:
                folder.write_result(amended.model_copy(update={"ended_at": time.time()}))
                self._deliver(cell, folder)
        self._trim_paused()

    def run_trial(self, cell: Cell) -> Outcome:
        """A trial that exceeded `memory_limit` before is not retried."""
        self._trials.add(cell)
        earlier = cell.folder().result()
        if earlier is not None and earlier.status == "oom" and cell.spec.memory_limit and not cell.spec.rerun:
            self._finish(cell, cell.folder(), skipped=True)
        else:
            self.run([cell])
        return self.outcomes[cell.key]

    def _check_budget(self) -> None:
        if self.seconds_left <= 0:
            self.ran_out_of_time = True
            raise BudgetSpentError

    def _try_start(self, cell: Cell) -> bool:
        """Start the cell, or finish it if it needs no training. Returns False if it must wait."""
        is_pending = self.reusable_result(cell) is None
        is_left_out = cell.spec.skip_predicted_oom and is_pending and self._forecaster.shortfall(cell)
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
                self._display.held_elsewhere(cell)
                return False
            if self.reusable_result(cell) is not None:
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
                self._forwarder.open(folder, cell.spec.name)
            self._display.starting(cell, folder)
            job = cell.job("train", folder.path, peak, self.target_shares.get(cell, 1))
            if host := self._forecaster.forecast(cell).host:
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
                self._display.follow(cell, running.folder, self.target_shares.get(cell, 1))
                self._forwarder.forward(running.folder, cell.spec.name, is_here=not self.executor.has_queue)
        self._display.refresh()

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
            self._display.ended(cell, result, skipped)

    def _deliver(self, cell: Cell, folder: CellFolder) -> Result | None:
        self._forwarder.deliver(folder, cell.spec.name)
        if (result := folder.result()) is not None:
            self.outcomes[cell.key] = Outcome(cell, folder, result)
        return result

    def _trim_paused(self) -> None:
        ended = [self.outcomes[cell.key] for cell in self._cells if cell.key in self.outcomes]
        paused = {each.cell: each.result for each in ended if each.result.status == "pruned"}
        for warning in trim_paused({cell: result for cell, result in paused.items() if cell not in self._running}):
            self._display.warn(warning)

    def _open_folder(self, cell: Cell) -> tuple[CellFolder, Result]:
        folder = cell.folder()
        earlier = attempt.make_way(folder, self._forwarder, self._display.warn)
        draft = attempt.begin(cell, folder, earlier, self._forecaster.forecast(cell))
        draft.sweep = self._journal.id
        in_this_sweep = {other.identity for other in self._cells}
        if not cell.why_unsupported and (note := take_over_checkpoint(cell, folder, in_this_sweep, self._preparer)):
            draft.note(note)
        folder.write_progress(Progress(draft=draft))
        folder.result_file.unlink(missing_ok=True)
        return folder, draft
