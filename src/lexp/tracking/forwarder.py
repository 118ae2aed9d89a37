"""Deliver to MLflow on a background thread. Training goes on whether or not MLflow answers."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from lexp.results.folder import CellFolder
from lexp.results.record import Result
from lexp.results.sweeps import SweepRecord
from lexp.tracking.delivered import Delivered, ask_client, has_artifact, read_sqlite
from lexp.tracking.store import connect, explain, sqlite_file, tracking_uri
from lexp.tracking.system_metrics import SystemMetrics
from lexp.tracking.tags import Labeller

if TYPE_CHECKING:
    from mlflow.entities import Experiment

    from lexp.tracking.delivery import Delivery
    from lexp.tracking.experiments import Experiments

Returned = TypeVar("Returned")

_FORWARD_EVERY_SEC = 5
_RETRY_AFTER_SEC = 60
_PROGRESS_EVERY_SEC = 3


class Forwarder:
    def __init__(self, say: Callable[[str], None] = lambda _: None) -> None:
        """`say` shows progress and warnings, each once."""
        self.uri = tracking_uri()
        self.problem: str | None = None
        """Why the latest call failed."""
        self.undelivered: set[CellFolder] = set()
        self.passed_over: Counter[str] = Counter()
        """How many results `catch_up` has left out of each deleted experiment."""
        self.sweep: Mapping[Path, SweepRecord] = {}
        """The running sweep's record in each of its output folders."""
        self._say, self._database = cache(say), sqlite_file(self.uri)
        self._labeller = Labeller(self._warn)
        self._system_metrics = SystemMetrics(self.uri, self._warn)
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="mlflow")
        self._pending: dict[CellFolder, Future[None]] = {}
        self._experiments: Experiments | None = None
        self._deliveries: dict[CellFolder, Delivery] = {}
        self._next_forward: dict[CellFolder, float] = {}
        self._next_try = 0.0
        self._next_progress: float | None = None
        self._delivered: dict[str, dict[str, Delivered]] = {}
        self._is_closed = False

    def connect(self) -> None:
        """Start importing MLflow and opening its store, without waiting."""
        self._thread.submit(self._attempt, self._connected)

    def follow(self, sweep: Mapping[Path, SweepRecord]) -> None:
        """Take the running sweep's records as they now are, to label its cells' runs."""
        self.sweep = dict(sweep)
        for output_dir, record in sweep.items():
            self._labeller.update(output_dir, record)

    def experiment(self, name: str) -> "Experiment | None":
        """The experiment, if a run has gone to it. This asks the store nothing."""
        return self._experiments.known.get(name) if self._experiments else None

    def open(self, folder: CellFolder, experiment: str) -> None:
        """Open the run of a cell that is about to train on this machine: doing so later would disturb its steps."""
        self._send_new_lines(folder, experiment, is_here=True).result()

    def forward(self, folder: CellFolder, experiment: str, is_here: bool = True) -> None:
        """Send a running cell's new lines, in the background and in batches."""
        pending = self._pending.get(folder)
        if time.monotonic() >= self._next_forward.get(folder, 0) and (pending is None or pending.done()):
            self._pending[folder] = self._send_new_lines(folder, experiment, is_here)

    def _send_new_lines(self, folder: CellFolder, experiment: str, is_here: bool) -> Future[None]:
        self._next_forward[folder] = time.monotonic() + _FORWARD_EVERY_SEC
        record = None if folder in self._deliveries else folder.record()
        labels = self._labeller.labels(folder, record, experiment) if record else {}

        def send() -> None:
            if record and folder not in self._deliveries:
                delivery = self._new_delivery(folder, experiment)
                delivery.open(record, labels)
                self._deliveries[folder] = delivery
                self._system_metrics.start(folder, str(delivery.run_id), is_here)
            if folder in self._deliveries:
                self._deliveries[folder].send_new_lines(lambda *_: self._stop_if_closed())

        return self._thread.submit(self._attempt, send)

    def look_up(self, results: Sequence[Result], experiment: str) -> None:
        """Find in bulk which results MLflow already has, for `has` and `deliver`."""
        run_ids = [result.mlflow_run_id for result in results if result.mlflow_run_id]

        def ask() -> dict[str, Delivered]:
            if self._database:
                return read_sqlite(self._database, experiment, run_ids)
            experiments = self._connected()
            return ask_client(experiments.client, experiments.active_id(experiment), run_ids)

        self._delivered[experiment] = self._call(ask) or {}

    def has(self, folder: CellFolder, result: Result, experiment: str) -> bool:
        """Whether `look_up` found the cell's run, and there is nothing to send to it."""
        run = self._run_of(result, experiment)
        return run is not None and not run.needs(self._labeller.labels(folder, result, experiment), result)

    def _run_of(self, result: Result, experiment: str) -> Delivered | None:
        """The run that `look_up` found, if it holds this very result."""
        run = self._delivered.get(experiment, {}).get(result.mlflow_run_id or "")
        return run if run and run.has(result) else None

    def deliver(self, folder: CellFolder, experiment: str) -> bool:
        """Complete a finished cell's run, and only then store the run's id in its result."""
        result = folder.result()
        self._next_progress = None
        return result is not None and self._deliver(folder, result, [experiment])

    def catch_up(self, folder: CellFolder) -> bool:
        """Deliver a cell under every name that a sweep has given it, but for experiments that were deleted since."""
        if (result := folder.result()) is None:
            return False
        names = self._labeller.experiments(folder, result)
        deleted = self._call(lambda: list(filter(self._connected().is_deleted, names)))
        if deleted is None:
            self.undelivered.add(folder)
            return False
        self.passed_over.update(deleted)
        return deleted != names and self._deliver(folder, result, [name for name in names if name not in deleted])

    def start_anew(self, experiment: str) -> None:
        """Replace the experiment if it is deleted, so that `catch_up` does not pass it over."""
        self._call(lambda: self._connected().active_id(experiment))

    def _deliver(self, folder: CellFolder, result: Result, experiments: Sequence[str]) -> bool:
        run_ids = [self._complete(folder, result, experiment) for experiment in experiments]
        if None in run_ids:
            self.undelivered.add(folder)
            return False
        self.undelivered.discard(folder)
        if result.mlflow_run_id not in run_ids:
            folder.write_result(result.model_copy(update={"mlflow_run_id": run_ids[0]}))
        return True

    def _complete(self, folder: CellFolder, result: Result, experiment: str) -> str | None:
        """Bring the cell's run in one experiment up to date, and return its id."""
        labels, run_id = self._labeller.labels(folder, result, experiment), result.mlflow_run_id or ""

        def relabel() -> str:
            self._new_delivery(folder, experiment).relabel(self._connected().client.get_run(run_id), labels)
            return run_id

        def complete() -> str:
            delivery = self._deliveries.pop(folder, None) or self._new_delivery(folder, experiment)
            return delivery.complete(result, labels, partial(self._show_steps, folder))

        if run := self._run_of(result, experiment):
            return self._call(relabel) if run.needs(labels, result) else run_id
        self._pending.pop(folder, None)
        was_running = self._next_forward.pop(folder, None) is not None
        self._thread.submit(self._system_metrics.stop, folder)
        # A run that was open may have been deleted meanwhile, with its experiment. A second try starts afresh.
        return self._call(complete) or (self._call(complete) if was_running else None)

    def attach_report(self, folder: CellFolder, experiment: str) -> None:
        """Upload the cell's report. On failure its result loses the run's id, so that it is delivered again."""
        result = folder.result()
        if result is None or (run_id := result.mlflow_run_id) is None:
            return

        def attach() -> bool:
            if not (self._database and has_artifact(self._database, run_id, folder.report_file)):
                self._new_delivery(folder, experiment).attach_report(run_id)
            return True

        if not self._call(attach):
            self.undelivered.add(folder)
            folder.write_result(result.model_copy(update={"mlflow_run_id": None}))

    def close(self) -> None:
        self._is_closed = True
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _stop_if_closed(self) -> None:
        """Python waits for this thread at exit, so after Ctrl-C a long delivery must give up. It resumes later."""
        if self._is_closed:
            raise CancelledError

    def _show_steps(self, folder: CellFolder, step: int, last: int) -> None:
        self._stop_if_closed()
        self.show_progress(f"Sending {folder.path.name} to MLflow: step {step:,} of {last:,}")

    def show_progress(self, text: str) -> None:
        """Say how far a delivery has come, once it has taken a few seconds and every few seconds from then."""
        now = time.monotonic()
        if self._next_progress is None:
            self._next_progress = now + _PROGRESS_EVERY_SEC
        if now >= self._next_progress:
            self._next_progress = now + _PROGRESS_EVERY_SEC
            self._say(text)

    def _warn(self, warning: str) -> None:
        self._say(f"Warning: {warning}")

    def _call(self, call: Callable[[], Returned]) -> Returned | None:
        return self._thread.submit(self._attempt, call).result()

    def _attempt(self, call: Callable[[], Returned]) -> Returned | None:
        if time.monotonic() < self._next_try:
            return None
        started = time.monotonic()
        try:
            return call()
        except Exception as error:
            # What reached the store is unknown, so the next delivery asks it afresh.
            self._deliveries, self.problem = {}, explain(error, self.uri)
            if self._experiments:
                self._experiments.known.clear()
            # A quick refusal costs nothing to try again. A server that hangs is left alone for a while.
            if time.monotonic() - started > _FORWARD_EVERY_SEC:
                self._next_try = time.monotonic() + _RETRY_AFTER_SEC
            return None

    def _connected(self) -> "Experiments":
        if self._experiments is None:
            client = connect(self.uri)
            from lexp.tracking.experiments import Experiments

            self._experiments = Experiments(client, self._say)
        return self._experiments

    def _new_delivery(self, folder: CellFolder, experiment: str) -> "Delivery":
        experiments = self._connected()
        from lexp.tracking.delivery import Delivery

        return Delivery(experiments.client, folder, experiments.active_id(experiment))
