import pytest
import torch

from support.faults import fault
from support.layouts import DDP, FSDP, MODEL, TASK, TP_PP, Z1, Z3, weights_of, write_task

WITH_STATE = f"{MODEL} {TASK} steps=6 optimizer=adamw lr=0.003 checkpoint_every=2"
# Each rank has a random state of its own to restore.
DROPOUT = "model.architecture.attention_dropout=0.1"


def run_twice(project, command, kind, at):
    """Once to its end, and once with a fault on rank 1 after step `at`."""
    write_task(project.with_faults())
    command += " " + fault(kind, armed_by="armed", rank=1)
    project.succeed(f"{command} output_dir=straight")
    project.write("armed", str(at))
    assert project.lexp(command).status == 1
    return command, project.cell(output_dir="straight")


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ("devices=3 method=lora lora.dropout=0.1", "kill"),
        (f"{FSDP} method=full eval_every=2 keep_best=true", "terminate"),
        (f"{Z1} method=full precision=bf16_mixed", "kill"),
        (f"{Z3} method=full", "terminate"),
        (f"{TP_PP} method=full precision=bf16 optimizer=adamw_bf16", "kill"),
    ],
)
@pytest.mark.sampled(1)
def test_resume_is_exact(project, settings, kind):
    command, straight = run_twice(project, f"{WITH_STATE} {DROPOUT} {settings}", kind, at=3)
    assert project.cell().result["status"] == {"kill": "failed", "terminate": "interrupted"}[kind]
    project.succeed(command)
    resumed = project.cell()
    assert f"Resuming after step {3 if kind == 'terminate' else 2}" in (resumed.path / "cell.log").read_text()
    for key in ("step", "loss", "grad_norm"):
        assert resumed.series(key) == straight.series(key)
    assert resumed.metrics["eval_loss"] == straight.metrics["eval_loss"]
    torch.testing.assert_close(weights_of(resumed), weights_of(straight), atol=0, rtol=0)
    assert len(project.runs()) == 2


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.sampled(1)
def test_fsdp_resumes_on_another_number_of_devices(project, devices):
    command, straight = run_twice(project, f"{WITH_STATE} {FSDP} method=full", "kill", at=5)
    ran = project.succeed(f"{command} devices={devices}")
    resumed = project.cell(f"devices={devices}")
    assert "Steps 1 to 4 were trained on 2 devices" in ran.out
    assert resumed.series("loss") == pytest.approx(straight.series("loss"), abs=1e-5)
    assert resumed.series("warmup") == [1, 1, 1, 1, 1, 0]
    assert resumed.metrics["tokens_per_sec"] == resumed.series("tokens_per_sec")[-1]
    torch.testing.assert_close(weights_of(resumed), weights_of(straight), atol=1e-4, rtol=0)


@pytest.mark.exhaustive
def test_a_cell_of_the_same_sweep_keeps_its_checkpoint_to_itself(project):
    command, _ = run_twice(project, f"{WITH_STATE} {DDP} strategy=ddp", "kill", at=5)
    project.succeed(f"-m {command} devices=1,2")
    assert project.cell("devices=1").series("warmup") == [1, 0, 0, 0, 0, 0]


@pytest.mark.exhaustive
def test_a_finished_cell_continues_in_another_split(project):
    write_task(project)
    command = f"{WITH_STATE} method=full schedule=constant"
    project.succeed(f"{command} output_dir=straight")
    project.succeed(f"{command} {FSDP} steps=3 keep_checkpoints=true output_dir=first")
    onward = f"{command} continue_from={project.cell(output_dir='first').path}"
    assert "for fsdp, tp or pp" in project.refuse(f"{onward} {Z1}")
    project.succeed(f"{onward} {TP_PP}")
    assert project.cell().series("loss") == pytest.approx(
        project.cell(output_dir="straight").series("loss")[3:], abs=1e-4
    )
