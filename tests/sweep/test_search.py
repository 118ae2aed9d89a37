"""lr=auto, search=race and budget, with real cells."""

import os
import signal

import pytest
import yaml

from lexp.sweep.runner import Runner
from support.faults import fault
from support.project import wait_until
from support.searches import assert_same_search, search_straight

SMALL = "model=tiny steps=16 data.train_size=16 data.eval_size=4"
# With no weight decay to speak of and almost no gradient, the second is hopeless, and costs just what the first does.
LISTED = f"-m {SMALL} method=full optimizer=sgd clip=1,1e-6 lr=0.01,0.5 seed=0,1"


def modified(project):
    return {file: file.stat().st_mtime_ns for file in project.path.glob("multirun/[!.]*/*.json*")}


def test_auto_brackets_the_lr_of_one_run_and_a_repeat_trains_nothing(project):
    ran = project.succeed(f"{SMALL} method=full lr=auto")
    cells = {cell.result["spec"]["lr"]: cell for cell in project.cells()}
    finished = {rate: cell.metrics["eval_loss"] for rate, cell in cells.items() if cell.result["status"] == "ok"}
    best = min(finished, key=finished.get)
    assert min(cells) == 2e-5 < best < max(cells)
    assert f"lr={best:g}" in ran.out
    assert "In the race: method=full. About" in ran.err
    assert sum(len(cell.lines()) for cell in cells.values()) < 16 * len(cells) / 2

    runs = {float(run.data.params["lr"]): run for run in project.runs()}
    assert runs.keys() == cells.keys()
    for rate in cells.keys() - finished.keys():
        result, step = cells[rate].result, len(cells[rate].lines())
        assert (result["status"], result["undecided"], result["metrics"]["eval_loss"]) == ("pruned", False, None)
        assert result["error"].startswith(f"Stopped after step {step} of 16. Its held-out loss was")
        assert (runs[rate].info.status, runs[rate].data.tags["stopped_at_step"]) == ("KILLED", str(step))
        assert runs[rate].data.tags["error"] == result["error"]
        history = project.mlflow().get_metric_history(runs[rate].info.run_id, "search/eval_loss")
        assert [(point.step, point.value) for point in history] == [
            (p["step"], p["eval_loss"]) for p in result["pauses"]
        ]

    before = modified(project)
    assert project.succeed(f"{SMALL} method=full lr=auto budget=0.001").out.replace(" budget=0.001", "") == ran.out
    assert modified(project) == before


def test_a_race_trains_what_a_grid_does_and_the_grid_finishes_it(project):
    settings = f"-m {SMALL} lora.dropout=0.2 lr=1e-5,0.01 eval_every=3 early_stopping=4"
    project.succeed(f"{settings} output_dir=grid")
    project.succeed(f"{settings} search=race")
    assert [cell.result["status"] for cell in project.cells()] == ["ok", "pruned"]
    stopped = len(project.cell("lr=1e-5").lines())
    assert [file.name for file in project.cell("lr=1e-5").path.glob("checkpoints/*")] == [f"step-{stopped}.ckpt"]

    project.succeed(settings)
    assert f"Resuming after step {stopped}" in (project.cell("lr=1e-5").path / "cell.log").read_text()
    for raced, whole in zip(project.cells(), project.cells("grid"), strict=True):
        assert (raced.path.name, raced.result["status"]) == (whole.path.name, "ok")
        assert raced.series("loss") == whole.series("loss")
        assert raced.metrics["eval_loss"] == whole.metrics["eval_loss"]
    assert sorted(run.info.status for run in project.runs()) == ["FINISHED"] * 4


def test_a_pause_measures_the_held_out_loss(project):
    project.succeed(f"-m {SMALL} lr=0.003,0.01 search=race")
    project.succeed(f"{SMALL} lr=0.01 eval_every=2 output_dir=grid")
    series = project.cell(output_dir="grid").lines("series.jsonl")
    expected = {line["step"]: line["eval/loss"] for line in series if "eval/loss" in line}
    pauses = project.cell("lr=0.01").result["pauses"]
    assert [pause["eval_loss"] for pause in pauses] == [expected[step] for step in (2, 4, 8)[: len(pauses)]] != []


def test_cells_that_would_learn_the_same_train_once(project):
    ran = project.succeed(f"-m {SMALL} batch=1,4 memory=default,recompute seed=0,1 search=race")
    trained = [cell for cell in project.cells() if not cell.result["timed_for"]]
    timed = [cell for cell in project.cells() if cell.result["timed_for"]]
    assert [(cell.result["spec"]["batch"], len(cell.lines())) for cell in trained] == [(4, 16)] * 2
    assert len(timed) == 3
    for cell in timed:
        assert cell.result["timed_for"] == trained[0].result["cell"]
        assert cell.metrics["tokens_per_sec"] > 0
        assert len(cell.lines()) == 5
        assert cell.metrics["eval_loss"] is cell.metrics["eval_loss_before"] is cell.metrics["train_loss"] is None
    assert "only timed" in ran.out.lower()


def test_a_larger_batch_that_raises_the_global_batch_is_trained_too(project):
    project.succeed(f"-m {SMALL} batch=4,8 search=race")
    assert [(cell.result["status"], len(cell.lines())) for cell in project.cells()] == [("ok", 16)] * 2


def test_another_batch_trains_if_the_first_runs_out_of_memory(project):
    project.write(
        "tight.py",
        """
        import torch
        from lightning.pytorch import Callback

        class Tight(Callback):
            def on_train_batch_end(self, trainer, module, *_):
                if module.spec.batch > 1 and trainer.global_step > 2:
                    torch.empty(2**60, dtype=torch.uint8)
        """,
    )
    project.succeed(f"-m {SMALL} batch=1,4 lr=0.003,0.01 search=race callbacks.tight._target_=tight.Tight")
    assert project.cell("batch=4", "lr=0.01").result["status"] == "oom"
    assert len(project.cell("batch=1", "lr=0.01").lines()) == 16
    assert not any(cell.result["undecided"] for cell in project.cells())


def test_a_grid_with_auto_trains_every_cell_at_the_lr_found(project):
    project.write("conf/optimizer/mine.yaml", "_target_: torch.optim.RMSprop\nfamily: rmsprop\n")
    project.succeed(f"-m {SMALL} steps=8 method=full optimizer=mine batch=2,4 seed=0,1 lr=auto")
    specs = [cell.result["spec"] for cell in project.cells() if cell.result["status"] == "ok"]
    (rate,) = {spec["lr"] for spec in specs if spec["seed"] == 1}
    assert rate > 1e-4
    assert sorted((spec["batch"], spec["seed"]) for spec in specs if spec["lr"] == rate) == [
        (2, 0),
        (2, 1),
        (4, 0),
        (4, 1),
    ]


def test_a_search_ends_the_same_after_a_budget_or_without_its_checkpoints(project, monkeypatch):
    project.with_faults()
    command = f"{LISTED} search=race {fault('hold', armed_by='armed')}"
    search_straight(project, command)
    project.write("armed", "3")
    with monkeypatch.context() as clock:  # The hour is over as soon as a cell has stalled.
        clock.setattr(Runner, "seconds_left", property(lambda _: 0 if (project.path / "holding").exists() else 3600))
        ran = project.succeed(f"{command} budget=1h paused_disk=1")
    assert "The search is unfinished. Unsettled: clip=1" in ran.err
    assert "unfinished" in ran.out
    assert "ok" not in {cell.result["status"] for cell in project.cells()}
    assert any("budget ran out" in cell.result["error"] for cell in project.cells())

    assert "paused_disk" in project.succeed(f"{command} paused_disk=1").err
    assert not list(project.path.glob("multirun/*/checkpoints/*"))
    assert_same_search(project)
    assert not any(cell.result["undecided"] for cell in project.cells())


def test_a_search_ends_the_same_after_a_kill(project, warm_start):
    project.with_faults()
    command = f"{LISTED} search=race {fault('hold', armed_by='armed')}"
    search_straight(project, command)
    project.write("armed", "3")
    sweep = project.spawn(command, env=warm_start)
    wait_until((project.path / "holding").exists)
    os.killpg(sweep.pid, signal.SIGKILL)
    sweep.communicate()
    project.succeed(command)
    assert_same_search(project)


def test_a_search_retries_a_killed_cell_before_it_decides(project):
    project.with_faults()
    command = f"{LISTED} search=race {fault('kill', armed_by='armed')}"
    search_straight(project, command)
    project.write("armed", "3")
    assert "killed by SIGKILL" in project.succeed(command).err
    assert_same_search(project)


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "how",
    [
        "side_by_side=2",
        "devices=2 strategy=fsdp",
        "devices=2",
        "devices=2 strategy=deepspeed_z3",
        "devices=2 pp=2",
        "devices=2 tp=2",
    ],
)
def test_a_search_ends_the_same_however_it_is_run(project, how):
    command = f"-m {SMALL} method=full batch=2 lr=1e-5,0.003 search=race"
    search_straight(project, command)
    project.succeed(f"{command} {how}")
    assert_same_search(project)


def test_a_budget_stops_a_grid_too(project):
    project.with_faults().write("armed", "3")
    command = f"-m {SMALL} seed=0,1 {fault('hold', armed_by='armed')}"
    assert "The budget of 6s ran out" in project.succeed(f"{command} budget=6").err
    assert [cell.result["status"] for cell in project.cells()] in ([], ["interrupted"])
    (project.path / "go").touch()
    project.succeed(command)
    assert [len(cell.lines()) for cell in project.cells()] == [16, 16]


def test_the_config_has_the_lr_in_use(project):
    project.succeed("model=tiny steps=2 warmup=0 lr_scale=3")
    config = yaml.safe_load((project.cell().path / "config.yaml").read_text())
    assert config["lr"] == config["lr"] * config["lr_scale"] == 6e-4 == pytest.approx(project.cell().series("lr")[0])


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("lr=auto lr_scale=3", "lr_scale=3 cannot apply"),
        ("lr=auto rerun=true", "new output_dir"),
        ("search=race trial=3", "trial=null"),
        ("-m search=grid,race", "search applies to the whole sweep"),
        ("-m budget=1h,2h", "budget applies to the whole sweep"),
        ("search=best", "'grid' or 'race'"),
        ("budget=soon", "90s, 30m or 2h"),
    ],
)
def test_a_mistake_is_named(project, command, message):
    assert message in project.refuse(f"model=tiny {command}")
