"""Let a CPU stand in for another kind of device, so that a plan follows the code that this device would run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_pretended = ["cpu"]  # No context variable, since torch.compile must read it.


@contextmanager
def pretending(kind: str) -> Iterator[None]:
    _pretended.append(kind)
    try:
        yield
    finally:
        _pretended.pop()


def kind_of(device: torch.device) -> str:
    """Ask this wherever the kind of device decides how much memory the step takes."""
    return _pretended[-1] if device.type == "cpu" else device.type
