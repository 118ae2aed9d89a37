"""The head and its loss on trained tokens only, a chunk at a time, so that full logits never exist.

Shape suffixes: N trained tokens, C a chunk of them, H hidden width, V vocabulary.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


@dataclass(frozen=True)
class LogitRule:
    """What a model's forward does to its head's output: a scale, then perhaps a soft cap."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits.mul_(self.scale)
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits


@dataclass(frozen=True)
class ChunkedHead:
    layer: nn.Linear
    rule: LogitRule
    chunk: int
    products: torch.dtype

    @contextmanager
    def intercepting(self) -> Iterator[list[Tensor]]:
        """Collect the head's input and hand it no rows, so the rest of the model's forward runs as it is."""
        inputs: list[Tensor] = []

        def intercept(_: nn.Module, args: tuple[Tensor]) -> Tensor:
            inputs.append(args[0])
            return args[0].detach()[..., :0, :]

        with self.layer.register_forward_pre_hook(intercept):
            yield inputs

    def loss(self, hidden_NH: Tensor, targets_N: Tensor) -> tuple[Tensor, Tensor]:
        """The summed cross entropy, and each token's, which carries no gradient."""
        weight, bias = self.layer.weight, self.layer.bias
        with torch.autocast(hidden_NH.device.type, enabled=False):
            losses: tuple[Tensor, Tensor] = _HeadLoss.apply(
                hidden_NH, weight, bias, targets_N, self, torch.is_grad_enabled()
            )
        return losses


class _HeadLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so nothing is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden_NH: Tensor,
        weight_VH: Tensor,
        bias_V: Tensor | None,
        targets_N: Tensor,
        head: ChunkedHead,
        training: bool,
    ) -> tuple[Tensor, Tensor]:
        grad_hidden, grad_weight, grad_bias = ctx.gradients = [
            torch.zeros_like(tensor, dtype=torch.float32) if training and needed and tensor is not None else None
            for tensor, needed in zip((hidden_NH, weight_VH, bias_V), ctx.needs_input_grad, strict=False)
        ]
        weight_VH = weight_VH.to(head.products)
        bias_V = None if bias_V is None else bias_V.to(head.products)
        losses_N = hidden_NH.new_empty(len(targets_N), dtype=torch.float32)

        for start in range(0, len(targets_N), head.chunk):
            rows = slice(start, start + head.chunk)
            hidden_CH = hidden_NH[rows].to(head.products)
            logits_CV = linear(hidden_CH, weight_VH, bias_V).float()
            losses_N[rows] = _cross_entropy_(logits_CV, targets_N[rows, None], head.rule, training)
            if not training:
                continue
            grad_CV = logits_CV.to(head.products)
            del logits_CV
            if grad_hidden is not None:
                grad_hidden[rows] = grad_CV @ weight_VH
            if grad_weight is not None and head.products == torch.float32:
                grad_weight.addmm_(grad_CV.T, hidden_CH)
            elif grad_weight is not None:
                grad_weight += grad_CV.T @ hidden_CH
            if grad_bias is not None:
                grad_bias += grad_CV.sum(0, dtype=torch.float32)
            del grad_CV

        ctx.mark_non_differentiable(losses_N)
        return losses_N.sum(), losses_N

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # Handing over the only reference lets autograd keep these tensors instead of copying them.
        gradients, ctx.gradients = ctx.gradients, None
        return *(grad if grad is None else grad.mul_(grad_total) for grad in gradients), None, None, None


def _cross_entropy_(logits_CV: Tensor, targets_C1: Tensor, rule: LogitRule, training: bool) -> Tensor:
    """Each row's loss. In training, the logits are overwritten with the loss's gradient."""
    rule.apply_(logits_CV)
    slope_CV = 1 - (logits_CV / rule.cap).square_() if rule.cap and training else None
    logits_CV -= logits_CV.amax(1, keepdim=True)
    chosen_C1 = logits_CV.gather(1, targets_C1)
    sums_C1 = logits_CV.exp_().sum(1, keepdim=True)
    if training:
        logits_CV.mul_(rule.scale / sums_C1).scatter_add_(1, targets_C1, torch.full_like(sums_C1, -rule.scale))
        if slope_CV is not None:
            logits_CV *= slope_CV
    return (sums_C1.log() - chosen_C1).squeeze(1)
