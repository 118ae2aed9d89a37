"""Copy a cell's folder into its MLflow run, idempotently."""

import re
import time
from collections.abc import Sequence
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag, ViewType
from mlflow.exceptions import MlflowException

from lexp.results import lines
from lexp.results.folder import CellFolder
from lexp.results.labels import title_of
from lexp.results.lines import Tail
from lexp.results.metrics import STEP_PREFIX
from lexp.results.ranking import criterion_of
from lexp.results.record import Result
from lexp.spec.keys import flat_settings, flatten
from lexp.tracking.store import EXPERIMENT_TAGS

_UID_TAG = "lexp.uid"
# Set last, to the result's end time, so that a delivery cut short is taken up again.
_DELIVERED_TAG = "lexp.delivered"
_IDS_PER_QUERY = 200
_MAX_VALUE_LENGTH = 5000
_PREDICTIONS = "predictions.json"
_PAUSE_PREFIX = "search/"
_RUN_STATUS = {"ok": "FINISHED", "interrupted": "KILLED", "timeout": "KILLED", "pruned": "KILLED"}


def delivered_runs(client: MlflowClient, experiment: str, results: Sequence[Result]) -> set[tuple[str, str]]:
    """Return (run id, delivered end time) of these results' runs, in bulk: single queries are far slower."""
    if (found := client.get_experiment_by_name(experiment)) is None or found.lifecycle_stage != "active":
        return set()
    ids = [repr(run_id) for result in results if (run_id := result.mlflow_run_id) and run_id.isalnum()]
    queries = (
        f"attributes.run_id IN ({', '.join(ids[n : n + _IDS_PER_QUERY])})" for n in range(0, len(ids), _IDS_PER_QUERY)
    )
    runs = (run for query in queries for run in client.search_runs([found.experiment_id], query, ViewType.ALL))
    return {(run.info.run_id, run.data.tags.get(_DELIVERED_TAG, "")) for run in runs}


class Delivery:
    def __init__(self, client: MlflowClient, folder: CellFolder, experiment: str) -> None:
        self.folder = folder
        self._client, self._experiment = client, experiment
        self._run_id: str | None = None
        self._tails = {STEP_PREFIX: Tail(folder.steps_file), "": Tail(folder.series_file)}
        self._last_step: dict[str, int] = {}

    def send_new_lines(self) -> None:
        if self._run_id is None and (record := self.folder.record()):
            self._open(record, self._find(record))
        self._send_lines()

    def complete(self, result: Result) -> str:
        """Send everything that is left, and close the run. Returns its id."""
        if self._run_id is None:
            run = self._find(result)
            if run is not None and run.data.tags.get(_DELIVERED_TAG) == str(result.ended_at):
                if result.mlflow_run_id is None:
                    self.attach_report(run.info.run_id)
                return str(run.info.run_id)
            self._open(result, run)
        client, run_id = self._client, self._run_id
        assert run_id is not None
        self._send_lines()
        ended = int((result.ended_at or time.time()) * 1000)
        # A metric cannot be taken back, so an attempt that may be retried leaves no summary.
        of_ranks = {f"rank/{n}/{name}": value for n, rank in enumerate(result.ranks) for name, value in rank.items()}
        predicted = {f"predicted/{part}_bytes": size for part, size in result.predicted_bytes.items()}
        summary = result.metrics | of_ranks | predicted if result.status == "ok" else {}
        metrics = [Metric(_valid_name(name), value, ended, 0) for name, value in summary.items() if value is not None]
        criterion = criterion_of(result)
        at_pause = _valid_name(_PAUSE_PREFIX + criterion.metric)
        new_pauses = [pause for pause in result.pauses if pause.step > self._last_step.get(at_pause, -1)]
        client.log_batch(
            run_id,
            metrics=metrics + [Metric(at_pause, criterion.at(pause), ended, pause.step) for pause in new_pauses],
            tags=[RunTag(*tag) for tag in _tags(result, finished=True).items()],
        )
        delivered = result.model_copy(update={"mlflow_run_id": run_id})
        client.log_text(run_id, delivered.model_dump_json(indent=2), self.folder.result_file.name)
        for log in self.folder.logs():
            client.log_artifact(run_id, str(log))
        if self.folder.profile.is_dir():
            client.log_artifacts(run_id, str(self.folder.profile), self.folder.profile.name)
        if result.status == "ok":
            self._send_predictions(run_id)
        self.attach_report(run_id)
        client.set_terminated(run_id, _RUN_STATUS.get(result.status, "FAILED"), ended)
        client.set_tag(run_id, _DELIVERED_TAG, str(result.ended_at))
        return run_id

    def attach_report(self, run_id: str) -> None:
        if self.folder.report_file.exists():
            self._client.log_artifact(run_id, str(self.folder.report_file))

    def _send_predictions(self, run_id: str) -> None:
        # log_table appends to a table that is already there.
        rows = lines.read(self.folder.predictions_file)
        if rows and all(found.path != _PREDICTIONS for found in self._client.list_artifacts(run_id)):
            self._client.log_table(run_id, {key: [row[key] for row in rows] for key in rows[0]}, _PREDICTIONS)

    def _experiment_id(self) -> str:
        found = self._client.get_experiment_by_name(self._experiment)
        if found is None:
            try:
                return str(self._client.create_experiment(self._experiment, tags=EXPERIMENT_TAGS))
            except MlflowException:
                if (found := self._client.get_experiment_by_name(self._experiment)) is None:
                    raise
        if found.lifecycle_stage != "active":
            raise MlflowException(f"The experiment '{self._experiment}' is deleted. Restore it, or set name=.")
        return str(found.experiment_id)

    def _find(self, record: Result) -> Any:
        query = f"tags.`{_UID_TAG}` = '{record.uid}'"
        return next(iter(self._client.search_runs([self._experiment_id()], query, ViewType.ALL, 1)), None)

    def _open(self, record: Result, run: Any) -> None:
        client = self._client
        if run is None or run.info.lifecycle_stage != "active":
            started = int((record.started_at or time.time()) * 1000)
            if run is not None:
                started += 1  # So that a search finds this run before the deleted one.
            run = client.create_run(self._experiment_id(), started, {_UID_TAG: record.uid}, title_of(record)[:250])
        run_id = run.info.run_id
        client.update_run(run_id, status="RUNNING")
        # A resumed cell repeats the steps since its checkpoint, which MLflow already has.
        for name in run.data.metrics:
            self._last_step[name] = max(point.step for point in client.get_metric_history(run_id, name))
        client.log_batch(
            run_id,
            params=[Param(k, v) for k, v in _params(record).items() if k not in run.data.params],
            tags=[RunTag(*tag) for tag in _tags(record, finished=False).items()],
        )
        if self.folder.config_file.exists():
            client.log_artifact(run_id, str(self.folder.config_file))
        self._run_id = run_id

    def _send_lines(self) -> None:
        now, points = int(time.time() * 1000), []
        for prefix, tail in self._tails.items():
            for line in tail.new_lines():
                step = line.pop("step")
                for key, value in line.items():
                    name = _valid_name(prefix + key)
                    if value is not None and step > self._last_step.get(name, -1):
                        self._last_step[name] = step
                        points.append(Metric(name, value, now, step))
        if points and self._run_id:
            self._client.log_batch(self._run_id, metrics=points)


def _valid_name(name: str) -> str:
    """Replace the characters that MLflow forbids in a name, and anything that reads as a relative path."""
    parts = [part.strip(".") or "_" for part in re.sub(r"[^\w/.\- :]", "_", name).split("/")]
    return "/".join(parts)[:250]


def _params(record: Result) -> dict[str, str]:
    return {_valid_name(key): str(value)[:_MAX_VALUE_LENGTH] for key, value in flat_settings(record.spec).items()}


def _tags(record: Result, finished: bool) -> dict[str, str]:
    remarks = [*([record.error] if record.error else []), *record.notes]
    found = flatten(record.environment) | {
        "cell": record.cell,
        "status": record.status if finished else "running",
        "error": record.error or "",
        "stopped_at_step": record.stop.step if record.stop else "" if record.pauses else None,
        "timed_for": record.timed_for,
        # Indented, so that Markdown shows the text as it is.
        "mlflow.note.content": "\n".join(f"    {line}" for remark in remarks for line in remark.splitlines()),
    }
    return {_valid_name(key): str(value)[:_MAX_VALUE_LENGTH] for key, value in found.items() if value is not None}
