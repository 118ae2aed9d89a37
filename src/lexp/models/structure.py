"""Find a model's parts and count its parameters."""

from typing import Any

from torch import nn


def find_transformer(module: nn.Module) -> Any | None:
    """The outermost Transformers model inside any wrappers."""
    from transformers import PreTrainedModel

    return next((child for child in module.modules() if isinstance(child, PreTrainedModel)), None)


def find_head(module: nn.Module) -> nn.Module | None:
    transformer = find_transformer(module)
    head: nn.Module | None = transformer.get_output_embeddings() if transformer is not None else None
    return head


def logical_size(parameter: nn.Parameter) -> int:
    """The number of weights, though 4-bit storage packs two into an element."""
    quant_state = getattr(parameter, "quant_state", None)
    return int(quant_state.shape.numel()) if quant_state is not None else parameter.numel()


def count_parameters(module: nn.Module) -> dict[str, int]:
    parameters = list(module.parameters())
    return {
        "trainable_params": sum(logical_size(p) for p in parameters if p.requires_grad),
        "total_params": sum(logical_size(p) for p in parameters),
    }
