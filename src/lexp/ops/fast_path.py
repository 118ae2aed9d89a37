"""Choose the parts of the fast path that match the plain path on the loaded model, and apply them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import product
from operator import or_
from typing import Any

import torch
from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from lexp.compat.torch import cpu_has_kernels_for, forward_hooks
from lexp.devices.backend import kind_of
from lexp.devices.memory import is_out_of_memory
from lexp.models.family import PACK_WITH_IMAGES
from lexp.models.structure import all_tower_modules, find_head, uses_own_vision
from lexp.ops.attention import implementation_for
from lexp.ops.extend import extend, retract
from lexp.ops.forward import Forward
from lexp.ops.head import ChunkedHead, LogitRule
from lexp.ops.lora import FusedLora, link_siblings, with_random_updates
from lexp.ops.norm import LeanNorm
from lexp.ops.parity import ParityCheck, random_batch
from lexp.ops.rotary import LeanRotary
from lexp.ops.swiglu import LeanSwiGlu
from lexp.ops.token_rows import LeanTokenRows
from lexp.utils.errors import UnsupportedError

_SCALE_SETTINGS = ("logit_scale", "logits_scaling", "lm_head_multiplier", "output_multiplier")
_CAP_SETTINGS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_LEAN_LAYERS: dict[Any, str] = {
    LeanNorm: "norms",
    LeanSwiGlu: "feed-forwards",
    FusedLora: "adapters",
    LeanRotary: "rotary embedding",
    LeanTokenRows: "trainable tokens",
}
_NO_HEAD = "The head computes full logits for this model"
_NO_PACKING = "Batches are padded for this model"
_NO_SHARING = "A prompt with several answers is computed once for each for this model"


@dataclass(frozen=True)
class FastPath:
    """The parts of the fast path to use. Once checked, they can be applied to a copy that has no weights."""

    lean_layers: tuple[Any, ...] = ()
    rule: LogitRule | None = None
    attention: str | None = None
    sharing: bool = False
    """A model that numbers a row's positions itself can pass for packing, since RoPE is relative, and not for this."""

    @classmethod
    def of(cls, fast: Forward) -> "FastPath":
        lean = tuple(kind for kind in _LEAN_LAYERS if any(isinstance(m, kind) for m in fast.model.modules()))
        return cls(lean, fast.head.rule if fast.head else None, fast.packed_attention, fast.allows_sharing)

    @classmethod
    def assumed(cls, plain: Forward, longest: int) -> "FastPath | None":
        """Take every part unchecked, for a plan, which has no values. None if a part is sure to be left out."""
        try:
            _plain_head(plain)
            return cls(tuple(_LEAN_LAYERS), LogitRule(), _packed_attention(plain.model, longest), sharing=True)
        except UnsupportedError:
            return None

    def __or__(self, other: "FastPath") -> "FastPath":
        rule, attention = self.rule or other.rule, self.attention or other.attention
        return FastPath(self.lean_layers + other.lean_layers, rule, attention, self.sharing or other.sharing)

    def apply(self, plain: Forward, head_chunk: int | None) -> Forward:
        for module, kind in self._layers(plain.model):
            extend(module, kind)
        link_siblings(plain.model)
        layer, rows = _head_parts(plain)
        dtype = plain.placement.compute_dtype
        head = ChunkedHead(layer, self.rule, head_chunk, dtype, token_rows=rows) if self.rule else None
        return replace(plain, head=head, packed_attention=self.attention, allows_sharing=self.sharing)

    @contextmanager
    def applied(self, plain: Forward) -> Iterator[Forward]:
        layers = self._layers(plain.model)
        try:
            yield self.apply(plain, None)
        finally:
            for module, _ in layers:
                retract(module)

    def _layers(self, model: nn.Module) -> list[tuple[nn.Module, Any]]:
        unchecked = all_tower_modules(model)
        pairs = product((module for module in model.modules() if module not in unchecked), self.lean_layers)
        return [(module, kind) for module, kind in pairs if not isinstance(module, kind) and kind.suits(module)]


def fast_forward(
    plain: Forward, longest: int, head_chunk: int | None = None, trains_on: torch.device | None = None
) -> tuple[Forward, list[str]]:
    """Build the fastest exact forward for examples of up to `longest` tokens, and say why any part is left out.

    `trains_on` is the device that the model will move to, if it is checked on the host.
    """
    is_host_check = trains_on is not None and kind_of(trains_on) != "cpu" and plain.placement.device.type == "cpu"
    # Without kernels, a backward pass in half precision takes minutes for each billion weights.
    gradients = not is_host_check or cpu_has_kernels_for(plain.placement.compute_dtype)
    was_training = plain.model.training
    plain.model.eval()
    with torch.no_grad(), _without_outliers(plain.model), with_random_updates(plain.model):
        parts, reasons = _parts(plain, longest)
        check, path = ParityCheck(plain, gradients), reduce(or_, parts.values())
        if check.why_different(partial(path.applied, plain)):
            path = FastPath()
            for fallback_note, part in parts.items():
                if why := check.why_different(partial((path | part).applied, plain)):
                    reasons.append(f"{fallback_note}: {why}.")
                else:
                    path |= part
    plain.model.train(was_training)
    return path.apply(plain, head_chunk), reasons


def _parts(plain: Forward, longest: int) -> tuple[dict[str, FastPath], list[str]]:
    """List the candidate parts, each under its fallback note, and the reasons for those that are ruled out."""
    parts = {f"This model keeps its own {name}": FastPath((kind,)) for kind, name in _LEAN_LAYERS.items()}
    reasons = []
    try:
        parts[_NO_HEAD] = FastPath(rule=_logit_rule(plain, _plain_head(plain)))
    except UnsupportedError as why:
        reasons.append(f"{_NO_HEAD}: {why}.")
    try:
        parts[_NO_PACKING] = FastPath(attention=_packed_attention(plain.model, longest))
    except UnsupportedError as why:
        reasons.append(f"{_NO_PACKING}: {why}.")
    if _NO_PACKING in parts and not plain.prompt.length:
        if _ignores_positions(plain):
            reasons.append(f"{_NO_SHARING}: it does not follow the positions that it is given.")
        else:
            parts[_NO_SHARING] = FastPath(sharing=True)
    return parts, reasons


def _packed_attention(model: Any, longest: int) -> str:
    attention = implementation_for(model, longest)
    if uses_own_vision(model) and model.config.model_type not in PACK_WITH_IMAGES:
        raise UnsupportedError("its images may have attention or positions of their own, which packing would change")
    return attention


def _ignores_positions(plain: Forward) -> bool:
    """Whether other positions give the very same logits. Half precision's noise could hide that from `ParityCheck`."""
    batch = random_batch(plain.model, torch.Generator().manual_seed(0))
    tokens = batch.tokens[None, : batch.lengths[0]].to(plain.placement.device)
    # With no mask, Transformers would take each position 0 for the start of an example.
    run = partial(plain.model, input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False)
    try:
        with plain.placement.autocast():
            true, zeros = (run(position_ids=step * (torch.ones_like(tokens).cumsum(1) - 1)).logits for step in (1, 0))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return True
    return bool((true == zeros).all() and true.any())  # A plan's logits are all zero.


@contextmanager
def _without_outliers(model: nn.Module) -> Iterator[None]:
    """Turn off int8's outlier columns. They are picked over the whole batch, so padded and packed would differ."""
    states: list[Any] = [
        m.state for m in model.modules() if type(getattr(m, "state", None)).__name__ == "MatmulLtState"
    ]
    thresholds = [state.threshold for state in states]
    for state in states:
        state.threshold = 0.0
    try:
        yield
    finally:
        for state, threshold in zip(states, thresholds, strict=True):
            state.threshold = threshold


def _head_parts(plain: Forward) -> tuple[Any, nn.Module | None]:
    """The layer that makes the logits, inside PEFT's wrapper if it trains whole or in some rows, and those rows'."""
    head: Any = find_head(plain.model)
    if isinstance(head, ModulesToSaveWrapper):
        return head.modules_to_save[head.active_adapters[0]], None
    rows = getattr(head, "token_adapter", head)
    return (rows.base_layer, rows) if LeanTokenRows.suits(rows) else (head, None)


def _plain_head(plain: Forward) -> nn.Linear:
    layer, _ = _head_parts(plain)
    hooks = [hook for part in (find_head(plain.model) or nn.Module()).modules() for hook in forward_hooks(part)]
    if type(layer) is not nn.Linear or not all(getattr(hook, "only_casts", False) for hook in hooks):
        raise UnsupportedError("its head is not a plain linear layer")
    return layer


def _logit_rule(plain: Forward, layer: nn.Linear) -> LogitRule:
    """Find the model's logit scale and soft cap, by passing it known logits that are large enough to be capped."""
    known = torch.linspace(-100, 100, layer.out_features, device=plain.placement.device)

    def substitute(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        return known.expand_as(output).clone()

    tokens = random_batch(plain.model, torch.Generator().manual_seed(0)).tokens[None, :2]
    head: Any = find_head(plain.model)
    with head.register_forward_hook(substitute), plain.placement.autocast():
        returned = plain.model(input_ids=tokens.to(known.device), use_cache=False).logits[0, 0]

    config = plain.model.config.get_text_config()
    factors = [value for name in _SCALE_SETTINGS if (value := getattr(config, name, None))]
    caps = [value for name in _CAP_SETTINGS if (value := getattr(config, name, None))]
    for scale, cap in product([1.0, *factors, *(1 / factor for factor in factors)], [None, *caps]):
        rule = LogitRule(scale, cap)
        if returned.shape == known.shape and returned.float().allclose(rule.apply_(known.clone()), 1e-4, 1e-4):
            return rule
    raise UnsupportedError("its forward changes the logits in a way other than a scale or a soft cap")
