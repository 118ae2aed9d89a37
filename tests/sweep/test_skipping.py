import json
import shutil
from unittest.mock import patch

import pytest

from lexp.sweep.runner import Runner
from support.faults import fault

SHORT = "model=tiny steps=2 data.eval_size=2"


def test_the_same_command_skips_finished_cells(project):
    first = project.succeed(f"-m {SHORT} batch=1,2")
    results = [cell.result for cell in project.cells()]
    again = project.succeed(f"{SHORT} batch=1,2 -m")
    assert again.err.count("skipped") == 2
    assert [cell.result for cell in project.cells()] == results
    assert again.out.partition("This is a first look")[0] == first.out.partition("This is a first look")[0]
    assert len(project.runs()) == 2


def test_a_repeated_command_starts_no_workers_unless_a_cell_has_gone(project, workers):
    project.succeed(command := f"-m {SHORT} seed=0,1")
    with patch.object(workers, "warm_up", wraps=workers.warm_up) as warm_up:
        project.succeed(command)
        assert not warm_up.called
        shutil.rmtree(project.cell("seed=1").path)
        project.succeed(command)
        assert warm_up.called
    assert [cell.result["status"] for cell in project.cells()] == ["ok", "ok"]


def test_a_cell_is_the_same_however_it_is_spelt(project):
    project.succeed(f"{SHORT} hardware=cpu")
    assert "skipped" in project.succeed(f"{SHORT} hardware=cpu precision=fp32 batch=4 lr=2e-4 timeout=1h").err


def test_keys_that_a_method_ignores_make_no_extra_cells(project):
    project.succeed(f"-m {SHORT} method=lora,full lora.rank=8,16")
    assert len(project.cells()) == len(project.runs()) == 3
    assert "lora.rank=8" not in project.cell("method=full").result["overrides"]


def test_rerun_keeps_the_earlier_result(project):
    project.succeed(SHORT)
    earlier = project.cell().result
    project.succeed(f"{SHORT} rerun=true")
    assert earlier in [cell.result for cell in project.cells()]
    assert len({cell.result["mlflow_run_id"] for cell in project.cells()}) == len(project.runs()) == 2
    assert "skipped" in project.succeed(SHORT).err


@pytest.mark.slow
def test_a_rerun_by_another_sweep_is_not_undone_by_this_ones_skip(project):
    """The rerun ends after this sweep has read the earlier result, and before it skips the cell."""

    def skip_after_a_rerun(runner, finished, own=Runner.skip):
        assert project.spawn(f"{SHORT} rerun=true").wait() == 0
        after_the_rerun.extend(cell.result for cell in project.cells())
        own(runner, finished)

    project.succeed(SHORT)
    after_the_rerun = []
    with patch.object(Runner, "skip", skip_after_a_rerun):
        assert "skipped" in project.succeed(SHORT).err
    assert [cell.result for cell in project.cells()] == after_the_rerun
    assert len({result["mlflow_run_id"] for result in after_the_rerun}) == len(project.runs()) == 2


def test_a_failed_cell_is_retried_in_the_same_run(project):
    project.with_faults().write("armed", "")
    command = f"model=tiny steps=4 {fault('error', at=3, armed_by='armed')}"
    assert project.lexp(command).status == 1
    project.succeed(command)
    (run,) = project.runs()
    assert (run.info.status, run.data.tags["error"]) == ("FINISHED", "")
    assert sorted(p.step for p in project.mlflow().get_metric_history(run.info.run_id, "step/loss")) == [1, 2, 3, 4]
    assert project.cell().series("step") == [1, 2, 3, 4]


def test_editing_ones_own_class_makes_a_new_cell(project):
    command = f"{SHORT} {fault('none')}"
    project.with_faults().succeed(command)
    with (project.path / "faults.py").open("a") as file:
        file.write("# changed\n")
    project.succeed(command)
    assert len(project.cells()) == 2


def test_skipping_says_when_other_versions_made_the_result(project):
    project.succeed(SHORT)
    result = project.cell().result
    result["environment"]["versions"]["torch"] = "1.0"
    (project.cell().path / "result.json").write_text(json.dumps(result))
    assert "already done with torch 1.0 (now " in project.succeed(SHORT).err


def test_a_changed_data_file_is_a_new_cell_and_a_moved_one_is_not(project):
    rows = "".join(f'{{"q": "{n}", "a": "b"}}\n' for n in range(9))
    project.write("rows.jsonl", rows)
    project.write("moved.jsonl", rows)
    project.succeed(f"{SHORT} data.path=rows.jsonl")
    assert "skipped" in project.succeed(f"{SHORT} data.path=moved.jsonl").err
    project.write("rows.jsonl", rows.replace("b", "c"))
    project.succeed(f"{SHORT} data.path=rows.jsonl")
    assert len(project.cells()) == 2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_sweeps_in_one_folder_share_the_work(project):
    (project.path / "mlflow.db").unlink()
    sweeps = [project.spawn(f"-m {SHORT} seed={seeds}") for seeds in ("0,1,2", "0,2,3")]
    outputs = [sweep.communicate()[0] for sweep in sweeps]
    assert [sweep.returncode for sweep in sweeps] == [0, 0], outputs
    assert "".join(outputs).count(": ok in") == len(project.cells()) == len(project.runs()) == 4
    assert all(cell.series("step") == [1, 2] for cell in project.cells())
