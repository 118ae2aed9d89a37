"""Turn what was asked for into the settings in use."""

from lexp.spec.groups import LoraSpec
from lexp.spec.machine import Device, choose_precision, describe_hardware
from lexp.spec.schema import Spec


def resolve(asked: Spec, device: Device) -> Spec:
    """Decide every `auto`, and reset what this cell ignores, so that equal cells have equal specs."""
    return asked.model_copy(
        update={
            "hardware": describe_hardware(asked.hardware, device),
            "precision": choose_precision(asked.precision, device),
            "lora": asked.lora if asked.method.uses_lora else LoraSpec(),
            "lr": asked.lr or asked.method.rates[asked.optimizer.family],
            "quantize": asked.quantization,
            "epochs": None if asked.steps else asked.epochs or 1.0,
            "global_batch": max(asked.global_batch, asked.batch),
            "callbacks": {name: plugin for name, plugin in asked.callbacks.items() if plugin},
            "loggers": {name: plugin for name, plugin in asked.loggers.items() if plugin},
        }
    )


def ignores(spec: Spec, key: str) -> bool:
    return key.startswith("lora.") and not spec.method.uses_lora
