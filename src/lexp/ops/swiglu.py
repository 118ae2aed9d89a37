"""A SwiGLU feed-forward whose product keeps only its two inputs for the backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.models.llama.modeling_llama import LlamaMLP

from lexp.ops.extend import Extension, computes_as


class LeanSwiGlu(Extension):
    gate_proj: Callable[[Tensor], Tensor]
    up_proj: Callable[[Tensor], Tensor]
    down_proj: Callable[[Tensor], Tensor]

    @staticmethod
    def suits(module: nn.Module) -> bool:
        return computes_as(module, LlamaMLP.forward) and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation")

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_proj(hidden), self.up_proj(hidden)))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or gate.dtype != up.dtype:
        return silu(gate) * up
    product: Tensor = _SwiGlu.apply(gate, up)
    return product


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = grad * up
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, silu(gate).mul_(grad)
