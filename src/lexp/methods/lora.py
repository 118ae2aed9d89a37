from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig, get_peft_model

from lexp.methods.base import Method
from lexp.methods.saved import with_adapter
from lexp.spec.errors import InputError, one_line
from lexp.spec.schema import Spec


class Lora(Method):
    """PEFT's LoRA, shaped by the `lora.*` keys. `options` are further arguments of its LoraConfig."""

    def __init__(self, **options: Any) -> None:
        self.options = options

    def prepare(self, model: Any, spec: Spec) -> Any:
        lora = spec.lora
        _check_targets(model, lora.targets)
        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=lora.rank,
            lora_alpha=lora.alpha,
            lora_dropout=lora.dropout,
            target_modules="all-linear" if lora.targets == ["all-linear"] else lora.targets,
            **self.options,
        )
        try:
            return _without_casts(get_peft_model(model, config), spec)
        except ValueError as error:
            raise InputError(f"PEFT cannot adapt this model. {one_line(error)}") from error

    def prepare_from(self, model: Any, adapter: Path, spec: Spec) -> Any:
        if (kind := PeftConfig.from_pretrained(adapter).peft_type.value) != "LORA":
            raise InputError(f"model.adapter is of type {kind}, which method={spec.method.name} cannot train.")
        return _without_casts(with_adapter(model, adapter, lora_dropout=spec.lora.dropout), spec)

    def save(self, model: Any, folder: Path) -> None:
        # The base's embeddings never change, and PEFT's own check for that asks the hub.
        model.save_pretrained(folder, save_embedding_layers=False)


def _without_casts(adapted: Any, spec: Spec) -> Any:
    """Autocast would cast the adapters' input straight back."""
    for module in adapted.modules():
        if spec.precision.mixed and hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False
    return adapted


def _check_targets(model: Any, targets: list[str]) -> None:
    """PEFT ignores a misspelt target as long as another one matches."""
    names = [name for name, module in model.named_modules() if getattr(module, "weight", None) is not None]
    for target in targets:
        if targets != ["all-linear"] and not any(f".{name}".endswith(f".{target}") for name in names):
            layers = sorted({n.rpartition(".")[2] for n in names if model.get_submodule(n).weight.ndim == 2})
            raise InputError(f"lora.targets: this model has no layer '{target}'. It has {', '.join(layers)}.")
