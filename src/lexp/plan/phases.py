"""Hooks that tell a ledger where in the step it is, and which tensors are weights, gradients and logits."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from lexp.models.structure import find_blocks, find_head
from lexp.plan.ledger import Ledger
from lexp.plan.peaks import HEAD


class Phases:
    """The first and last block go by those names, so that a phase means the same in a model of any depth."""

    def __init__(self, model: nn.Module, ledger: Ledger) -> None:
        self._ledger = ledger
        self._watched: Any = WeakIdKeyDictionary()
        blocks = find_blocks(model)
        for index, block in enumerate(blocks):
            name = "last block" if block is blocks[-1] else f"block {index}"
            block.register_forward_pre_hook(partial(self._before_block, name))
            block.register_forward_hook(partial(self._after_block, name))
        if (head := find_head(model)) is not None:
            head.register_forward_pre_hook(self._before_head)
        self._watch(model)

    def _watch(self, module: nn.Module) -> None:
        """FSDP puts whole weights in place of their shards while a module runs."""
        self._ledger.label(module.parameters(), "weights")
        for parameter in module.parameters():
            if parameter.requires_grad and parameter not in self._watched:
                self._watched[parameter] = parameter.register_hook(self._found_gradient)

    def _found_gradient(self, gradient: Tensor) -> None:
        self._ledger.label([gradient], "gradients")

    def _before_block(self, name: str, block: nn.Module, _: Any) -> None:
        self._ledger.enter_phase(name)
        self._watch(block)

    def _after_block(self, name: str, _: nn.Module, __: Any, output: Any) -> None:
        if name == "last block":
            self._ledger.enter_phase(HEAD)
        if (hidden := tree_leaves(output)[0]).requires_grad:
            hidden.register_hook(lambda _: self._ledger.enter_phase(f"{name} backward"))

    def _before_head(self, head: nn.Module, inputs: tuple[Tensor]) -> None:
        self._watch(head)
        self._ledger.making = "logits"
        if inputs[0].requires_grad:
            inputs[0].register_hook(lambda _: setattr(self._ledger, "making", "activations"))
