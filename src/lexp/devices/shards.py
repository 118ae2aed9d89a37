"""The part of a tensor that this rank holds."""

from torch import Tensor
from torch.distributed.tensor import DTensor


def shard_of(tensor: Tensor) -> Tensor:
    """Gradients flow through it. A tensor that is not split is its own shard."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
