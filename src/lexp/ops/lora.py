"""PEFT's plain LoRA layer, with the update added by its own product and not in further passes over the output.

Shape suffixes: T tokens, I inputs, O outputs, R rank.
"""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.functional import linear

from lexp.devices.precision import autocast_dtype
from lexp.devices.shards import shard_of
from lexp.ops.extend import Extension

_LINEAR_LAYERS = {"peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit"}


class FusedLora(Extension):
    @staticmethod
    def suits(module: nn.Module) -> bool:
        kind = f"{type(module).__module__}.{type(module).__name__}"
        if kind not in _LINEAR_LAYERS or not isinstance(module, LoraLayer):
            return False
        return not module.lora_variant and not any(module.lora_bias.values())

    def forward(self: Any, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or args or kwargs or not self._is_plain(inputs):
            return super().forward(inputs, *args, **kwargs)
        (name,) = self.active_adapters
        inputs_TI = inputs.flatten(0, -2)
        outputs_TO = self.base_layer(inputs_TI)
        if outputs_TO._is_view():  # As a quantised layer's is, which cannot be added to in place.
            outputs_TO = outputs_TO.clone()
        low_TR = linear(self.lora_dropout[name](inputs_TI), shard_of(self.lora_A[name].weight))
        outputs_TO.addmm_(low_TR, shard_of(self.lora_B[name].weight).to(low_TR.dtype).T, alpha=self.scaling[name])
        return outputs_TO.unflatten(0, inputs.shape[:-1])

    def _is_plain(self: Any, inputs: Tensor) -> bool:
        """One adapter, switched on, whose products have the base's type."""
        names = self.active_adapters
        if self.disable_adapters or self.merged or len(names) != 1 or names[0] not in self.lora_A or inputs.ndim < 2:
            return False
        return inputs.dtype == (autocast_dtype(inputs) or self.lora_A[names[0]].weight.dtype)
