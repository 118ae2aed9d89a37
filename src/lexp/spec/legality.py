"""Which combinations of settings can work."""

from lexp.spec.schema import Spec


def why_unsupported(spec: Spec) -> str | None:
    """The reason that a resolved spec cannot train, or None if it can."""
    if spec.method.trains_base and spec.quantization != "none":
        return (
            f"method={spec.method.name} trains the base weights, and quantize={spec.quantization} "
            "freezes them. Use an adapter method, or quantize=none."
        )
    if spec.precision.dtype == "fp16" and not spec.precision.mixed:
        return "fp16 needs fp32 trained weights for loss scaling. Use precision=fp16_mixed."
    if spec.hardware.kind == "mps" and spec.optimizer.target.startswith("bitsandbytes.optim.Paged"):
        return f"Apple devices have no paged memory for optimizer={spec.optimizer.name}. Use adamw8bit."
    return None
