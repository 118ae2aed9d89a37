"""Merge a cell's adapter into its base, and measure what that does to the held-out loss."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lexp.data.micro_batch import MicroBatch
from lexp.data.store import load_examples
from lexp.devices.precision import DTYPES, Placement
from lexp.evaluation.losses import losses_on
from lexp.methods.saved import merged
from lexp.models.load import load_config, load_weights
from lexp.ops.forward import Forward
from lexp.results.folder import CellFolder
from lexp.spec.inputs import ModelFiles
from lexp.spec.schema import Spec


@dataclass(frozen=True)
class Merged:
    model: Any
    placement: Placement

    def held_out_loss(self, examples_file: Path) -> float:
        batches = (MicroBatch.of([example]) for example in load_examples(examples_file))
        return losses_on(Forward(self.model.eval(), self.placement), batches).mean


def merge_cell(cell: CellFolder, spec: Spec, base: ModelFiles, *, dequantize: bool) -> Merged:
    """With `dequantize`, the base is quantised as in training and then expanded again."""
    placement = Placement(
        torch.accelerator.current_accelerator(True) or torch.device("cpu"), DTYPES[spec.precision.dtype]
    )
    if placement.device.type != spec.hardware.kind:
        placement = Placement(torch.device("cpu"), placement.products)
    folder = base.folder if spec.model.pretrained else cell.random_base
    assert folder is not None
    quantize = spec.quantization if dequantize else "none"
    model = load_weights(spec.model, folder, load_config(spec.model, base), placement, trained=False, quantize=quantize)
    if quantize != "none":
        model = model.dequantize(dtype=placement.products)
    return Merged(merged(model, cell.weights), placement)
