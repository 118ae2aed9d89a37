"""RMSNorm that keeps only its input for the backward pass.

Shape suffixes: T tokens, H hidden width.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from lexp.ops.extend import Extension, computes_as


class LeanNorm(Extension):
    weight: Tensor
    variance_epsilon: float

    @staticmethod
    def suits(module: nn.Module) -> bool:
        return computes_as(module, LlamaRMSNorm.forward)

    def forward(self, hidden: Tensor) -> Any:
        if torch.compiler.is_compiling() or hidden.dtype not in (self.weight.dtype, torch.float32):
            return super().forward(hidden)
        weight = self.weight.to(hidden.dtype)
        if hidden.is_cuda:  # Only there is torch's own a single kernel.
            with torch.autocast("cuda", enabled=False):
                return rms_norm(hidden, weight.shape, weight, self.variance_epsilon)
        return _RmsNorm.apply(hidden, weight, self.variance_epsilon)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden_TH: Tensor, weight_H: Tensor, epsilon: float) -> Tensor:
        length_T1 = torch.linalg.vector_norm(hidden_TH, dim=-1, keepdim=True, dtype=torch.float32)
        scale_T1 = length_T1.square_().div_(len(weight_H)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden_TH, weight_H, scale_T1)
        return torch.mul(hidden_TH, scale_T1).to(hidden_TH.dtype).mul_(weight_H)

    @staticmethod
    def backward(ctx: Any, grad_TH: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden_TH, weight_H, scale_T1 = ctx.saved_tensors
        grad_TH, weight_H = grad_TH * scale_T1, weight_H.float()
        both_TH = grad_TH * hidden_TH
        grad_weight_H = both_TH.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along_T1 = (both_TH @ weight_H)[..., None] * scale_T1.square()
        return grad_TH.mul_(weight_H).addcmul_(hidden_TH, along_T1, value=-1 / len(weight_H)), grad_weight_H, None
