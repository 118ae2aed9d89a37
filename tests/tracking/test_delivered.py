"""Skipping reads a SQLite store directly. It must find what MLflow's client does."""

import sys
from pathlib import Path

import pytest

from lexp.tracking.delivered import ask_client, read_sqlite
from lexp.tracking.tags import DELIVERED_TAG, LABELLED_TAG

SWEEP = "-m model=tiny steps=2 data.eval_size=2 seed=0,1"


def test_the_tables_say_what_the_client_does(project):
    client, database = project.mlflow(), project.path / "mlflow.db"
    ours, other = map(client.create_experiment, ("it's ours", "other"))
    tags = {DELIVERED_TAG: "1.5", LABELLED_TAG: "abc", "cell": "123"}
    made = [(ours, tags), (ours, {"cell": "open"}), (ours, tags), (other, tags), (ours, tags)]
    whole, still_open, deleted, elsewhere, _ = (client.create_run(where, tags=t).info.run_id for where, t in made)
    client.delete_run(deleted)
    asked = [whole, still_open, deleted, elsewhere, "f" * 32, "x') OR ('1"]

    found = read_sqlite(database, "it's ours", asked)
    assert found == ask_client(client, ours, asked)
    assert found == {
        whole: (True, "1.5", "abc", "123"),
        still_open: (True, None, None, "open"),
        deleted: (False, "1.5", "abc", "123"),
    }
    client.delete_experiment(ours)
    assert read_sqlite(database, "it's ours", asked) == {}


def test_looking_up_creates_no_store(tmp_path):
    assert read_sqlite(tmp_path / "mlflow.db", "lexp", ["abc"]) == {}
    assert not (tmp_path / "mlflow.db").exists()


@pytest.mark.slow
def test_a_sweep_that_only_skips_does_not_import_mlflow(project, warm_start):
    project.succeed(SWEEP)
    process = project.spawn(SWEEP, through=(sys.executable, "-X", "importtime"), env=warm_start)
    output, _ = process.communicate()
    assert (process.returncode, output.count("skipped, already done")) == (0, 2)
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert imported & {"hydra", "mlflow"} == {"hydra"}


def test_skipping_sends_again_a_report_that_was_lost_or_changed(project):
    project.succeed(SWEEP)
    (report,) = project.path.glob("mlruns/*/*/artifacts/report.html")
    page = report.read_bytes()
    for spoil in (Path.unlink, lambda file: file.write_bytes(page[::-1])):
        spoil(report)
        project.succeed(SWEEP)
        assert report.read_bytes() == page


def test_skipping_removes_the_checkpoints_that_a_kill_left_beside_a_result(project):
    project.succeed(SWEEP)
    left = project.write(project.cell("seed=1").path / "checkpoints" / "step-1.ckpt", "")
    project.succeed(SWEEP)
    assert not left.parent.exists()
