"""Find the layers that adapters and quantisation cannot treat as plain linear layers."""

import re

from torch import nn

from lexp.models.structure import find_blocks


def fused_experts(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that each stack one matrix of all a layer's experts, by their names."""
    return {
        f"{path}.{name}": parameter
        for path, module in _in_blocks(model).items()
        if type(module).__name__.endswith("Experts")
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3
    }


def routers(model: nn.Module) -> list[nn.Module]:
    return [module for module in _in_blocks(model).values() if type(module).__name__.endswith("Router")]


def bypassed_layers(model: nn.Module) -> list[str]:
    """Projections whose weights a Mamba mixer hands straight to its kernels, which would skip an adapter."""
    found = []
    for path, module in _in_blocks(model).items():
        kind = type(module).__name__
        if hasattr(module, "A_log") and re.search("Mamba|Mixer", kind):
            names = ("dt_proj",) if kind.startswith("Jamba") else ("dt_proj", "out_proj", "x_proj")
            found += [f"{path}.{name}" for name in names if hasattr(module, name)]
    return found


def _in_blocks(model: nn.Module) -> dict[str, nn.Module]:
    inside = {module for block in find_blocks(model) for module in block.modules()}
    return {path: module for path, module in model.named_modules() if module in inside}
