"""Build the configured optimizer."""

import inspect
from typing import Any

from torch.optim import Optimizer

from lexp.models.quantize import import_bitsandbytes
from lexp.spec import user_code
from lexp.spec.errors import InputError
from lexp.spec.schema import Spec


def build_optimizer(spec: Spec, groups: list[dict[str, Any]], lr: float) -> Optimizer:
    if _is_bitsandbytes(spec):
        import_bitsandbytes()
    optimizer_class = user_code.load(spec.optimizer.target)
    options = dict(spec.optimizer.args)
    for key in {"lr", "weight_decay"} & options.keys():
        raise InputError(f"optimizer.args.{key} would be overruled. Set the key {key} itself.")
    if spec.fast and "fused" in inspect.signature(optimizer_class).parameters and "foreach" not in options:
        options.setdefault("fused", True)
    try:
        optimizer: Optimizer = optimizer_class(groups, lr=lr, **options)
    except (TypeError, ValueError) as error:
        raise InputError(f"optimizer={spec.optimizer.name} refuses its settings: {error}") from error
    return optimizer


def optimizer_notes(spec: Spec) -> list[str]:
    notes = []
    if _is_bitsandbytes(spec) and ".Paged" in spec.optimizer.target:
        notes.append(
            f"optimizer={spec.optimizer.name} ran unpaged: a CPU has no other memory to page to."
            if spec.hardware.kind == "cpu"
            else "Paged optimizer state lies outside torch's allocator, so the memory figures leave it out."
        )
    if spec.method.trains_base and spec.precision.dtype == "bf16" and not spec.precision.mixed:
        notes.append("Weights in bf16 round small updates away; precision=bf16_mixed keeps them.")
    return notes


def _is_bitsandbytes(spec: Spec) -> bool:
    return spec.optimizer.target.startswith("bitsandbytes.")
