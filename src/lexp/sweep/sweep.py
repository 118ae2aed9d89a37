"""A sweep's cells: check and plan them, and hand those that have not finished to the runner."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Self

from lexp.cell.cell import Cell
from lexp.cell.inputs import InputFinder
from lexp.cell.prepare import Preparer
from lexp.devices.machine import check_processes
from lexp.display.display import Display
from lexp.plan.changes import Remedies
from lexp.plan.forecaster import Forecaster
from lexp.plan.host import host_shortfall
from lexp.results.record import Result
from lexp.runtime.job import Prepared
from lexp.runtime.workers import Workers
from lexp.spec.limits import check_length
from lexp.spec.schema import Request
from lexp.sweep.backlog import deliver_backlog
from lexp.sweep.disk import disk_warnings
from lexp.sweep.journal import Journal
from lexp.sweep.outdated import check_earlier_result, needs_check
from lexp.sweep.runner import Outcome, Runner
from lexp.tracking.forwarder import Forwarder
from lexp.utils.errors import InputError


class Sweep:
    """A set of cells. `plan` finds what mistakes it can before anything trains; `run` and `run_all` then train."""

    def __init__(self, workers: Workers, display: Display) -> None:
        self.forwarder = Forwarder(display.say)
        self.workers, self.display = workers, display
        self.journal = Journal()
        self.swept: Collection[str] = ()
        """The keys whose values differ among the cells, which then name them."""
        self._inputs, self._preparer = InputFinder(), Preparer(workers)
        self.forecaster = Forecaster(workers, self._preparer)
        self._cells: dict[object, Cell] = {}
        remedies, cells = Remedies(self.forecaster, self.cell_for), self._cells.values()
        self.runner = Runner(
            workers, display, self.forwarder, self.journal, self._preparer, self.forecaster, remedies, cells
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.runner.executor.close()
        self.forwarder.close()

    @property
    def outcomes(self) -> list[Outcome]:
        """The cells that have a result, in the order of the requests."""
        return [self.runner.outcomes[key] for key in self._cells if key in self.runner.outcomes]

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
            cell for cell in pending.values() if self.forecaster.shortfall(cell) and not cell.spec.skip_predicted_oom
        ]:
            self.display.will_not_fit(too_large)
        if not self.runner.executor.has_queue:
            self._warn_of_host_memory([cell for cell in pending.values() if not self.forecaster.shortfall(cell)])
        self.runner.skip(finished)
        return list(pending)

    def run(self, request: Request) -> Result:
        self._check_processes(request)  # A sweeper plugin's cells are not planned.
        cell = self._cell(request)
        _make_output_dir(cell.output_dir)
        self._record()
        self.run_all([request])
        return self.runner.outcomes[cell.key].result

    def end(self) -> None:
        """Record that every cell has had its turn."""
        self._record(has_ended=not self.runner.ran_out_of_time)

    def _record(self, has_ended: bool = False) -> None:
        self.journal.record(self._cells.values(), has_ended)
        self.forwarder.follow(self.journal.records)

    def run_all(self, requests: Sequence[Request]) -> None:
        self.runner.run(
            [cell for cell in dict.fromkeys(map(self._cell, requests)) if cell.key not in self.runner.outcomes]
        )

    def advance(self, requests: Sequence[Request], share: float) -> list[Outcome]:
        """Train each request up to this share of its steps, and pause it there, for a search."""
        cells = [self._cell(request) for request in requests]
        self.runner.target_shares |= dict.fromkeys(cells, share)
        self.runner.run([cells[position] for position in self.plan(requests)])
        return [self.runner.outcomes[cell.key] for cell in cells]

    def run_trial(self, request: Request) -> Outcome:
        """Run a trial as a cell that stays out of the table."""
        self.display.trial(cell := self.cell_for(request))
        _make_output_dir(cell.output_dir)
        self._check_earlier_result(cell)
        return self.runner.run_trial(cell)

    def cell_for(self, request: Request) -> Cell:
        """Build the cell for a request, but leave it out of this sweep's cells."""
        spec = request.spec
        inputs, device = self._inputs.inputs(spec), self.runner.executor.device_for(spec)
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
        if not self.runner.executor.has_queue:
            check_processes(request.spec, self.runner.executor.device_for(request.spec))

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

    def _checked_result(self, cell: Cell) -> Result | None:
        """The result that will do for the cell, once any record of an earlier revision has been checked."""
        if (result := self.runner.reusable_result(cell)) and not needs_check(result):
            return result
        self._check_earlier_result(cell)
        return self.runner.reusable_result(cell)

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


def _make_output_dir(output_dir: Path) -> None:
    try:
        (output_dir / ".locks").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"output_dir={output_dir} cannot be written: {error.strerror}.") from error
