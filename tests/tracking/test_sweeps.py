"""Sweeps, tags and data sets in MLflow."""

import json
import re
import shutil
import zipfile
from pathlib import Path
from unittest.mock import patch

from sqlalchemy import Engine, event

SHORT = "model=tiny steps=2 data.eval_size=2"


def sweep_of(ran):
    return re.search(r"ui --sweep (\w+)", ran.out)[1]


def seeds_in(project, sweep, uri=None):
    client = project.mlflow(uri)
    found = client.search_runs([client.get_experiment_by_name("lexp").experiment_id], f"tags.sweeps LIKE '%{sweep}%'")
    return sorted(int(run.data.params["seed"]) for run in found)


def described(project, name, uri=None):
    return {
        run.data.params["seed"]: (run.data.tags, [each.dataset.digest for each in run.inputs.dataset_inputs])
        for run in project.runs(name, uri)
    }


def test_a_sweep_has_the_cells_that_it_skipped_and_sync_restores_it_all(project, monkeypatch, empty_store):
    first = sweep_of(project.succeed(f"-m {SHORT} seed=0,1 tags.team=nlp tags.stage=draft"))
    later = f"-m {SHORT} seed=1,2"
    second = sweep_of(project.succeed(f"{later} tags.stage=final"))
    project.succeed(f"{later} tags.reviewed=1")
    project.succeed(f"-m {SHORT} seed=0,1")
    project.succeed(f"{SHORT} seed=0 name=other tags.team=vision")
    assert (seeds_in(project, first), seeds_in(project, second), len(project.runs())) == ([0, 1], [1, 2], 3)
    runs, others = described(project, "lexp"), described(project, "other")
    assert {
        seed: [tags.get(key) for key in ("team", "stage", "reviewed", "sweep")] for seed, (tags, _) in runs.items()
    } == {"0": ["nlp", "draft", None, first], "1": ["nlp", "final", "1", first], "2": [None, "final", "1", second]}
    assert others["0"][0]["team"] == "vision"
    assert runs["2"][0]["folder"] == str(project.cell("seed=2").path)
    assert runs["2"][0]["mlflow.runName"] == "seed=2"

    with patch("os.execv"):
        links = project.lexp(f"ui --sweep {second[:5]}").out
    view = re.search(r"viewStateShareKey=(.*)", links)[1]
    state = project.mlflow().get_experiment_by_name("lexp").tags[f"mlflow.sharedViewState.{view}"]
    assert json.loads(state)["searchFilter"] == f"tags.sweeps LIKE '%{second}%'"
    assert first not in links

    uri = f"sqlite:///{shutil.copy(empty_store, project.path / 'other.db')}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    project.succeed("sync")
    for restored, original in ((described(project, "lexp", uri), runs), (described(project, "other", uri), others)):
        for tags, _ in (*restored.values(), *original.values()):
            tags["sweeps"] = sorted(tags["sweeps"].split())
        assert restored == original


def test_skipping_asks_no_more_for_more_cells_and_leaves_edited_tags_alone(project, monkeypatch):
    monkeypatch.setattr("lexp.tracking.forwarder.sqlite_file", lambda _: None)  # Ask the client, as of a server.

    def statements(command):
        project.succeed(command)
        seen = []
        event.listen(Engine, "before_cursor_execute", listener := lambda *call: seen.append(call[2]))
        try:
            project.succeed(command)
        finally:
            event.remove(Engine, "before_cursor_execute", listener)
        return len([each for each in seen if re.search(r"\bruns\b", each)])

    command = f"-m {SHORT} tags.stage=draft seed=0,1"
    assert statements(command) == statements(f"{command},2,3") > 0
    project.mlflow().set_tag(run_id := project.cell("seed=0").result["mlflow_run_id"], "stage", "shipped")
    project.succeed(command)
    project.succeed("sync")
    assert project.mlflow().get_run(run_id).data.tags["stage"] == "shipped"


def test_a_users_tags_do_not_replace_lexps_and_a_rerun_replaces_its_run_in_the_sweep(project):
    ran = project.succeed(f"{SHORT} tags.status=mine tags.device=laptop tags.sweeps=none tags.api_key=sk-123456789")
    assert "lexp has a tag 'status' of its own, so yours is 'user.status'" in ran.err
    tags = project.runs()[0].data.tags
    assert [tags[key] for key in ("status", "user.status", "user.device", "api_key")] == ["ok", "mine", "laptop", "***"]
    assert (tags["device"], tags["sweeps"]) == (project.cell().result["environment"]["device"], sweep_of(ran))

    project.succeed(f"{SHORT} rerun=true")
    assert seeds_in(project, sweep_of(ran)) == [0]
    for run in project.runs():
        assert json.loads(Path(run.data.tags["folder"], "result.json").read_text())["mlflow_run_id"] == run.info.run_id


def test_data_sets_are_inputs_that_mlflow_can_load(project):
    from mlflow.data import get_source

    def rows(start):
        return "".join(json.dumps({"prompt": f"{n}?", "completion": "b"}) + "\n" for n in range(start, start + 6))

    for start, name in enumerate(("a.jsonl", "held.jsonl", "quiz.jsonl", "repo/train.jsonl")):
        project.write(name, rows(10 * start))
    with zipfile.ZipFile(project.path / "b.zip", "w") as archive:
        archive.writestr("b.jsonl", rows(50))
    mixed = (
        "'data.path=[a.jsonl,b.zip]' data.eval_path=held.jsonl 'data.test_path={quiz:quiz.jsonl}' scorer=exact_match"
    )
    project.succeed(f"model=tiny steps=2 {mixed} name=mixed")
    inputs = {each.dataset.name: each for each in project.runs("mixed")[0].inputs.dataset_inputs}
    assert {name: (each.tags[0].value, Path(get_source(each).load()).name) for name, each in inputs.items()} == {
        "a.jsonl": ("training", "a.jsonl"),
        "b.zip": ("training", "b.zip"),
        "held.jsonl": ("validation", "held.jsonl"),
        "quiz": ("test", "quiz.jsonl"),
    }

    project.succeed(f"{SHORT} data.path=a.jsonl method=full name=alone")
    (alone,) = project.runs("alone")[0].inputs.dataset_inputs
    assert alone.dataset.digest == inputs["a.jsonl"].dataset.digest != inputs["b.zip"].dataset.digest
    project.succeed(f"{SHORT} data.path=repo data.split=train name=hub")
    (on_hub,) = project.runs("hub")[0].inputs.dataset_inputs
    assert get_source(on_hub).load()["prompt"][0] == "30?"


def test_a_sweep_of_one_cell_leaves_one_copy_of_its_page(project):
    ran = project.succeed(f"-m {SHORT} seed=0")
    project.succeed("sync")
    assert list(project.path.rglob("*.html")) == [project.path / re.search(r"The report is (.*)", ran.out)[1]]


def test_mlflows_switch_logs_system_metrics(project, monkeypatch):
    project.succeed(f"{SHORT} name=off")
    monkeypatch.setenv("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", "true")
    monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", "0.05")
    project.succeed("model=tiny steps=60 name=on")
    assert project.runs("on")[0].data.metrics["system/system_memory_usage_megabytes"] > 100
    assert not [name for name in project.runs("off")[0].data.metrics if name.startswith("system/")]
    monkeypatch.setenv("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", "maybe")
    assert "No system metrics are logged" in project.succeed(f"{SHORT} seed=1").err
    assert project.runs()[0].info.status == "FINISHED"
