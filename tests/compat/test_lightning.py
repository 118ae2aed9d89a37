"""What lexp assumes of Lightning's private names. A failing test names the tie to repair."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lexp.compat import lightning as compat


class Module(LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.weight, self.seen = False, nn.Parameter(torch.ones(())), []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def training_step(self, batch):
        self.log("position", float(self.global_step))
        self.optimizers().step()

    def on_before_optimizer_step(self, optimizer):
        self.seen.append(("module", self.global_step, self.current_epoch))


class Watcher(Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        pl_module.seen.append(("callback", trainer.global_step, trainer.current_epoch))


def trainer_with(**options):
    return Trainer(accelerator="cpu", enable_checkpointing=False, enable_progress_bar=False, **options)


def test_a_modules_device_can_be_set_without_moving_it():
    compat.set_device(module := Module(), torch.device("meta"))
    assert (module.device.type, module.weight.device.type) == ("meta", "cpu")


def test_after_closure_calls_the_callbacks_and_then_the_module():
    module, trainer = Module(), trainer_with(logger=False, callbacks=[Watcher()])
    trainer.strategy.connect(module)
    module.trainer = trainer
    compat.call_before_optimizer_step(module, module.configure_optimizers())
    assert module.seen == [("callback", 0, 0), ("module", 0, 0)]


def test_the_loops_counters_decide_the_step_the_epoch_and_the_logged_step(tmp_path):
    module, logger = Module(), CSVLogger(tmp_path, name="", version="")
    trainer = trainer_with(logger=logger, max_steps=7, log_every_n_steps=1)
    compat.set_progress(trainer, step=5, epoch=2)
    trainer.fit(module, [0, 1])
    assert module.seen == [("module", 5, 2), ("module", 6, 2)]
    assert (tmp_path / "metrics.csv").read_text().split() == ["epoch,position,step", "2,5.0,5", "2,6.0,6"]


def test_torchs_flags_are_set_without_a_trainer():
    try:
        compat.set_torch_flags("warn", True)
        assert torch.is_deterministic_algorithms_warn_only_enabled()
        assert torch.backends.cudnn.benchmark
    finally:
        compat.set_torch_flags(False, False)
    assert not torch.are_deterministic_algorithms_enabled()
