"""AdamW with bf16 moments and no master weights, which rounds stochastically so that small changes add up.

The moments need that as much as the weights: rounded to nearest, a decay of 0.999 would never change one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from lexp.devices.pretend import kind_of
from lexp.devices.shards import shard_of

_MOMENTS = ("exp_avg", "exp_avg_sq")
# The fp32 working copies are this long: a CPU's should fit its cache, and a GPU's should outlast a launch.
_SLICE_ON_CPU, _SLICE_ELSEWHERE = 2**17, 2**23


class AdamWBf16(Optimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas should be two numbers from 0 to below 1, not {betas}")
        super().__init__(params, {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay})
        self._seeds = torch.Generator().manual_seed(torch.initial_seed())

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, group)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)  # It casts the moments to their parameter's type.
        for state in self.state.values():
            state.update({name: state[name].bfloat16() for name in _MOMENTS})

    @torch.no_grad()
    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state.update(step=0, seed=int(torch.randint(2**31, (), generator=self._seeds)))
            state.update({name: torch.zeros_like(parameter, dtype=torch.bfloat16) for name in _MOMENTS})
        state["step"] = step = state["step"] + 1
        # A generator of its own leaves dropout's alone, and needs nothing more in a checkpoint.
        generator = torch.Generator(parameter.device).manual_seed(state["seed"] + step)
        lr, (beta1, beta2) = group["lr"], group["betas"]

        size = _SLICE_ON_CPU if kind_of(parameter.device) == "cpu" else _SLICE_ELSEWHERE
        tensors = [shard_of(tensor) for tensor in (parameter, parameter.grad, *(state[name] for name in _MOMENTS))]
        rows = max(1, size // max(1, tensors[0].shape[1:].numel()))
        for weight, gradient, *moments in zip(*(torch.atleast_1d(t).split(rows) for t in tensors), strict=True):
            gradient = gradient.float()
            mean = moments[0].float().lerp_(gradient, 1 - beta1)
            square = moments[1].float().mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
            spread = square.div(1 - beta2**step).sqrt_().add_(group["eps"])
            exact = weight.float().mul_(1 - lr * group["weight_decay"])
            exact.addcdiv_(mean, spread, value=-lr / (1 - beta1**step))
            noise = torch.randint(2**16, weight.shape, generator=generator, dtype=torch.int32, device=weight.device)
            for kept, value in zip((weight, *moments), (exact, mean, square), strict=True):
                kept.copy_(round_stochastically_(value, noise) if kept.dtype == torch.bfloat16 else value)


def round_stochastically_(exact: Tensor, noise: Tensor) -> Tensor:
    """bf16 is the upper half of fp32, so 16 random bits added to the lower half carry with just the right odds."""
    exact.view(torch.int32).add_(noise).bitwise_and_(-(2**16))
    return exact
