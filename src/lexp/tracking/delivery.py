"""Copy a cell's folder into its MLflow run, idempotently."""

import json
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run, RunTag, ViewType

from lexp.results import lines
from lexp.results.folder import CellFolder
from lexp.results.labels import title_of
from lexp.results.lines import Tail
from lexp.results.metrics import STEP_PREFIX
from lexp.results.ranking import criterion_of
from lexp.results.record import DataUse, Result
from lexp.spec.keys import flat_settings
from lexp.tracking.delivered import Delivered
from lexp.tracking.series import Point, ThinnedSeries, bucket_width
from lexp.tracking.tags import DELIVERED_TAG, MAX_VALUE_LENGTH, UID_TAG, own_tags, valid_name, with_earlier_sweeps

_LINES_AT_ONCE = 1000
_PREDICTIONS = "predictions.json"
_PAUSE_PREFIX = "search/"
_RUN_STATUS = {"ok": "FINISHED", "interrupted": "KILLED", "timeout": "KILLED", "pruned": "KILLED"}


class Delivery:
    def __init__(self, client: MlflowClient, folder: CellFolder, experiment_id: str) -> None:
        self.folder = folder
        self.run_id: str | None = None
        """None until the run is open."""
        self._client, self._experiment_id = client, experiment_id
        self._files = {STEP_PREFIX: folder.steps_file, "": folder.series_file}
        self._tails = {prefix: Tail(file) for prefix, file in self._files.items()}
        self._labels: Mapping[str, str] = {}
        self._first_steps: dict[str, int] = {}
        self._width = 1
        self._sent_up_to: dict[str, int] = {}
        self._series: dict[str, ThinnedSeries] = {}

    def open(self, record: Result, labels: Mapping[str, str]) -> None:
        self._open(record, labels, self._find(record))

    def complete(self, result: Result, labels: Mapping[str, str], on_progress: Callable[[int, int], None]) -> str:
        """Send everything that is left, and close the run. Returns its id."""
        if self.run_id is None:
            run = self._find(result)
            if run is not None and Delivered.to(run).has(result):
                self._repair(run, result, labels)
                return str(run.info.run_id)
            self._open(result, labels, run)
        client, run_id = self._client, self.run_id
        assert run_id is not None
        self.send_new_lines(on_progress)
        self._send_points({name: series.end() for name, series in self._series.items()})
        ended = int((result.ended_at or time.time()) * 1000)
        # A metric cannot be taken back, so an attempt that may be retried leaves no summary.
        of_ranks = {f"rank/{n}/{name}": value for n, rank in enumerate(result.ranks) for name, value in rank.items()}
        predicted = {f"predicted/{part}_bytes": size for part, size in result.predicted_bytes.items()}
        summary = result.metrics | of_ranks | predicted if result.status == "ok" else {}
        metrics = [Metric(valid_name(name), value, ended, 0) for name, value in summary.items() if value is not None]
        criterion = criterion_of(result)
        at_pause = valid_name(_PAUSE_PREFIX + criterion.metric)
        new_pauses = [pause for pause in result.pauses if pause.step > self._sent_up_to.get(at_pause, -1)]
        client.log_batch(
            run_id,
            metrics=metrics + [Metric(at_pause, criterion.at(pause), ended, pause.step) for pause in new_pauses],
            tags=_as_tags(own_tags(result, finished=True)),
        )
        if labels != self._labels:
            self.relabel(client.get_run(run_id), labels)
        self._send_artifacts(run_id, result)
        client.set_terminated(run_id, _RUN_STATUS.get(result.status, "FAILED"), ended)
        client.set_tag(run_id, DELIVERED_TAG, str(result.ended_at))
        return run_id

    def relabel(self, run: Run, labels: Mapping[str, str]) -> None:
        self._client.log_batch(run.info.run_id, tags=_as_tags(self._merged(labels, run)))

    def _merged(self, labels: Mapping[str, str], run: Run) -> Mapping[str, str]:
        """A run stays in its sweeps, unless a rerun has taken its place."""
        return labels if self.folder.is_set_aside else with_earlier_sweeps(labels, run.data.tags)

    def attach_report(self, run_id: str) -> None:
        if self.folder.report_file.exists():
            self._client.log_artifact(run_id, str(self.folder.report_file))

    def send_new_lines(self, on_progress: Callable[[int, int], None]) -> None:
        """Send what the folder's series have gained, thinned. `on_progress` gets the step reached and the last."""
        progress, trained = self.folder.progress(), lines.last_step(self.folder.steps_file)
        for prefix, tail in self._tails.items():
            latest = max(trained, lines.last_step(self._files[prefix]))
            for chunk in tail.chunks(_LINES_AT_ONCE):
                reached = chunk[-1]["step"]
                first = self._first_steps.setdefault(prefix, chunk[0]["step"])
                self._width = bucket_width(first, latest, progress.steps if progress else None)
                self._send_points(self._thinned(chunk, prefix))
                on_progress(reached, max(latest, reached))
        # A held-out loss would otherwise wait for the next one.
        self._send_points({name: each.close_before(trained, self._width) for name, each in self._series.items()})

    def _thinned(self, chunk: list[lines.Line], prefix: str) -> dict[str, list[Point]]:
        kept: dict[str, list[Point]] = {}
        for line in chunk:
            step = line.pop("step")
            for key, value in line.items():
                if (name := valid_name(prefix + key)) not in self._series:
                    self._series[name] = ThinnedSeries(self._sent_up_to.get(name))
                if value is not None and (points := self._series[name].add(step, value, self._width)):
                    kept.setdefault(name, []).extend(points)
        return kept

    def _send_points(self, series: Mapping[str, list[Point]]) -> None:
        now = int(time.time() * 1000)
        metrics = [Metric(name, value, now, step) for name, points in series.items() for step, value in points]
        if metrics and self.run_id:
            self._client.log_batch(self.run_id, metrics=metrics)

    def _repair(self, run: Run, result: Result, labels: Mapping[str, str]) -> None:
        """Bring a delivered run up to date. Its artifacts are stored apart from it, and may have been lost."""
        if not (delivered := Delivered.to(run)).is_active:
            return
        if delivered.needs(labels, result):
            self.relabel(run, labels)
        wanted = {path.name for path in (self.folder.result_file, *self._files_to_attach())}
        wanted |= {_PREDICTIONS} if self._has_predictions(result) else set()
        if wanted - {found.path for found in self._client.list_artifacts(run.info.run_id)}:
            self._send_artifacts(run.info.run_id, result)
        elif result.mlflow_run_id is None:  # As after a report that failed to upload.
            self.attach_report(run.info.run_id)

    def _files_to_attach(self) -> list[Path]:
        folder = self.folder
        files = [folder.config_file, *folder.logs(), folder.report_file]
        return [file for file in files if file.exists()] + [folder.profile] * any(folder.profile.glob("*"))

    def _has_predictions(self, result: Result) -> bool:
        file = self.folder.predictions_file
        return result.status == "ok" and file.exists() and file.stat().st_size > 0

    def _send_artifacts(self, run_id: str, result: Result) -> None:
        client, delivered = self._client, result.model_copy(update={"mlflow_run_id": run_id})
        client.log_text(run_id, delivered.model_dump_json(indent=2), self.folder.result_file.name)
        for path in self._files_to_attach():
            if path.is_dir():
                client.log_artifacts(run_id, str(path), path.name)
            else:
                client.log_artifact(run_id, str(path))
        # log_table appends to a table that is already there.
        rows = lines.read(self.folder.predictions_file) if self._has_predictions(result) else []
        if rows and all(found.path != _PREDICTIONS for found in client.list_artifacts(run_id)):
            client.log_table(run_id, {key: [row[key] for row in rows] for key in rows[0]}, _PREDICTIONS)

    def _find(self, record: Result) -> Run | None:
        query = f"tags.`{UID_TAG}` = '{record.uid}'"
        return next(iter(self._client.search_runs([self._experiment_id], query, ViewType.ALL, 1)), None)

    def _open(self, record: Result, labels: Mapping[str, str], run: Run | None) -> None:
        client = self._client
        if run is None or run.info.lifecycle_stage != "active":
            started = int((record.started_at or time.time()) * 1000)
            if run is not None:
                started += 1  # So that a search finds this run before the deleted one.
            run = client.create_run(self._experiment_id, started, {UID_TAG: record.uid}, title_of(record)[:250])
        run_id = run.info.run_id
        client.update_run(run_id, status="RUNNING")
        self._sent_up_to = {latest.key: latest.step for latest in run.data.to_proto().metrics}
        client.log_batch(
            run_id,
            params=[Param(k, v) for k, v in _params(record).items() if k not in run.data.params],
            tags=_as_tags({**self._merged(labels, run), **own_tags(record, finished=False)}),
        )
        if record.datasets and not (run.inputs and run.inputs.dataset_inputs):
            client.log_inputs(run_id, list(map(_as_input, record.datasets)))
        if self.folder.config_file.exists():
            client.log_artifact(run_id, str(self.folder.config_file))
        self.run_id, self._labels = run_id, labels


def _as_tags(tags: Mapping[str, str]) -> list[RunTag]:
    return [RunTag(*tag) for tag in tags.items()]


def _as_input(use: DataUse) -> DatasetInput:
    dataset = Dataset(use.name[-500:], use.digest, use.source_type, json.dumps(use.source))
    return DatasetInput(dataset, [InputTag("mlflow.data.context", use.context)])


def _params(record: Result) -> dict[str, str]:
    return {valid_name(key): str(value)[:MAX_VALUE_LENGTH] for key, value in flat_settings(record.spec).items()}
