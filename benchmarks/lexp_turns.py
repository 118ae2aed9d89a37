"""Makes an ordinary `lexp` command take turns. Its time then covers Lightning, the callbacks and their logging."""

from typing import Any

from lightning.pytorch import Callback, Trainer
from turns import Turns


class TakeTurns(Callback):
    def on_train_start(self, *_: Any) -> None:
        self._turns, self._last_step = Turns(), {}

    def on_train_batch_start(self, *_: Any) -> None:
        self._turns.wait(**self._last_step)

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, step: Any, *_: Any) -> None:
        self._last_step = {"loss": float(outputs["loss"]), "tokens": sum(module.workload(step).lengths)}
        if trainer.global_step == trainer.max_steps:
            self._turns.wait(**self._last_step)
