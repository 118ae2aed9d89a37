"""Whether the disk has room for what a sweep will write."""

import shutil
from collections.abc import Sequence

from lexp.results.units import show_bytes
from lexp.spec.job import Prepared
from lexp.sweep.cell import Cell

_FP32 = 4
# Weights and Adam's two moments, in each of the two checkpoints kept and the one being written.
_STATE_COPIES, _CHECKPOINTS_AT_ONCE = 3, 3


def disk_warnings(cells: Sequence[tuple[Cell, Prepared]]) -> list[str]:
    warnings = []
    for output_dir in {cell.output_dir for cell, _ in cells}:
        needs = [_needs(cell, prepared) for cell, prepared in cells if cell.output_dir == output_dir]
        kept, passing = sum(kept for kept, _ in needs), max(passing for _, passing in needs)
        if kept + passing > (free := shutil.disk_usage(output_dir).free):
            warnings.append(
                f"The disk may be too small: {output_dir} has {show_bytes(free)} free, and this sweep keeps about "
                f"{show_bytes(kept)} and may need {show_bytes(passing)} more for checkpoints. "
                "Choose another output_dir, or set save_weights=false or checkpoint_interval=null."
            )
    return warnings


def _needs(cell: Cell, prepared: Prepared) -> tuple[int, int]:
    """The bytes that stay, and those held only while the cell runs."""
    spec = cell.spec
    weights = prepared.trainable * (_FP32 // 2 if spec.trains_in_half else _FP32)
    base = 0 if spec.model.pretrained or spec.method.trains_base else prepared.parameters * _FP32
    kept = spec.save_weights * (weights + base) + spec.keep_checkpoints * _STATE_COPIES * weights
    checkpoints = _CHECKPOINTS_AT_ONCE * bool(spec.checkpoint_every or spec.checkpoint_interval)
    return kept, checkpoints * _STATE_COPIES * weights + spec.keep_best * weights
