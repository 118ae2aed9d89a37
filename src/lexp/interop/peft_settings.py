"""Settings in the terms of PEFT's method comparison, and back."""

import json
from typing import Any

from pydantic import Field

from lexp.interop.base import Record
from lexp.interop.fields import Count, Fields
from lexp.interop.finished import FinishedCell

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_QUANTISED = {"nf4": "int4", "fp4": "int4", "int8": "int8"}
_OWN_OPTIMIZERS = {"lorafa": "lora-fa", "loraplus": "lora+"}
_SAME = {
    "batch": "batch_size",
    "steps": "max_steps",
    "eval_every": "eval_steps",
    "seq_len": "max_seq_length",
    "seed": "seed",
    "clip": "grad_norm_clip",
    "compile": "compile",
}
_LORA = {"rank": "r", "alpha": "lora_alpha", "dropout": "lora_dropout", "targets": "target_modules"}


class TrainConfig(Fields):
    model_id: str
    batch_size: Count
    dtype: str = ""
    use_amp: bool = False
    optimizer_type: str = ""
    optimizer_kwargs: dict[str, Any] = Field(default={})
    generation_kwargs: dict[str, Any] = Field(default={})
    lr_scheduler: str | None = None


def lexp_settings(train: TrainConfig, adapter: Record | None) -> Record:
    given = train.model_dump()
    spec = {ours: given.get(theirs) for ours, theirs in _SAME.items()}
    spec |= {key: train.optimizer_kwargs.get(key) for key in ("lr", "weight_decay")}
    spec |= {"global_batch": train.batch_size, "schedule": train.lr_scheduler or "constant"}
    spec |= {"method": {"name": _method(train, adapter)}, "model": {"id": train.model_id}}
    if train.optimizer_type and train.optimizer_type not in _OWN_OPTIMIZERS.values():
        spec["optimizer"] = {"name": train.optimizer_type.lower().replace("paged", "paged_").replace("bf16", "_bf16")}
    if dtype := _key_of(_DTYPES, train.dtype):
        spec["precision"] = {"name": dtype + "_mixed" * (train.use_amp and dtype != "fp32")}
    spec["quantize"] = _key_of(_QUANTISED, train.dtype)
    if adapter and adapter.get("peft_type") == "LORA":
        spec["lora"] = {ours: adapter.get(theirs) for ours, theirs in _LORA.items()}
    # Patterns name every layer, and stay in the source file.
    return spec | {"peft": {key: value for key, value in (adapter or {}).items() if not isinstance(value, dict)}}


def _method(train: TrainConfig, adapter: Record | None) -> str:
    if adapter is None:
        return "full"
    kind = str(adapter.get("peft_type")).lower()
    variants = {
        ("lora", "dora"): adapter.get("use_dora"),
        ("lora", "rslora"): adapter.get("use_rslora"),
        **{("lora", name): train.optimizer_type == theirs for name, theirs in _OWN_OPTIMIZERS.items()},
        ("lora", "qlora"): train.dtype == "int4",
        ("miss", "miss_bat"): adapter.get("init_weights") == "bat",
    }
    return next((name for (family, name), applies in variants.items() if applies and family == kind), kind)


def train_config(cell: FinishedCell) -> Record:
    spec = cell.spec
    return {theirs: getattr(spec, ours) for ours, theirs in _SAME.items()} | {
        "model_id": cell.model_name,
        "dtype": _QUANTISED.get(spec.quantization) or _DTYPES.get(spec.precision.dtype, ""),
        "batch_size": spec.global_batch,  # It has no accumulation, so its batch is a step's.
        "batch_size_eval": spec.generation.batch,
        "max_steps": cell.planned_steps,
        "query_template": None,
        "optimizer_type": _OWN_OPTIMIZERS.get(spec.method.name) or spec.optimizer.target.rpartition(".")[2],
        "optimizer_kwargs": {"lr": spec.learning_rate, "weight_decay": spec.weight_decay, **spec.optimizer.args},
        "lr_scheduler": None if spec.schedule == "constant" else spec.schedule,
        "use_amp": spec.precision.mixed,
        "autocast_adapter_dtype": True,
        "generation_kwargs": {"max_new_tokens": cell.result.environment.get("max_new_tokens")},
        "attn_implementation": None,
    }


def peft_config(cell: FinishedCell) -> Record | None:
    """The saved adapter's own, or as much of it as the settings give."""
    method, saved = cell.spec.method, cell.folder.adapter_config
    if method.trains_base:
        return None
    if saved.exists():
        return dict(json.loads(saved.read_bytes()))
    lora = {theirs: getattr(cell.spec.lora, ours) for ours, theirs in _LORA.items()} if method.uses_lora else {}
    return {"peft_type": "ADALORA" if method.name == "adalora" else "LORA", **lora, **method.args}


def _key_of(names: dict[str, str], theirs: str) -> str | None:
    return next((ours for ours, name in names.items() if name == theirs), None)
