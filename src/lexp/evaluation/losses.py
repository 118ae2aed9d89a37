"""A model's loss on examples that it is not trained on."""

from collections.abc import Iterable

import torch

from lexp.data.micro_batch import MicroBatch
from lexp.ops.forward import Forward
from lexp.results.record import HeldOutLosses


@torch.no_grad()
def losses_on(forward: Forward, batches: Iterable[MicroBatch]) -> HeldOutLosses:
    """The model must be in evaluation mode."""
    found = HeldOutLosses(losses=[], tokens=[])
    with forward.active():
        for batch in batches:
            per_token = forward.losses(batch).per_token.cpu().double()
            found.losses += [float(example.sum()) for example in per_token.split(batch.trained)]
            found.tokens += batch.trained
    return found
