"""The one LightningModule, which serves every method."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.optim import Optimizer

from lexp.callbacks import Workload
from lexp.callbacks.monitor import log_figures
from lexp.data.batches import HeldOutBatches, Step, Steps
from lexp.data.corpus import Corpus
from lexp.data.micro_batch import MicroBatch
from lexp.evaluation.losses import losses_on
from lexp.methods.base import Method
from lexp.offload.weights import overwrite, stored
from lexp.ops.clipping import clip_gradients
from lexp.ops.forward import Forward
from lexp.results.metrics import EVAL_LOSS_SERIES, STEP_PREFIX
from lexp.results.record import HeldOutLosses
from lexp.spec.errors import InputError
from lexp.spec.schema import Spec
from lexp.train.optimizer import optimizer_for
from lexp.train.outcome import DivergedError
from lexp.train.schedule import rate_factor


class LanguageModel(LightningModule):
    """Callbacks find the Transformers or PEFT model as `model`, and can monitor `train_loss` and `eval_loss`."""

    def __init__(self, forward: Forward, method: Method, corpus: Corpus, spec: Spec) -> None:
        super().__init__()
        # Lightning's accumulation averages micro-batches' means, which would make the result depend on `batch`.
        self.automatic_optimization = False
        self.model = forward.model
        self.spec = spec
        self.product_dtype = forward.placement.products
        self.steps = Steps(corpus.train, spec, steps_done=lambda: self.global_step)
        self.held_out = HeldOutLosses(losses=[], tokens=[])
        self.eval_loss_before: float | None = None
        self.first_step = 0
        """Above 0 if this cell continues another."""
        self.forward_pass = forward
        self._method = method
        self._corpus = corpus
        self._figures: dict[str, float] = {}

    def configure_optimizers(self) -> Optimizer:
        optimizer = optimizer_for(self._method, self.model, self.spec)
        self._peak_rates = [group["lr"] for group in optimizer.param_groups]
        return optimizer

    def train_dataloader(self) -> Steps:
        return self.steps

    def val_dataloader(self) -> HeldOutBatches:
        return HeldOutBatches(self._corpus.held_out, self.spec.batch)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # Each micro-batch moves when its turn comes.

    def training_step(self, step: Step) -> Tensor:
        optimizer: Any = self.optimizers()
        factor = rate_factor(self.spec, self.global_step, self.steps.total)
        for group, peak in zip(optimizer.param_groups, self._peak_rates, strict=False):
            group["lr"] = peak * factor
        loss = self._accumulate_gradients(step)
        if (penalty := self._method.penalty(self.model)) is not None:
            self.manual_backward(penalty)
        self._figures = {
            "epoch": (self.global_step + 1) / self.steps.per_epoch,
            "loss": float(loss),
            "lr": self.spec.learning_rate * factor,
            "trained_tokens": step.trained_tokens,
        }
        self._require_finite("The loss", self._figures["loss"], self.global_step + 1)
        optimizer.step()
        self._method.after_step(self.model, self.global_step - 1)
        optimizer.zero_grad()
        self.log("train_loss", loss, logger=False, batch_size=1)
        return loss

    def _accumulate_gradients(self, step: Step) -> Tensor:
        """Differentiate the mean loss over the whole step's trained tokens."""
        total, tokens = torch.zeros((), device=self.device), step.trained_tokens
        with self.forward_pass.active():
            for batch in step.micro_batches:
                losses = self.forward_pass.losses(batch)
                routing = 0 if losses.routing is None else losses.routing * sum(batch.trained)
                self.manual_backward((losses.total + routing) / tokens)
                total += losses.total.detach()
        return total / tokens

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
            scaler.unscale_(optimizer)  # Lightning leaves this to a fused optimizer, too late for clipping.
        self._figures["grad_norm"] = clip_gradients(optimizer, self.spec.clip)
        if scaler is None:  # With loss scaling, an overflow only skips the step.
            self._require_finite("The gradient norm", self._figures["grad_norm"], self.global_step + 1)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        log_figures(self.trainer, self._figures, STEP_PREFIX)
        # Lightning knows only fixed intervals, and the last step is always evaluated.
        done, every = self.global_step, self.spec.eval_every
        due = done == self.steps.total or (every is not None and done % every == 0)
        self.trainer.val_check_batch = 1 if due else sys.maxsize

    def on_validation_epoch_start(self) -> None:
        self.held_out = HeldOutLosses(losses=[], tokens=[])

    def validation_step(self, batch: MicroBatch) -> None:
        found = losses_on(self.forward_pass, [batch])
        self.held_out.losses += found.losses
        self.held_out.tokens += found.tokens

    def on_validation_epoch_end(self) -> None:
        loss = self.held_out.mean
        self._require_finite("The held-out loss", loss, self.global_step)
        if self.global_step == self.first_step:
            self.eval_loss_before = loss
        self.log("eval_loss", loss, logger=False)
        log_figures(self.trainer, {EVAL_LOSS_SERIES: loss})

    def _trained(self) -> dict[str, Tensor]:
        updated = {
            p for optimizer in self.trainer.optimizers for group in optimizer.param_groups for p in group["params"]
        }
        return {name: p for name, p in self.named_parameters() if p.requires_grad or p in updated}

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Only what is trained: the base is loaded again, and its 4-bit form would not reload anyway."""
        return {name: stored(parameter) for name, parameter in self._trained().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        for name, saved in state_dict.items():
            parameter = self.get_parameter(name)
            if parameter.shape != saved.shape:
                raise InputError(f"The checkpoint's {name} is {list(saved.shape)}, not {list(parameter.shape)}.")
            overwrite(parameter, saved)

    def snapshot(self) -> dict[str, Any]:
        """The trained weights, with their latest scores."""
        return {
            "state_dict": self.state_dict(),
            "method": self._method.state_dict(self.model),
            "held_out": self.held_out.model_dump(),
        }

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        self.load_state_dict(snapshot["state_dict"])
        self._method.load_state_dict(self.model, snapshot["method"])
        self.held_out = HeldOutLosses.model_validate(snapshot["held_out"])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= self.snapshot() | {"eval_loss_before": self.eval_loss_before, "first_step": self.first_step}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.restore(checkpoint)
        self.eval_loss_before, self.first_step = checkpoint["eval_loss_before"], checkpoint["first_step"]

    def workload(self, step: Step) -> Workload:
        lengths = [length for batch in step.micro_batches for length in batch.lengths]
        forward = self.forward_pass
        padded = [max(batch.lengths) for batch in step.micro_batches for _ in batch.lengths]
        computed = lengths if forward.packed_attention else padded
        prompts = len(step.micro_batches) if forward.packed_attention else len(lengths)
        head_rows = None if forward.head else sum(computed) + prompts * forward.prompt.embedded
        return Workload(lengths, step.trained_tokens, computed, head_rows, prompts)

    def rehearse_largest_step(self) -> None:
        """Both passes over the run's largest micro-batch, leaving no trace on training."""
        with isolate_rng():
            self._accumulate_gradients(self.steps.largest(padded=not self.forward_pass.packed_attention))
        self.zero_grad()
        self.trainer.optimizers[0].zero_grad()

    @staticmethod
    def _require_finite(what: str, value: float, step: int) -> None:
        if not math.isfinite(value):
            remedy = "Try a lower lr." if step else "Try another precision."
            raise DivergedError(f"{what} was {value} at step {step}. {remedy}")
