"""A store that was moved, locked, damaged or deleted, in part or whole."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from mlflow.tracking._tracking_service.utils import _artifact_repos_cache

from support.project import Project, wait_until

SHORT = "model=tiny steps=2 data.eval_size=2"


def artifacts(run):
    return {file.name: file.read_bytes() for file in Path(run.info.artifact_uri).iterdir()}


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_a_moved_or_copied_project_keeps_its_artifacts_with_it(project, workers, monkeypatch, empty_store, relocate):
    old, new = (Project(project.path / name, workers) for name in ("old", "new é"))
    old.path.mkdir()
    shutil.copy(empty_store, old.path)
    monkeypatch.chdir(old.path)
    old.succeed(f"{SHORT} seed=0")
    before = artifacts(old.runs()[0])
    relocate(old.path, new.path)
    left_behind = sorted(old.path.rglob("*"))
    monkeypatch.chdir(new.path)
    _artifact_repos_cache.clear()  # As in a new process.
    new.succeed(f"-m {SHORT} seed=0,1")
    assert sorted(old.path.rglob("*")) == left_behind
    for run in new.runs():
        assert Path(run.info.artifact_uri).is_relative_to(new.path)
        assert Path(run.data.tags["folder"]).parent == new.path / "multirun"
    assert artifacts(new.runs()[-1]).items() >= before.items()


@pytest.mark.parametrize("is_mounted", [True, False])
def test_artifacts_that_another_folder_keeps_are_left_there(project, is_mounted):
    client = project.mlflow()
    elsewhere = project.path / "elsewhere" / "mlruns" / "1"
    if is_mounted:
        elsewhere.mkdir(parents=True)
    theirs = client.create_experiment("theirs", str(elsewhere))
    project.succeed(SHORT)
    assert (theirs, client.get_experiment(theirs).artifact_location) == ("1", str(elsewhere))


def test_sync_sends_lost_artifacts_again(project):
    project.succeed(f"-m {SHORT} seed=0,1 scorer=exact_match generation.max_new_tokens=2")
    before = [artifacts(run) for run in project.runs()]
    assert {"report.html", "predictions.json", "result.json"} <= before[0].keys() | before[1].keys()
    shutil.rmtree(project.path / "mlruns")
    project.succeed("sync")
    assert [artifacts(run) for run in project.runs()] == before


def test_a_deleted_experiment_stays_deleted_until_a_sweep_asks_for_its_name(project):
    client = project.mlflow()
    project.succeed(f"{SHORT} name=gone")
    client.delete_experiment(deleted := client.get_experiment_by_name("gone").experiment_id)
    result_file = project.cell().path / "result.json"
    result_file.write_text(result_file.read_text().replace(f'"{project.cell().result["mlflow_run_id"]}"', "null"))

    other = project.succeed(f"{SHORT} seed=1 name=other")
    assert "deleted" not in other.out + other.err
    assert "'gone' is deleted, so its 1 result is left out" in project.succeed("sync").out
    assert "'gone' was deleted, so it starts anew" in project.succeed(f"-m {SHORT} seed=0,2 name=gone").err
    assert [run.info.status for run in project.runs("gone")] == ["FINISHED"] * 2
    assert client.get_experiment(deleted).lifecycle_stage == "deleted"
    assert client.search_runs([deleted]) == []
    again = project.succeed(f"{SHORT} name=gone")
    assert "deleted" not in again.out + again.err


@pytest.mark.sampled(1)
@pytest.mark.parametrize("command", ["ui", "sync"])
def test_a_damaged_store_gives_one_line(project, command):
    project.succeed(SHORT)
    (project.path / "mlflow.db").write_bytes(b"no database" * 1000)
    output, _ = (process := project.spawn(command)).communicate()
    assert (process.returncode, "Traceback" in output) == (1, False), output
    assert "mlflow.db is damaged. Move it away" in output


@pytest.mark.exhaustive
def test_a_store_that_is_deleted_or_locked_gives_no_traceback_and_loses_nothing(project, warm_start):
    sweep = project.spawn("model=tiny steps=400", env=warm_start)
    wait_until(lambda: list(project.path.glob("mlruns/*/*/artifacts/config.yaml")))
    (project.path / "mlflow.db").unlink()
    output, _ = sweep.communicate()
    assert (sweep.returncode, "Traceback" in output) == (0, False), output
    assert "mlflow.db was deleted while in use" in output
    assert "has 1 of 1" in project.spawn("sync").communicate()[0]

    with closing(sqlite3.connect(project.path / "mlflow.db")) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        output, _ = (process := project.spawn("sync")).communicate()
    assert (process.returncode, "Traceback" in output) == (1, False), output
    assert "mlflow.db is locked by another process" in output
