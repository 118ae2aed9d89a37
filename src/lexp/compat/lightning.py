"""Lightning's private names, and the counters inside its loops."""

from typing import Any

from lightning.pytorch.trainer.connectors.accelerator_connector import _set_torch_flags


def set_torch_flags(deterministic: Any, benchmark: bool | None) -> None:
    """Do now what a Trainer with these flags does when it is built."""
    _set_torch_flags(deterministic=deterministic, benchmark=benchmark)


def set_device(module: Any, device: Any) -> None:
    """Change what `module.device` says, without moving a tensor."""
    module._device = device


def call_before_optimizer_step(module: Any, optimizer: Any) -> None:
    """Call the callbacks' and the module's `on_before_optimizer_step`, for a strategy that steps by itself."""
    module.trainer.precision_plugin._after_closure(module, optimizer)


def set_progress(trainer: Any, step: int, epoch: int) -> None:
    """Start a new Trainer, under manual optimization, at this step and epoch."""
    steps, epochs = trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_progress
    steps.manual_optimization.optim_step_progress.total.completed = steps._batches_that_stepped = step
    for counter in (epochs.total, epochs.current):
        counter.increment_by(epoch)
