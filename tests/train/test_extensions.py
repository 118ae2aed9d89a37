import csv
import sys

import pytest
import torch

from lexp.results import lines
from support.in_process import job_for, train

RATES = """
from lightning.pytorch import Callback

class Sets(Callback):
    def __init__(self, hook, rate):
        setattr(self, hook, self.set)
        self.rate = rate

    def set(self, trainer, *_):
        for group in trainer.optimizers[0].param_groups:
            group["lr"] = self.rate
"""


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_batch_start", "on_before_optimizer_step"])
def test_a_callbacks_learning_rate_trains_as_that_lr_does(tmp_path, monkeypatch, hook):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "own_rates", raising=False)
    (tmp_path / "own_rates.py").write_text(RATES)
    run = "model=tiny steps=3 data.train_size=12 data.eval_size=2 optimizer=sgd"
    expected = train(job_for(f"{run} lr=0.5 schedule=constant warmup=0", tmp_path / "plain"))
    found = train(job_for(f"{run} callbacks.c={{_target_:own_rates.Sets,hook:{hook},rate:0.5}}", tmp_path / "own"))
    assert found["eval_loss"] == expected["eval_loss"] < expected["eval_loss_before"]
    assert [line["lr"] for line in lines.read(tmp_path / "own/metrics.jsonl")] == [0.5] * 3


def test_a_subclass_of_model_checkpoint_leaves_its_files(project):
    project.write(
        "mine.py", "from lightning.pytorch.callbacks import ModelCheckpoint\nclass Mine(ModelCheckpoint): ..."
    )
    project.succeed("model=tiny steps=4 eval_every=2 lr=0.01 callbacks.c={_target_:mine.Mine,monitor:eval_loss}")
    (file,) = (project.cell().path / "model_checkpoints").iterdir()
    assert torch.load(file, weights_only=True)["global_step"] == 4


def test_ones_own_callback_and_an_extra_logger_from_yaml(project):
    project.write(
        "mine.py",
        """
        from lightning.pytorch import Callback

        class Scaled(Callback):
            def __init__(self, factor):
                self.factor = factor

            def on_train_batch_end(self, trainer, module, *_):
                module.log("scaled_step", float(self.factor * trainer.global_step), batch_size=1)
        """,
    )
    project.write(
        "conf/experiment/mine.yaml",
        """
        model: tiny
        steps: 5
        eval_every: 2
        callbacks:
          scaled: {_target_: mine.Scaled, factor: 10}
        loggers:
          csv: {_target_: lightning.pytorch.loggers.CSVLogger, save_dir: csv}
        """,
    )
    project.succeed("experiment=mine")
    history = project.mlflow().get_metric_history
    run = project.cell().result["mlflow_run_id"]
    assert sorted(point.value for point in history(run, "scaled_step")) == [10, 20, 30, 40, 50]
    assert sorted(point.step for point in history(run, "eval/loss")) == [0, 2, 4, 5]
    with next(project.path.glob("csv/**/metrics.csv")).open() as file:
        logged = [float(row["step/loss"]) for row in csv.DictReader(file) if row["step/loss"]]
    assert logged == project.cell().series("loss")
