"""Turn what was asked for into the settings in use."""

from lexp.devices.machine import Device, choose_precision, describe_hardware
from lexp.inputs import Adapter, ModelFiles
from lexp.models.prequantised import BNB_FORMATS, stored_format
from lexp.spec.groups import LoraSpec, ModelSpec, StrategySpec
from lexp.spec.lora_init import DEFAULT
from lexp.spec.schema import Spec
from lexp.spec.trainer import TrainerSpec
from lexp.utils.errors import InputError

_TRIAL_RESETS: dict[str, object] = {"scorer": "none"} | {
    key: Spec.model_fields[key].default for key in ("eval_every", "early_stopping", "keep_best", "checkpoint_every")
}
DEV_RUN = _TRIAL_RESETS | {
    "trial": 86400.0,  # It ends by its steps.
    "rerun": True,
    "save_weights": False,
    "keep_checkpoints": False,
    "checkpoint_interval": None,
    "loggers": {},
}
"""What `trainer.fast_dev_run` changes. As a trial, it is never ranked, and no other cell takes it for its own."""


def resolve(asked: Spec, device: Device, adapter: Adapter | None = None, model: ModelFiles | None = None) -> Spec:
    """Decide every `auto`, and reset what this cell ignores, so that equal cells have equal specs."""
    asked = asked.with_own_vision(model.takes_images) if model else asked
    return asked.model_copy(
        update={
            "hardware": describe_hardware(asked.hardware, device),
            "precision": choose_precision(asked.precision, device),
            "task": asked.task if asked.task.takes_beta else asked.task.model_copy(update={"beta": None}),
            "strategy": _strategy_of(asked),
            "model": with_tokens_of(adapter, asked.model),
            "lora": _lora_of(adapter, asked) if asked.method.uses_lora else LoraSpec(),
            "lr": asked.lr or asked.default_lr,
            "wsd_decay": asked.wsd_decay if asked.schedule == "wsd" else Spec.model_fields["wsd_decay"].default,
            "min_lr_ratio": 0.0 if asked.schedule == "constant" else asked.min_lr_ratio,
            "objective": _objective_of(asked),
            "neftune": asked.neftune or None,
            "cuda_graphs": asked.cuda_graphs or not asked.compile,
            "quantize": _quantization_of(asked, model),
            "epochs": None if asked.steps else asked.epochs or 1.0,
            "global_batch": max(asked.global_batch, asked.batch * asked.replicas),
            "callbacks": {name: plugin for name, plugin in asked.callbacks.items() if plugin},
            "loggers": {name: plugin for name, plugin in asked.loggers.items() if plugin},
            "trainer": _trainer_of(asked),
        }
        | (_TRIAL_RESETS if asked.trial else {})
        | (DEV_RUN if asked.trainer.fast_dev_run else {})
    )


def _trainer_of(asked: Spec) -> TrainerSpec:
    trainer = asked.trainer.without_false()
    return trainer.model_copy(update={"min_steps": None}) if asked.trial else trainer


def _objective_of(asked: Spec) -> str:
    """Any task but `sft` names its own metric when it runs."""
    return "eval_loss" if asked.objective == "auto" and asked.task.is_sft else asked.objective


def _quantization_of(asked: Spec, model: ModelFiles | None) -> str:
    """The quantisation in use. A checkpoint that bitsandbytes has quantised can load in no other form."""
    stored = stored_format(asked.model, model) if model else None
    return stored if stored in BNB_FORMATS and asked.quantization == "none" else asked.quantization


def _strategy_of(asked: Spec) -> StrategySpec:
    strategy = asked.strategy
    if strategy.engine == "auto" and asked.ranks > 1:
        return StrategySpec(name="ddp", engine="ddp")
    return strategy.model_copy(
        update={
            "zero": strategy.zero if strategy.engine == "deepspeed" else {},
            "reshard": strategy.reshard or strategy.engine != "fsdp",
            "shard_gradients": strategy.shard_gradients and strategy.engine == "fsdp",
        }
    )


def with_tokens_of(adapter: Adapter | None, asked: ModelSpec) -> ModelSpec:
    """Add the new tokens that an adapter was trained with. Their order gives them their rows."""
    own = adapter.new_tokens if adapter else []
    if asked.new_tokens and asked.new_tokens[: len(own)] != own:
        raise InputError(f"model.new_tokens must begin with those of model.adapter, {own}. Or leave it out.")
    return asked.model_copy(update={"new_tokens": asked.new_tokens or own})


def _lora_of(adapter: Adapter | None, spec: Spec) -> LoraSpec:
    """The LoRA settings in use. An adapter in `model.adapter` fixes all but the dropout."""
    asked = spec.lora
    if asked.init != DEFAULT and (other := spec.method.args.get("init_lora_weights", asked.init)) != asked.init:
        raise InputError(f"lora.init={asked.init} clashes with method.args.init_lora_weights={other}. Set only one.")
    if adapter is None or adapter.config.get("peft_type") != "LORA":
        return asked
    targets = adapter.config.get("target_modules") or asked.targets
    own = {
        "rank": adapter.config["r"],
        "alpha": adapter.config["lora_alpha"],
        "targets": [targets] if isinstance(targets, str) else sorted(targets),
    }
    for key, value in own.items():
        given = sorted(asked.targets) if key == "targets" else getattr(asked, key)
        if given not in (value, getattr(LoraSpec(), key)):
            raise InputError(f"lora.{key}={given} cannot apply: the adapter in model.adapter has {value}.")
    if asked.init not in (DEFAULT, adapter.config.get("init_lora_weights")):
        raise InputError(f"lora.init={asked.init} cannot apply: model.adapter is already trained. Leave it out.")
    whole = adapter.config.get("modules_to_save") or []
    for name in asked.also_train:
        if not any(f".{path}".endswith(f".{name}") for path in whole):
            raise InputError(f"lora.also_train={name} cannot apply: model.adapter fixes what trains. Leave it out.")
    return LoraSpec.model_validate(dict(asked) | own | {"init": DEFAULT, "also_train": []})


def ignores(spec: Spec, key: str) -> bool:
    """Whether a key or override has no effect on this spec."""
    unused = {
        "task.beta": not spec.task.takes_beta,
        "lora.": not spec.method.uses_lora,
        "wsd_decay": spec.schedule != "wsd",
        "min_lr_ratio": spec.schedule == "constant",
        "vision.train": not spec.vision.native,
        "vision.processor": not spec.vision.native,
        "strategy.zero": spec.strategy.engine != "deepspeed",
        "strategy.reshard": spec.strategy.engine != "fsdp",
        "strategy.shard_gradients": spec.strategy.engine != "fsdp",
    }
    return any(key.startswith(prefix) for prefix in unused if unused[prefix])
