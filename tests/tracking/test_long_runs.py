"""Thinning of long series."""

import json
import math
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lexp.results import lines
from lexp.results.folder import CellFolder
from lexp.results.record import Progress
from lexp.tracking import forwarder as forwarding
from lexp.tracking.series import ThinnedSeries, bucket_width

STEPS, SPIKES = 10_000, {4_321: 90.0, 4_322: -7.0, 9_998: 50.0}


def line_at(step):
    return {"step": step, "loss": SPIKES.get(step, 2 + math.sin(step))}


def assert_thinned(project, at_most):
    (run,) = project.runs("long")
    history = [(p.step, p.value) for p in project.mlflow().get_metric_history(run.info.run_id, "step/loss")]
    assert 1000 < len(history) == len(dict(history)) <= at_most
    assert all(value == line_at(step)["loss"] for step, value in history)
    assert {1, STEPS, *SPIKES} <= dict(history).keys()
    assert (run.info.status, run.data.metrics["step/loss"]) == ("FINISHED", line_at(STEPS)["loss"])


@pytest.fixture
def cell(project):
    """A finished cell that MLflow has yet to see."""
    project.succeed("model=tiny steps=2 data.eval_size=2")
    folder = CellFolder(project.cell().path)
    for record in project.path.glob("multirun/.sweeps/*"):
        record.unlink()
    result = folder.result()
    folder.write_result(result.model_copy(update={"spec": result.spec | {"name": "long"}, "mlflow_run_id": None}))
    folder.steps_file.unlink()
    folder.series_file.unlink()
    return folder


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=60), st.integers(1, 9))
def test_every_dropped_point_lies_between_two_kept_ones_nearby(values, width):
    series = ThinnedSeries()
    kept = [point for step, value in enumerate(values) for point in series.add(step, value, width)] + series.end()
    steps = [step for step, _ in kept]
    assert steps == sorted(set(steps))
    assert (steps[0], steps[-1]) == (0, len(values) - 1)
    assert len(kept) <= 2 * math.ceil(len(values) / width) + 2
    for step, value in enumerate(values):
        nearby = [each for at, each in kept if abs(at - step) < width]
        assert min(nearby) <= value <= max(nearby)


def test_short_series_stay_whole_whatever_was_planned_or_came_before():
    assert bucket_width(1, 2000, 10**6) == bucket_width(100_001, 102_000, None) == 2
    assert bucket_width(1, 9000, 50_000) == bucket_width(1, 50_000, None) == 50


def test_a_late_delivery_is_thinned_shows_progress_and_resumes_when_cut_short(project, cell, monkeypatch):
    from mlflow import MlflowClient

    lines.append(cell.steps_file, *map(line_at, range(1, STEPS + 1)))
    calls, log_batch = iter(range(5)), MlflowClient.log_batch

    def failing(*arguments, **options):
        if next(calls, None) is None:
            raise ConnectionError("cut short")
        return log_batch(*arguments, **options)

    with patch.object(MlflowClient, "log_batch", failing):
        assert project.lexp("sync").status == 1
    assert project.runs("long")[0].info.status == "RUNNING"
    monkeypatch.setattr(forwarding, "_PROGRESS_EVERY_SEC", 0)
    assert "to MLflow: step 7,000 of 10,000" in project.succeed("sync").err
    assert_thinned(project, at_most=2010)
    assert [json.loads(line)["step"] for line in cell.steps_file.read_text().splitlines()] == list(range(1, STEPS + 1))


def test_a_running_cell_is_thinned_too_and_its_held_out_loss_does_not_wait(project, cell):
    result, forwarder = cell.result(), forwarding.Forwarder()
    cell.result_file.unlink()
    cell.write_progress(Progress(draft=result, steps=STEPS))
    for start in range(1, STEPS, 500):
        lines.append(cell.steps_file, *map(line_at, range(start, start + 500)))
        lines.append(cell.series_file, {"step": start + 249, "eval/loss": start})
        forwarder.open(cell, "long")
    assert project.runs("long")[0].data.metrics["eval/loss"] == start
    cell.write_result(result)
    assert forwarder.deliver(cell, "long")
    assert_thinned(project, at_most=3610)
    assert len(project.mlflow().get_metric_history(cell.result().mlflow_run_id, "eval/loss")) == 20
