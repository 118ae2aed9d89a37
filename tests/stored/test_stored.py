"""What a release stored opens whole in this one, and what a later one stores is left alone."""

import json
import shutil
from pathlib import Path

import pytest

import lexp
from lexp.interop.formats import FORMATS
from lexp.results.record import SCHEMA
from support.results import write_cell
from support.stored import COMMAND, MACHINE

HERE = Path(__file__).parent


@pytest.fixture(params=range(1, SCHEMA + 1))
def expected(request, project, workers, monkeypatch):
    stored = HERE / f"schema-{request.param}"
    shutil.copytree(stored / "results", project.path / "multirun")
    monkeypatch.setitem(vars(workers), "machine", MACHINE)
    return json.loads((stored / "expected.json").read_text())


def test_it_is_reported_exported_and_delivered(project, expected):
    frame = lexp.load_results()
    for folder, row in zip(frame.folder, frame.to_dict("records"), strict=True):
        measured = {name: value for name, value in expected["metrics"][Path(folder).name].items() if value is not None}
        assert {name: row[name] for name in measured} == measured
    assert sorted(frame.status) == ["interrupted", "ok", "ok"]
    assert "Best quality: source=lexp seed=0" in project.succeed("report").out
    for form in ("csv", *FORMATS):
        project.succeed(f"export --format {form} --out {form}")
    assert "has 3 of 3" in project.succeed("sync").out


def test_it_is_skipped_and_resumed(project, expected):
    stored = project.cell("seed=1").lines()
    said = project.succeed(f"-m {COMMAND} seed=0,1").err
    assert "seed=0: skipped" in said
    resumed = project.cell("seed=1")
    assert resumed.lines()[: len(stored)] == stored
    assert resumed.series("loss") == pytest.approx(expected["unbroken_losses"], rel=1e-4)


def from_a_later_release(folder):
    file = folder / "result.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"schema": SCHEMA + 1, "status": {"of": "a new kind"}}))
    return file


@pytest.mark.parametrize("command", ["report", "export --format csv", "sync", "merge multirun/CELL merged"])
def test_a_newer_schema_gets_a_clear_message(project, command):
    cell = write_cell(project.path).path
    from_a_later_release(cell)
    assert f"newer lexp, in schema {SCHEMA + 1}" in project.refuse(command.replace("CELL", cell.name))


def test_a_sweep_neither_overwrites_a_newer_result_nor_stops_for_anothers(project):
    project.succeed("model=tiny steps=1")
    file = from_a_later_release(project.cell().path)
    newer = file.read_text()
    assert "Upgrade lexp" in project.lexp("model=tiny steps=1").err
    project.succeed("model=tiny steps=2")
    assert file.read_text() == newer
