"""From a micro-batch to its loss. With no options this is the plain padded Transformers forward."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from lexp.data.batches import IGNORED, MicroBatch
from lexp.devices.precision import Placement
from lexp.ops.attention import Packing, attention_implementation
from lexp.ops.head import ChunkedHead


class Losses(NamedTuple):
    total: Tensor
    """Cross entropy summed over the trained tokens."""
    per_token: Tensor
    routing: Tensor | None
    """A mixture of experts' weighted balancing loss, if its config asks for one."""


@dataclass(frozen=True)
class Forward:
    model: Any
    placement: Placement
    packed_attention: str | None = None
    """The attention implementation for examples laid end to end. None pads them."""
    head: ChunkedHead | None = None

    def active(self) -> AbstractContextManager[None]:
        """Enclose the forward and the backward pass in this, since recomputed blocks attend again."""
        if self.packed_attention is None:
            return nullcontext()
        return attention_implementation(self.model.config, self.packed_attention)

    def losses(self, batch: MicroBatch) -> Losses:
        device = self.placement.device
        inputs, targets = self._packed(batch) if self.packed_attention else self._padded(batch)
        # Found on the host, where it needs no wait for the device.
        trained = (targets != IGNORED).nonzero().squeeze(1).to(device)
        targets = targets.to(device)
        with self.placement.autocast():
            if self.head is None:
                output = self.model(**inputs, use_cache=False)
                every = cross_entropy(output.logits.float().flatten(0, 1), targets, reduction="none")
                total, per_token = every.sum(), every.detach()[trained]
            else:
                with self.head.intercepting() as hidden:
                    output = self.model(**inputs, use_cache=False)
                total, per_token = self.head.loss(hidden.pop().flatten(0, -2)[trained], targets[trained])
        routing = getattr(output, "aux_loss", None)
        weight = getattr(self.model.config.get_text_config(), "router_aux_loss_coef", 0.0)
        return Losses(total, per_token, weight * routing if isinstance(routing, Tensor) else None)

    def _packed(self, batch: MicroBatch) -> tuple[dict[str, Any], Tensor]:
        device = self.placement.device
        positions = torch.cat([torch.arange(length) for length in batch.lengths])
        return {
            "input_ids": batch.tokens[None].to(device),
            "position_ids": positions[None].to(device),
            "packing": Packing.of(batch.lengths, device),
        }, batch.targets

    def _padded(self, batch: MicroBatch) -> tuple[dict[str, Any], Tensor]:
        def pad(flat: Tensor, value: int) -> Tensor:
            return pad_sequence(list(flat.split(batch.lengths)), batch_first=True, padding_value=value)

        device = self.placement.device
        return {
            "input_ids": pad(batch.tokens, 0).to(device),
            "attention_mask": pad(torch.ones_like(batch.tokens), 0).to(device),
        }, pad(batch.targets, IGNORED).flatten()
