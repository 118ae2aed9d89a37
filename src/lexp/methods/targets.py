"""Choose and check the layers that an adapter goes on, for whatever architecture is loaded."""

import math
import re
from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from lexp.spec.errors import InputError

ALL_LINEAR, ALL_NORMS = "all-linear", "all-norms"
_UP_TO = re.compile(r"up to (\d+)")


def choose_targets(model: Any, targets: str | Sequence[str], key: str) -> str | list[str]:
    """As PEFT takes them. It would ignore a misspelt name as long as another one matched."""
    names = [targets] if isinstance(targets, str) else list(targets)
    if names == [ALL_NORMS]:
        norms = [name for name, layer in _weighted(model).items() if "norm" in type(layer).__name__.lower()]
        return sorted({name.rpartition(".")[2] for name in norms})
    if len(names) == 1 and (names[0] == ALL_LINEAR or not re.fullmatch(r"[\w.]+", names[0])):
        return names[0]  # A regular expression, unless it is PEFT's own word.
    for target in names:
        if not any(_matches(name, [target]) for name, _ in model.named_modules()):
            layers = sorted({n.rpartition(".")[2] for n, layer in _weighted(model).items() if _sides(layer)})
            raise InputError(f"{key}: this model has no layer '{target}'. It has {', '.join(layers)}.")
    return names


def fit_sizes(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """`up to N` becomes the largest number up to N that divides both sides of every adapted layer."""
    targets, head = options.get("target_modules"), model.get_output_embeddings()
    layers = [
        layer
        for name, layer in _weighted(model).items()
        if (_matches(name, targets) if isinstance(targets, list) else layer is not head)
    ]
    common = math.gcd(*(side for layer in layers for side in _sides(layer)))

    def fitted(value: Any) -> Any:
        found = _UP_TO.fullmatch(value) if isinstance(value, str) else None
        return max(n for n in range(1, int(found[1]) + 1) if common % n == 0) if found else value

    return {name: fitted(value) for name, value in options.items()}


def _weighted(model: Any) -> dict[str, nn.Module]:
    return {name: layer for name, layer in model.named_modules() if getattr(layer, "weight", None) is not None}


def _matches(name: str, targets: Sequence[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets)


def _sides(layer: nn.Module) -> tuple[int, ...]:
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    return tuple(layer.weight.shape) if isinstance(layer, Conv1D) else ()
