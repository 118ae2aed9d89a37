"""Compute a micro-batch's loss. With no options this is the plain padded Transformers forward."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from torch.nn.utils.rnn import pad_sequence

from lexp.compat.transformers import attention_implementation
from lexp.data.micro_batch import IGNORED, MicroBatch
from lexp.devices.backend import to_device_async
from lexp.devices.precision import Placement
from lexp.models.family import family_of
from lexp.models.structure import LearnedPrompt, learned_prompt
from lexp.models.vision.processed import ProcessedImages
from lexp.ops.attention import Packing
from lexp.ops.head import ChunkedHead
from lexp.ops.lora import caching_adapters
from lexp.ops.neftune import noisy_embeddings
from lexp.ops.shared_prefix import SharedRow


class Losses(NamedTuple):
    total: Tensor
    """Cross entropy summed over the trained tokens."""
    per_token: Tensor
    routing: Tensor | None
    """A mixture of experts' weighted balancing loss, if its config asks for one."""


class LogProbs(NamedTuple):
    per_sequence: Tensor
    """Summed over each sequence's trained tokens, with a gradient."""
    routing: Tensor | None


class _Run(NamedTuple):
    outputs: Tensor
    """Each position's logits, or its hidden state if the head is chunked."""
    scored: Tensor
    """The position of each distinct prediction."""
    targets: Tensor
    predictions: Tensor | None
    """Which of those each trained token is, if sequences share some."""
    routing: Tensor | None

    def each_token(self, distinct: Tensor) -> Tensor:
        return distinct if self.predictions is None else distinct.index_select(0, self.predictions)


@dataclass(frozen=True)
class Forward:
    model: Any
    placement: Placement
    packed_attention: str | None = None
    """The attention implementation for examples laid end to end. None pads them."""
    head: ChunkedHead | None = None
    fixed_shapes: bool = False
    """Every training example has the same length."""
    around: Callable[[], AbstractContextManager[Any]] = nullcontext
    """A context for each forward pass that will be differentiated."""
    blank_image: MicroBatch | None = None
    """Added to a batch that has no image, so that a trained tower has a gradient on every rank and at every step."""
    neftune: float | None = None
    allows_sharing: bool = True
    """False for a model that goes wrong when a row holds a shared start once."""
    loss_dtype: torch.dtype = torch.float32
    """The precision of the softmax over full logits. A chunked head has its own."""

    @contextmanager
    def active(self) -> Iterator[None]:
        """Wrap a step's forward and backward passes: adapters are cast once, and recomputed blocks attend again."""
        packed = self.packed_attention
        with attention_implementation(self.model.config, packed) if packed else nullcontext(), caching_adapters():
            yield

    @cached_property
    def prompt(self) -> LearnedPrompt:
        return learned_prompt(self.model)

    @cached_property
    def _sees_later_tokens(self) -> bool:
        """Whether a layer is not causal, so that a shared start would differ between the sides."""
        return any(getattr(module, "sees_later_tokens", False) for module in self.model.modules())

    def completed(self, batch: MicroBatch) -> MicroBatch:
        """The batch as the model will get it."""
        needs_image = batch.pixels is None and torch.is_grad_enabled()
        return batch.followed_by(self.blank_image) if self.blank_image and needs_image else batch

    @property
    def can_share(self) -> bool:
        """Whether the starts that sides share can be computed once. A balancing loss would then count fewer tokens."""
        if not (self.packed_attention and self.allows_sharing) or self.prompt.length or self._sees_later_tokens:
            return False
        return not getattr(self.model.config.get_text_config(), "output_router_logits", False)

    def shares_prefixes(self, batch: MicroBatch) -> bool:
        """Whether this batch's are. NEFTune's noise differs between the sides, and images are placed in whole ones."""
        is_noisy = bool(self.neftune and batch.seeds)
        return any(batch.shared) and self.can_share and not is_noisy and self.completed(batch).pixels is None

    def row_shape(self, batch: MicroBatch) -> tuple[int, int]:
        """The rows and columns of tokens that the model will get."""
        if not self.packed_attention:
            return len(batch.lengths), max(batch.lengths)
        return 1, sum(batch.lengths) - sum(batch.shared) * self.shares_prefixes(batch)

    def losses(self, batch: MicroBatch) -> Losses:
        with self._running(batch) as run:
            if self.head is None:
                per_token = self._plain_losses(run)
                return Losses(per_token.sum(), per_token.detach(), run.routing)
            trained = run.each_token(run.scored)
            return Losses(*self.head.loss(run.outputs[trained], run.each_token(run.targets)), run.routing)

    def token_log_probs(self, batch: MicroBatch) -> tuple[Tensor, Tensor | None]:
        """Return each trained token's log-probability, with a gradient, and any balancing loss."""
        with self._running(batch) as run:
            if self.head is None:
                return -self._plain_losses(run), run.routing
            return -run.each_token(self.head.token_losses(run.outputs[run.scored], run.targets)), run.routing

    def log_probs(self, batch: MicroBatch) -> LogProbs:
        per_token, routing = self.token_log_probs(batch)
        return LogProbs(torch.stack([each.sum() for each in per_token.split(batch.trained)]), routing)

    def logits(self, batch: MicroBatch) -> Tensor:
        """Return the logits that predict each trained token, in fp32, and with a gradient."""
        with self._running(batch) as run:
            rows = run.outputs[run.each_token(run.scored)]
            return rows.float() if self.head is None else self.head.whole_logits(rows)

    def targets(self, batch: MicroBatch) -> Tensor:
        """Return the trained tokens on the device, in the order of `logits`."""
        return to_device_async(batch.targets[batch.targets != IGNORED], self.placement.device)

    def _plain_losses(self, run: "_Run") -> Tensor:
        if run.predictions is not None or self.loss_dtype == torch.float64:  # Only the scored rows, to save memory.
            logits = run.outputs[run.scored].to(self.loss_dtype)
            return run.each_token(cross_entropy(logits, run.targets, reduction="none"))
        targets = run.targets.new_full([len(run.outputs)], IGNORED).index_copy_(0, run.scored, run.targets)
        return cross_entropy(run.outputs.to(self.loss_dtype), targets, reduction="none")[run.scored]

    @contextmanager
    def _running(self, batch: MicroBatch) -> Iterator["_Run"]:
        """Run the model, and yield what it gave, for the head or the loss to take in the same context."""
        device, family = self.placement.device, family_of(self.model.config)
        batch = self.completed(batch)
        pixels = batch.pixels if batch.pixels is None or isinstance(batch.pixels, Tensor) else batch.pixels.load()
        row = SharedRow.of(batch) if self.shares_prefixes(batch) else None
        tokens = self._pack_or_pad(batch, batch.tokens if row is None else batch.tokens[row.kept])
        with (
            noisy_embeddings(self.model, batch, self.neftune),
            self.around() if torch.is_grad_enabled() else nullcontext(),
            self.placement.autocast(),
            family.inputs(self.model, tokens, pixels, device) as inputs,
        ):
            if self.packed_attention and isinstance(pixels, ProcessedImages):
                positions = family.packed_positions(self.model, list(batch.tokens.split(batch.lengths)), pixels)
                inputs |= {} if positions is None else {"position_ids": to_device_async(positions, device)}
            run = self._packed(batch, inputs, row) if self.packed_attention else self._padded(batch, inputs)
            # Found on the host, to avoid a device synchronisation.
            places = self._trained(batch) if row is None else (row.scored, row.targets)
            scored, targets = (to_device_async(each, device) for each in places)
            predictions = None if row is None else to_device_async(row.predictions, device)
            with ExitStack() as hooks:
                hidden = hooks.enter_context(self.head.intercepting()) if self.head else []
                output = run(use_cache=False)
            routing = getattr(output, "aux_loss", None)
            weight = getattr(self.model.config.get_text_config(), "router_aux_loss_coef", 0.0)
            outputs = (hidden.pop() if self.head else output.logits).flatten(0, -2)
            yield _Run(outputs, scored, targets, predictions, weight * routing if isinstance(routing, Tensor) else None)

    def _trained(self, batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """The positions that predict a trained token, and those tokens."""
        targets = self._pack_or_pad(batch, batch.targets, IGNORED)
        targets = pad(targets, (self.prompt.embedded, 0), value=IGNORED).flatten()
        trained = (targets != IGNORED).nonzero().squeeze(1)
        return trained, targets[trained]

    def _pack_or_pad(self, batch: MicroBatch, flat: Tensor, padding: int = 0) -> Tensor:
        if self.packed_attention:
            return flat[None]
        return pad_sequence(list(flat.split(batch.lengths)), batch_first=True, padding_value=padding)

    def _packed(self, batch: MicroBatch, inputs: dict[str, Any], row: SharedRow | None) -> Callable[..., Any]:
        device, prompt, model = self.placement.device, self.prompt, self.model
        positions = [torch.arange(prompt.length, prompt.length + length) for length in batch.lengths]
        position_ids = torch.cat([torch.arange(prompt.embedded), *positions])
        packing = Packing.of(batch.lengths, device, prompt.length, self.fixed_shapes)
        if row is not None:
            sharing = to_device_async(row.spread, device), to_device_async(row.kept, device)
            position_ids, packing = position_ids[row.kept], replace(packing, width=0, sharing=sharing)
        inputs = {"position_ids": to_device_async(position_ids[None], device), "packing": packing, **inputs}
        if not prompt.length:
            return partial(model, **inputs)
        # Bypass PEFT's wrapper, which would drop the positions.
        if prompt.embedded:
            embedded = model.word_embeddings(inputs.pop("input_ids"))
            inputs["inputs_embeds"] = torch.cat([model.get_prompt(1).to(embedded.dtype), embedded], dim=1)
        else:
            inputs["past_key_values"] = model.get_prompt(1)
        return partial(model.get_base_model(), **inputs)

    def _padded(self, batch: MicroBatch, inputs: dict[str, Any]) -> Callable[..., Any]:
        mask = self._pack_or_pad(batch, torch.ones_like(batch.tokens)).to(self.placement.device)
        return partial(self.model, attention_mask=mask, **inputs)
