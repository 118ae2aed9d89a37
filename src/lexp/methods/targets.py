"""Choose and check the layers that an adapter goes on, for whatever architecture is loaded."""

import math
import re
from collections.abc import Sequence
from typing import Any

from peft import PEFT_TYPE_TO_TUNER_MAPPING
from peft.tuners.lora import LoraLayer
from peft.utils import constants
from torch import nn
from transformers.pytorch_utils import Conv1D

from lexp.models.structure import bypassed_layers, find_head, find_towers, fused_experts, routers, tower_modules
from lexp.utils.errors import InputError

ALL_LINEAR, ALL_NORMS = "all-linear", "all-norms"
_UP_TO = re.compile(r"up to (\d+)")


def choose_targets(model: Any, targets: str | Sequence[str], key: str) -> str | list[str]:
    """Check targets and put them in PEFT's form. PEFT ignores a misspelt name as long as another one matches."""
    names = [targets] if isinstance(targets, str) else list(targets)
    if names == [ALL_NORMS]:
        norms = [name for name, layer in _weighted_layers(model).items() if "norm" in type(layer).__name__.lower()]
        return sorted({name.rpartition(".")[2] for name in norms})
    if len(names) == 1 and (names[0] == ALL_LINEAR or not re.fullmatch(r"[\w.]+", names[0])):
        return names[0]  # A regular expression, unless it is PEFT's keyword.
    for target in names:
        if not any(_matches(name, [target]) for name in _text_layers(model)):
            layers = sorted({n.rpartition(".")[2] for n, layer in _weighted_layers(model).items() if _shape(layer)})
            raise InputError(f"{key}: this model has no layer '{target}'. It has {', '.join(layers)}.")
    return names


def narrow_targets(model: Any, peft_type: str, options: dict[str, Any]) -> dict[str, Any]:
    """Name each layer in full, where PEFT's own matching would reach one that must have no adapter."""
    if find_towers(model):
        defaults = _default_targets(model, peft_type)
        options = options | {key: value for key, value in defaults.items() if not options.get(key)}
    narrowed = dict(options)
    for key in ("target_modules", "feedforward_modules"):
        if targets := options.get(key):
            matched, wanted = _matched_layers(model, targets), suitable_layers(model, targets)
            if matched and not wanted:
                raise InputError(f"The targets {targets} match no layer of the language model that can be adapted.")
            narrowed[key] = targets if wanted == matched else in_chosen_blocks(wanted, options)
    inner, outer = (narrowed.get(key) for key in ("feedforward_modules", "target_modules"))
    if isinstance(inner, list) and outer != options.get("target_modules") and inner == options["feedforward_modules"]:
        narrowed["feedforward_modules"] = in_chosen_blocks(suitable_layers(model, inner), options)  # Named alike.
    return narrowed


def in_chosen_blocks(names: list[str], options: dict[str, Any]) -> list[str]:
    """Filter names by `layers_to_transform`, which PEFT does not apply to a layer that is named in full."""
    if (chosen := options.get("layers_to_transform")) in (None, []):
        return names
    numbers, lists = (_as_list(value) for value in (chosen, options.get("layers_pattern") or "[^.]+"))
    block = re.compile(rf"(?:^|\.)(?:{'|'.join(lists)})\.(\d+)\.")
    if not (kept := [name for name in names if (found := block.search(name)) and int(found[1]) in numbers]):
        raise InputError(f"method.args.layers_to_transform={chosen} leaves no layer to adapt.")
    return kept


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def suitable_layers(model: Any, targets: str | Sequence[str]) -> list[str]:
    """The full names of the language model's layers that `targets` matches and that can be adapted."""
    text_layers = _text_layers(model)
    unsuitable = set()
    if targets == ALL_LINEAR:  # A router that is a linear layer returns more than its matmul.
        router_layers = routers(model)
        unsuitable = {*bypassed_layers(model), *(name for name, layer in text_layers.items() if layer in router_layers)}
    return [name for name in _matched_layers(model, targets) if name in text_layers and name not in unsuitable]


def expert_settings(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Settings that put LoRA on fused experts, as PEFT does for some models only. Gate-up gets twice the rank."""
    names = sorted({".".join(name.split(".")[-2:]) for name in fused_experts(model)})
    settings: dict[str, Any] = {"target_parameters": names}
    for key, value in (("rank_pattern", options["r"]), ("alpha_pattern", options["lora_alpha"])):
        own = options.get(key) or {}
        settings[key] = own | {name: own.get(name, 2 * value) for name in names if name.endswith("gate_up_proj")}
    return settings


def keep_targets_off_experts(adapted: Any) -> None:
    """Save targets by full name: on loading, PEFT would take a shared expert's `down_proj` for every expert's."""
    config, base = adapted.active_peft_config, adapted.get_base_model()
    if config.peft_type.value == "LORA" and not config.target_parameters and fused_experts(base):
        config.target_modules = {name for name, layer in base.named_modules() if isinstance(layer, LoraLayer)}


def fit_sizes(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Replace `up to N` with the largest number up to N that divides both sides of every adapted layer."""
    targets, head = options.get("target_modules"), find_head(model)
    layers = [
        layer
        for name, layer in _weighted_layers(model).items()
        if (_matches(name, targets) if isinstance(targets, list) else layer is not head)
    ]
    common = math.gcd(*(side for layer in layers for side in _shape(layer)))

    def fitted(value: Any) -> Any:
        found = _UP_TO.fullmatch(value) if isinstance(value, str) else None
        return max(n for n in range(1, int(found[1]) + 1) if common % n == 0) if found else value

    return {name: fitted(value) for name, value in options.items()}


def _default_targets(model: Any, peft_type: str) -> dict[str, Any]:
    """PEFT's default targets for a multimodal model, or else those for its language model."""
    tuner = next((tuner for kind, tuner in PEFT_TYPE_TO_TUNER_MAPPING.items() if kind.value == peft_type), None)
    tables = {"target_modules": getattr(tuner, "target_module_mapping", {})}
    if peft_type == "IA3":
        tables["target_modules"] = constants.TRANSFORMERS_MODELS_TO_IA3_TARGET_MODULES_MAPPING
        tables["feedforward_modules"] = constants.TRANSFORMERS_MODELS_TO_IA3_FEEDFORWARD_MODULES_MAPPING
    kinds = model.config.get_text_config().model_type, model.config.model_type
    return {key: table[kind] for key, table in tables.items() for kind in kinds if kind in table}


def _matched_layers(model: Any, targets: str | Sequence[str]) -> list[str]:
    layers, head = dict(model.named_modules()), find_head(model)
    if targets == ALL_LINEAR:
        return [name for name, layer in layers.items() if _shape(layer) and layer is not head]
    if isinstance(targets, str):
        return [name for name in layers if re.fullmatch(targets, name)]
    return [name for name in layers if _matches(name, targets)]


def _text_layers(model: Any) -> dict[str, nn.Module]:
    in_towers = tower_modules(model)
    return {name: layer for name, layer in model.named_modules() if layer not in in_towers}


def _weighted_layers(model: Any) -> dict[str, nn.Module]:
    return {name: layer for name, layer in _text_layers(model).items() if getattr(layer, "weight", None) is not None}


def _matches(name: str, targets: Sequence[str]) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in targets)


def _shape(layer: nn.Module) -> tuple[int, ...]:
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    return tuple(layer.weight.shape) if isinstance(layer, Conv1D) else ()
