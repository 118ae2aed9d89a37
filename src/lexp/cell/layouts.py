"""Say why a cell's strategy, `tp` or `pp` cannot work with its other settings."""

import math
from collections.abc import Iterator
from typing import Any

from lexp.devices.machine import Device
from lexp.inputs import ModelFiles
from lexp.optim.capabilities import Capability, capabilities
from lexp.spec.lora_init import chosen_init
from lexp.spec.schema import Spec

PP_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
TP_FAMILIES = (
    *PP_FAMILIES,
    *("arcee", "cohere", "cohere2", "ernie4_5", "exaone4", "gemma", "gemma2", "gemma3_text", "granite", "helium"),
    *("ministral", "ministral3", "nemotron", "olmo", "seed_oss", "smollm3", "starcoder2"),
)
"""Those tested against one device. A plan is no proof: it omits such things as Gemma's embedding scale."""

_FULL, _LORA = "lexp.methods.full.Full", ("lexp.methods.lora.Lora", "lexp.methods.lora.LoraPlus")
_NEED_WHOLE_WEIGHTS = ("lexp.methods.adalora.AdaLora", "lexp.methods.lora.LoraFa")
_PLAIN_LORA_ARGS = {"use_rslora", "ratio", "init_lora_weights", "rank_pattern", "alpha_pattern", "exclude_modules"}


def why_not_laid_out(spec: Spec, model: ModelFiles, device: Device) -> str | None:
    config = model.settings(spec.model)
    reasons = [
        *_device_counts(spec, device),
        *_model_splits(spec, config),
        *_optimizer_and_method(spec),
        *_dtypes(spec),
        *_memory_options(spec),
    ]
    return next(iter(reasons), None)


def _name(spec: Spec) -> str:
    """Name the layout's most restrictive setting, for messages."""
    return f"tp={spec.tp}" if spec.tp > 1 else f"pp={spec.pp}" if spec.pp > 1 else f"strategy={spec.strategy.name}"


def _device_counts(spec: Spec, device: Device) -> Iterator[str]:
    if spec.ranks % (each := spec.tp * spec.pp):
        yield f"tp={spec.tp} with pp={spec.pp} needs a multiple of {each} devices, and devices × nodes is {spec.ranks}."
    if device.count is not None and spec.devices > device.count:
        yield f"devices={spec.devices}, and this machine has {device.count} ({device.name})."
    if device.nodes is not None and spec.nodes > device.nodes:
        yield f"nodes={spec.nodes}, and this sweep has {device.nodes}. Use hydra/launcher=slurm, or torchrun."
    if device.kind == "mps" and spec.strategy.engine != "auto":
        yield "An Apple device runs no distributed engine. Use strategy=auto, or hardware=cpu."
    if (micro_batches := math.ceil(spec.global_batch // spec.replicas / spec.batch)) < spec.pp:
        yield (
            f"pp={spec.pp} needs as many micro-batches in a step, and this has {micro_batches}. "
            f"Lower batch, or raise global_batch to {spec.pp * spec.batch * spec.replicas}."
        )


def _model_splits(spec: Spec, config: dict[str, Any]) -> Iterator[str]:
    if spec.tp * spec.pp == 1:
        return
    if spec.strategy.engine == "deepspeed":
        yield f"{_name(spec)} works with strategy=ddp and fsdp, and not with DeepSpeed."
    setting, families = (f"pp={spec.pp}", PP_FAMILIES) if spec.pp > 1 else (f"tp={spec.tp}", TP_FAMILIES)
    if config.get("model_type") not in families:
        yield f"{setting} knows the layers of {', '.join(families)}, and this model is {config.get('model_type')}."
    for key, what in (("num_attention_heads", "attention heads"), ("num_key_value_heads", "key-value heads")):
        if (config.get(key) or spec.tp) % spec.tp:
            yield f"The model's {config[key]} {what} are not divisible by tp={spec.tp}."
    if (layers := config.get("num_hidden_layers") or spec.pp) < spec.pp:
        yield f"pp={spec.pp} has more stages than the model's {layers} layers."
    is_lora = spec.method.target in _LORA and spec.method.args.keys() <= _PLAIN_LORA_ARGS
    if not (is_lora or spec.method.target == _FULL):
        yield f"{_name(spec)} splits full models and plain LoRA, and not method={spec.method.name}."
    if is_lora and (spec.lora.also_train or spec.model.new_tokens):
        key = "lora.also_train" if spec.lora.also_train else "model.new_tokens"
        yield f"{_name(spec)} splits plain LoRA, with no {key}. Use strategy=fsdp, or method=full."
    if is_lora and (outer := [name for name in spec.lora.targets if name.endswith(("embed_tokens", "lm_head"))]):
        yield f"{_name(spec)} splits adapters in the blocks only. Leave {outer[0]} out of lora.targets."


def _optimizer_and_method(spec: Spec) -> Iterator[str]:
    on_deepspeed, optimizer = spec.strategy.engine == "deepspeed", spec.optimizer
    if not (spec.splits_model or on_deepspeed):
        return
    if (Capability.DEEPSPEED if on_deepspeed else Capability.SHARDING) not in capabilities(optimizer):
        yield f"{_name(spec)} updates weights in pieces, which optimizer={optimizer.name} cannot. Use adamw."
    if spec.method.target in _NEED_WHOLE_WEIGHTS:
        yield f"method={spec.method.name} needs whole weights and gradients to update. Use strategy=ddp."
    if spec.splits_model and spec.method.shares_between_blocks:
        yield f"method={spec.method.name} shares weights between blocks, which {_name(spec)} keeps apart."


def _dtypes(spec: Spec) -> Iterator[str]:
    precision, on_deepspeed = spec.precision, spec.strategy.engine == "deepspeed"
    if spec.quantization != "none" and spec.splits_model:
        if spec.quantization != "nf4" or spec.tp > 1:
            yield f"{_name(spec)} cannot split a base in {spec.quantization}. Use ddp, or nf4 with no tp."
        reads_base = spec.method.args.get("use_dora") or chosen_init(spec) is not True
        if spec.method.target not in _LORA or reads_base:
            yield f"{_name(spec)} splits a quantised base under plain LoRA only. Use method=qlora, or strategy=ddp."
    if precision.dtype == "fp16" and (on_deepspeed or spec.tp * spec.pp > 1):
        yield f"{_name(spec)} has no loss scaling, which fp16 needs. Use precision=bf16_mixed or fp32."
    if precision.fp8 and (on_deepspeed or spec.tp > 1):
        yield f"{_name(spec)} has no fp8 matmuls. Use strategy=ddp or fsdp."
    if on_deepspeed and spec.trains_in_half:
        yield "DeepSpeed always keeps master weights, and precision=bf16 has none. Use precision=bf16_mixed."


def _memory_options(spec: Spec) -> Iterator[str]:
    strategy = spec.strategy
    if strategy.stage == 3 and spec.compile:
        yield "ZeRO-3 swaps weights in and out under the compiled code. Use strategy=fsdp, or compile=false."
    if strategy.stage == 3 and spec.vision.native:
        yield "ZeRO-3 needs every rank to run the vision tower alike, and rows differ in their images. Use fsdp."
    if strategy.shard_gradients and spec.pp > 1:
        yield "A pipeline reduces its gradients once a step. Use strategy.shard_gradients=false."
    if strategy.engine == "auto":
        return
    if strategy.engine == "deepspeed":
        offered = ["activations", "optimizer", "master", "gradients", *["weights"] * (strategy.stage == 3)]
    else:
        offered = ["activations"] if spec.splits_model else ["activations", "optimizer"]
    if lacking := [part for part in spec.memory.offload if part not in offered]:
        yield f"{_name(spec)} offloads {', '.join(offered)}, and not {lacking[0]}. deepspeed_z3 offloads everything."
    if strategy.engine == "deepspeed" and "optimizer" not in spec.memory.offload:
        for part in {"master", "gradients"} & {*spec.memory.offload}:
            yield f"DeepSpeed offloads the {part} only with the optimizer. Add that to memory.offload."
