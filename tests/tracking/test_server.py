"""Against a real MLflow server on loopback, which comes and goes."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import parse_qs

import pytest

from support.ports import free_port, is_listening
from support.project import wait_until

pytestmark = pytest.mark.slow


@contextmanager
def serving(port):
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    options = {"env": os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}, "stderr": subprocess.DEVNULL}
    server = subprocess.Popen([*command, "--backend-store-uri=sqlite:///mlflow.db"], start_new_session=True, **options)

    try:
        wait_until(lambda: is_listening(port))
        yield
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@pytest.mark.exhaustive
def test_training_goes_on_without_the_server_and_is_delivered_later(project, monkeypatch):
    port = free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"http://127.0.0.1:{port}")
    assert "MLflow lacks 1 of the results" in project.succeed("model=tiny steps=3 seed=0").out
    assert project.cell().result["mlflow_run_id"] is None
    assert project.lexp("sync").status == 1

    with serving(port):
        sweep = project.spawn("model=tiny steps=600 seed=1")
        wait_until(lambda: len([run for run in project.runs(uri=uri) if "step/loss" in run.data.metrics]) == 2)
    output, _ = sweep.communicate()
    assert sweep.returncode == 0
    assert "MLflow lacks 1 of the results" in output

    with serving(port):
        project.succeed("sync")
        advice = project.succeed("model=tiny steps=3 seed=0").out.splitlines()[-1]
        search = parse_qs(advice.partition(f"{uri}/#/experiments/1/runs?")[2])["searchFilter"][0]
        assert [run.data.params["seed"] for run in project.mlflow(uri).search_runs(["1"], search)] == ["0"]
        assert [run.info.status for run in project.runs(uri=uri)] == ["FINISHED"] * 2
        for cell in project.cells():
            history = project.mlflow(uri).get_metric_history(cell.result["mlflow_run_id"], "step/loss")
            assert sorted(point.step for point in history) == cell.series("step")
