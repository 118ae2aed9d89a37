"""Frozen bases in 4 or 8 bits, through bitsandbytes."""

import importlib
import logging
import sys
from typing import Any

import torch
from transformers import BitsAndBytesConfig

from lexp.spec.groups import Quantization


def import_bitsandbytes() -> None:
    """On some CPUs its import downloads an inference kernel from the hub, unless `kernels` is absent."""
    if "bitsandbytes" in sys.modules:
        return
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels


def quantization_config(quantize: Quantization, products: torch.dtype) -> Any:
    if quantize == "int8":
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=products
    )


def keep_trainable(model: torch.nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # On such CPUs one evaluation would repack the layer, after which its gradients are wrong.
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
        if type(module).__name__ == "Linear8bitLt":
            module.register_forward_pre_hook(_keep_scales)
            # It warns of its cast to fp16 at every product.
            logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)


def _keep_scales(layer: Any, _: Any) -> None:
    """On a CPU, PEFT's DoRA leaves the weight looking unused, and the layer would replace its scales with None."""
    if layer.weight.SCB is None:
        layer.weight.CB = None
