"""LoRA initialisations that read or change the base: which can run, and how they are saved."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from peft import PeftConfig
from peft.tuners.lora import LoraLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import load_file, save_file
from torch import Tensor

from lexp.models.structure import find_head
from lexp.spec.lora_init import CALIBRATED, CHANGE_THE_BASE, FAST_SVD, NEED_UNQUANTISED_WEIGHTS
from lexp.spec.schema import Spec
from lexp.utils.errors import InputError, UnsupportedError


def init_of(config: Any) -> str:
    return str(getattr(config, "init_lora_weights", True)).lower()


def is_fast_svd(config: Any) -> bool:
    return init_of(config).startswith(FAST_SVD)


def is_calibrated(config: Any) -> bool:
    return init_of(config) in CALIBRATED


def skipping_decomposition(model: Any, config: Any) -> AbstractContextManager[Any]:
    """Skip decomposing a base that has yet to be calibrated, or that gets its weights from one that was decomposed."""
    if model.device.type == "meta" and init_of(config) == "mica":
        return torch.device("meta")  # PEFT then skips the SVD, and still freezes B.
    skips = is_calibrated(config) or (model.device.type == "meta" and init_of(config).startswith(CHANGE_THE_BASE))
    return patch.object(config, "init_lora_weights", True) if skips else nullcontext()


def check_init(config: Any, spec: Spec) -> None:
    init = init_of(config)
    if config.peft_type.value == "ADALORA" and init not in ("true", "false"):
        raise UnsupportedError(f"AdaLoRA has its own initialisation, and would ignore {init}. Leave it out.")
    if is_calibrated(config) and not spec.method.uses_lora:
        raise UnsupportedError(f"method={spec.method.name} makes no pass over the data for {init}. Use method=lora.")
    if init.startswith(NEED_UNQUANTISED_WEIGHTS) and spec.quantization != "none":
        raise UnsupportedError(
            f"The initialisation {init} cannot read a base in {spec.quantization}. "
            "Use lora.init=loftq, olora or eva, or an unquantised base."
        )


def check_tied_head(adapted: Any) -> None:
    init, head = init_of(adapted.active_peft_config), find_head(adapted)
    is_tied = head is not None and hasattr(head, "lora_A") and head.weight is adapted.get_input_embeddings().weight
    if is_tied and init.startswith(CHANGE_THE_BASE):
        raise UnsupportedError(f"{init} would change the embeddings with the tied head. Do not adapt the head.")


def check_saved_init(config: Any, folder: Path) -> None:
    if is_fast_svd(config) or is_calibrated(config):
        raise InputError(
            f"The adapter in {folder} was trained on a base that init_lora_weights={init_of(config)} had changed, "
            "and that base cannot be rebuilt. Train it again with rerun=true, or convert it to a plain LoRA."
        )


def lora_layers(adapted: Any) -> dict[str, Any]:
    return {path: layer for path, layer in adapted.named_modules() if isinstance(layer, LoraLayer)}


def _factors(adapted: Any) -> dict[str, Tensor]:
    """Each A and B that has values, by its name in a saved adapter."""
    return {
        f"{path}.{side}.weight": factor.weight
        for path, layer in lora_layers(adapted).items()
        for side in ("lora_A", "lora_B")
        for factor in getattr(layer, side).values()
        if not factor.weight.is_meta
    }


def factors_of(adapted: Any) -> dict[str, Tensor]:
    """Copy each A and B to the host."""
    return {name: factor.detach().to("cpu", torch.float32, copy=True) for name, factor in _factors(adapted).items()}


def set_factors(adapted: Any, factors: dict[str, Tensor]) -> None:
    """Replace each A and B. PEFT's initialisations may have left them in the base's type, or on another device."""
    for name, factor in _factors(adapted).items():
        factor.data = factors[name].to(adapted.device, memory_format=torch.contiguous_format, copy=True)


def keep_initial_factors(adapted: Any) -> None:
    """Keep the initial A and B for `convert_to_plain_lora`."""
    adapted.initial_factors = factors_of(adapted)


def convert_to_plain_lora(adapted: Any, folder: Path) -> None:
    """Rewrite the saved adapter for the unchanged base, at twice the rank: BA - B₀A₀ = [B, -B₀][A; A₀].

    PEFT's own conversion drops every other trained weight, such as DoRA's magnitudes.
    """
    file, config = folder / SAFETENSORS_WEIGHTS_NAME, PeftConfig.from_pretrained(folder)
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    for name, initial in adapted.initial_factors.items():
        is_a = name.endswith("lora_A.weight")
        weights[name] = torch.cat([weights[name], initial if is_a else -initial], dim=0 if is_a else 1)
    save_file(weights, file, metadata={"format": "pt"})

    same_scale = 2**0.5 if config.use_rslora else 2
    config.init_lora_weights, config.r, config.lora_alpha = True, 2 * config.r, same_scale * config.lora_alpha
    config.rank_pattern = {name: 2 * rank for name, rank in config.rank_pattern.items()}
    config.alpha_pattern = {name: same_scale * alpha for name, alpha in config.alpha_pattern.items()}
    config.corda_config = config.astra_config = config.lora_ga_config = None
    config.save_pretrained(folder)
