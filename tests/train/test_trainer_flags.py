"""Each of `trainer.*` has its effect, and every other argument of Lightning's Trainer is accounted for."""

import inspect
import json
import re

import pytest
from lightning.pytorch import Trainer

from lexp.spec import keys
from lexp.spec.trainer import TrainerSpec
from lexp.utils.errors import InputError
from support.specs import asked, resolved

SMALL = "model=tiny steps=3 warmup=0 lr=1e-2 data.train_size=16 data.eval_size=10"
PROBE = """
    import json, torch
    from lightning.pytorch import Callback

    class Probe(Callback):
        def on_train_start(self, trainer, module):
            seen = [torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark]
            json.dump([*seen, torch.is_anomaly_enabled(), trainer.fast_dev_run], open("seen.json", "w"))

    class Poison(Callback):
        def on_train_start(self, trainer, module):
            def poison(layer, inputs, output):
                output.register_hook(lambda gradient: gradient * float("nan")) if output.requires_grad else None

            for name, layer in module.model.named_modules():
                if name.endswith("down_proj"):
                    layer.register_forward_hook(poison)
"""


def held_out(cell):
    return json.loads((cell.path / "held_out.json").read_text())["losses"]


def test_every_other_argument_names_lexps_key_or_says_why_not():
    arguments = inspect.signature(Trainer).parameters.keys()
    assert TrainerSpec.model_fields.keys() <= arguments
    for name in arguments - TrainerSpec.model_fields.keys():
        with pytest.raises(InputError, match=f"Trainer's {name} (itself. Use|cannot be set:) ") as refusal:
            keys.check_key(f"trainer.{name}")
        if named := re.search(r"Use ([\w.]*\w)", str(refusal.value)):
            keys.check_key(named[1])


def test_a_flag_that_is_off_makes_no_new_cell():
    off = "fast_dev_run=false detect_anomaly=false deterministic=false benchmark=false limit_val_batches=1.0"
    assert resolved(" ".join(f"trainer.{flag}" for flag in off.split())) == resolved("")
    assert asked("trainer.limit_val_batches=1").trainer.held_out_rows(100, 4) == 4
    for wrong in ("limit_val_batches=0", "limit_val_batches=1.5", "limit_val_batches=true", "fast_dev_run=-1"):
        with pytest.raises(InputError, match=f"(?i)trainer.{wrong}: should be"):
            asked(f"trainer.{wrong}")


def test_torchs_flags_and_the_profiler_change_no_loss(project):
    project.write("probes.py", PROBE)
    flags = "trainer.deterministic=true trainer.benchmark=true trainer.detect_anomaly=true trainer.profiler=simple"
    losses = []
    for output_dir, given in (("plain", ""), ("flags", flags)):
        project.succeed(f"{SMALL} callbacks.probe._target_=probes.Probe output_dir={output_dir} {given}")
        assert json.loads((project.path / "seen.json").read_text()) == [bool(given)] * 3 + [False]
        losses.append((cell := project.cell(output_dir=output_dir)).series("loss"))
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert "run_training_batch" in (cell.path / "fit-profiler.txt").read_text()
    assert "measured with trainer.detect_anomaly" in " ".join(cell.result["notes"])


def test_detect_anomaly_names_the_operation(project):
    project.write("probes.py", PROBE)
    project.lexp(f"{SMALL} fast=false callbacks.poison._target_=probes.Poison trainer.detect_anomaly=true")
    assert re.search(r"Function '\w+Backward\d?' returned nan", project.cell().result["error"])


def test_min_steps_delays_an_early_stop(project):
    stalled = f"{SMALL} steps=8 lr=1e-30 eval_every=2 early_stopping=1"
    project.succeed(f"-m {stalled} trainer.min_steps=null,5 trainer.profiler=advanced")
    assert [len(project.cell(f"trainer.min_steps={least}").lines()) for least in ("null", 5)] == [4, 5]
    series = project.cell("trainer.min_steps=5").lines("series.jsonl")
    assert [line["step"] for line in series if "eval/loss" in line] == [0, 2, 4, 5]
    assert "function calls" in (project.cells()[0].path / "fit-profiler.txt").read_text()


def test_a_limit_evaluates_the_same_rows_in_any_layout_and_is_not_ranked_with_the_whole(project):
    scored = f"{SMALL} scorer=exact_match generation.max_new_tokens=2"
    out = project.succeed(f"-m {scored} trainer.limit_val_batches=1.0,1").out
    whole, limited = (project.cell(f"trainer.limit_val_batches={limit}") for limit in ("1.0", "1"))
    assert "are not comparable" in " ".join(out.split())
    assert limited.series("loss") == whole.series("loss")
    assert [len(held_out(cell)) for cell in (whole, limited)] == [10, 4]
    assert all(any(loss == pytest.approx(other, rel=1e-5) for other in held_out(whole)) for loss in held_out(limited))
    assert len(json.loads((limited.path / "baseline.json").read_text())["held_out"]["losses"]) == 4
    project.succeed(f"{SMALL} trainer.limit_val_batches=0.4 batch=1 devices=2 output_dir=two")
    assert held_out(project.cell(output_dir="two")) == pytest.approx(held_out(limited), rel=1e-4)


def test_a_limit_takes_from_each_source(project):
    for name in "ab":
        project.write(f"{name}.csv", "question,answer\n" + "".join(f"{name} {n}?,{n}\n" for n in range(30)))
    project.succeed("model=tiny steps=1 data.path=[a.csv,b.csv] data.eval_size=6 trainer.limit_val_batches=0.5")
    assert project.cell().result["environment"]["held_out_sources"] == [["a.csv", 3], ["b.csv", 3]]


def test_a_dev_run_is_never_ranked_skipped_or_taken_for_a_result(project):
    project.write("probes.py", PROBE)
    command = f"-m {SMALL} steps=100 method=lora,full lr=auto search=race callbacks.probe._target_=probes.Probe"
    out = project.succeed(f"{command} trainer.fast_dev_run=2").out
    assert not re.search("Best quality|worse|tied", out)
    assert json.loads((project.path / "seen.json").read_text())[-1] == 2
    for cell in project.cells():
        assert (cell.result["status"], len(cell.lines()), len(held_out(cell))) == ("ok", 2, 8)
        assert not (cell.path / "weights").exists()
        assert "fast_dev_run only tried this cell" in " ".join(cell.result["notes"])
    assert "There is no winner" in project.lexp("best/config.yaml").err
    assert "skipped" not in project.succeed(f"{cell.path}/config.yaml").err
    project.succeed(SMALL)
    assert len(project.succeed("export --format csv").out.splitlines()) == 2


def test_a_dev_run_on_two_ranks(project):
    project.succeed(f"{SMALL} trainer.fast_dev_run=true devices=2 batch=2 strategy=fsdp")
    assert (project.cell().result["status"], len(project.cell().lines())) == ("ok", 1)
