"""The settings of each config group, and the types of their values, such as sizes (12GiB) and durations (30m)."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator

from lexp.spec.lora_init import DEFAULT, names_an_init
from lexp.spec.named_sets import as_named_sets

_BYTES = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024))
}
_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _parse_unit(units: Mapping[str, int], example: str, value: Any) -> Any:
    if not isinstance(value, str):
        return _refuse_bool(value)
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", value.lower())
    if not match or match[2] not in units:
        raise ValueError(f"should be a number with a unit, such as {example}")
    amount = float(match[1]) * units[match[2]]
    return round(amount) if units is _BYTES else amount


_number = BeforeValidator(_refuse_bool)

Count = Annotated[int, Field(ge=1), _number]
Seed = Annotated[int, Field(ge=0, lt=2**32), _number]
Positive = Annotated[float, Field(gt=0), _number]
NonNegative = Annotated[float, Field(ge=0), _number]
Probability = Annotated[float, Field(ge=0, lt=1), _number]
Bytes = Annotated[int, Field(gt=0), BeforeValidator(partial(_parse_unit, _BYTES, "12GiB or 500MB"))]
Seconds = Annotated[float, Field(gt=0), BeforeValidator(partial(_parse_unit, _SECONDS, "90s, 30m or 2h"))]
Quantization = Literal["none", "nf4", "fp4", "int8"]
Part = Literal["norm", "swiglu", "attention", "feed_forward", "block"]
Offloaded = Literal["activations", "optimizer", "master", "gradients", "weights"]
DeviceKind = Literal["cpu", "cuda", "mps", "xpu", "hpu"]


def setting(default: object, description: str) -> Any:
    """A field, whose description appears in `lexp --help` and docs/configuration.md."""
    return Field(default=default, description=description)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_set(names: list[str]) -> list[str]:
    """Sort and deduplicate, so that another order does not make another cell."""
    return sorted(set(names))


def _as_sources(value: Any) -> Any:
    """Check a list of paths. A list of one is that path, so that it makes the same cell."""
    if not isinstance(value, list | dict):
        return value
    entries = value if isinstance(value, list) else [value]
    paths = [entry.get("path") if isinstance(entry, dict) else entry for entry in entries]
    if not paths or not all(path and type(path) in (str, int, float) for path in paths):
        raise ValueError("should list paths, or mappings such as {path:b.csv,prompt:text}")
    return paths[0] if entries == paths[:1] else entries


def _one_for_each_source(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, list) or "path" not in info.data:
        return value
    paths = info.data["path"]
    if len(value) != (count := len(paths) if isinstance(paths, list) else 1):
        raise ValueError(f"should have an entry for each source in data.path, which has {count}")
    return value if count > 1 else value[0] if info.field_name == "eval_path" else None


def _as_shares(weights: list[float] | None) -> list[float] | None:
    """Scale weights to a sum of 1, with no rounding on the way, so that equivalent weights make one cell."""
    if weights is None or math.isclose(sum(weights), 1, rel_tol=1e-12):
        return weights
    if not (total := sum(Fraction(str(weight)) for weight in weights)):
        raise ValueError("should have a weight above 0")
    return [float(Fraction(str(weight)) / total) for weight in weights]


def _are_distinct_tokens(tokens: list[str]) -> list[str]:
    if not all(tokens) or len(set(tokens)) < len(tokens):
        raise ValueError("should name each token once, and none that is empty")
    return tokens


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, serialize_by_alias=True
    )


class Group(Section):
    name: str = setting("", "The option's name; by default its file's.")


class Instantiated(Group):
    """A group whose `_target_` is called with its `args`."""

    @model_validator(mode="before")
    @classmethod
    def _from_partial(cls, settings: Any) -> Any:
        """Take Hydra's form too: `_partial_: true`, with the arguments beside it."""
        if not isinstance(settings, dict) or "_partial_" not in settings:
            return settings
        known = {field.alias or name for name, field in cls.model_fields.items()}
        beside = {key: value for key, value in settings.items() if key not in (*known, "_partial_")}
        args = settings.get("args", {})
        return {key: settings[key] for key in known & settings.keys()} | {
            "args": beside | args if isinstance(args, dict) else args
        }


class TaskSpec(Instantiated):
    target: str = Field("lexp.tasks.CrossEntropy", alias="_target_", description="The class that gives the loss.")
    beta: NonNegative | None = setting(None, "A [preference loss](preferences.md)'s strength; the task's own if unset.")
    args: dict[str, Any] = setting({}, "Other arguments of that class.")
    examples: Literal["answers", "pairs", "feedback", "classes"] = setting(
        "answers", "What the rows are read as. `feedback` is pairs, or answers labelled true or false."
    )
    uses_reference: bool = setting(False, "Whether the loss needs the starting model's log-probabilities.")
    lr_over_sft: Positive = setting(1, "Multiplies the method's default `lr`.")

    @property
    def is_sft(self) -> bool:
        return bool(self.target == TaskSpec.model_fields["target"].default)

    @property
    def has_preferences(self) -> bool:
        return self.examples in ("pairs", "feedback")

    @property
    def classifies(self) -> bool:
        return self.examples == "classes"

    @property
    def takes_beta(self) -> bool:
        return self.has_preferences or not self.target.startswith("lexp.")


class MethodSpec(Instantiated):
    target: str = Field(alias="_target_", description="The class that prepares the model.")
    args: dict[str, Any] = setting({}, "Arguments of that class.")
    rates: dict[str, Positive] = setting({}, "Default `lr` for each optimizer family.")
    quantize: Quantization = setting("none", "Default for `quantize`.")
    uses_lora: bool = setting(False, "Whether the `lora.*` keys apply.")
    trains_base: bool = setting(False, "Whether the model's own weights train.")

    @property
    def shares_between_blocks(self) -> bool:
        """Whether its layers share trained weights, or compute them once for several layers."""
        return str(self.args.get("peft_type")).upper() in ("VBLORA", "UNILORA")


class OptimizerSpec(Instantiated):
    target: str = Field(alias="_target_", description="The optimizer's class.")
    args: dict[str, Any] = setting({}, "Its other arguments, such as `betas`.")
    family: str = setting("adam", "Which learning rate of `method.rates` it takes.")
    lr_over_adam: Positive | None = setting(None, "Or else its default `lr` is this multiple of the method's for Adam.")
    supports: list[Literal["sharding", "deepspeed", "named_parameters", "matrices", "averaging"]] = setting(
        [], "What [your own optimizer](optimizers.md#your-own) can do."
    )

    @property
    def is_paged(self) -> bool:
        return ".Paged" in self.target


class PrecisionSpec(Group):
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = setting("auto", "The dtype of matmuls and of frozen weights.")
    mixed: bool = setting(False, "Keep trained weights in fp32, and autocast.")
    fp8: bool = setting(False, "Run the blocks' matmuls in fp8.")
    emulated: bool = setting(False, "Emulate fp8; set wherever a device has no fp8 units.")

    @model_validator(mode="after")
    def _fp8_is_over_bf16(self) -> Self:
        if self.fp8 and (self.dtype != "bf16" or self.mixed):
            raise ValueError("has fp8 matmuls only over bf16 weights; use precision=fp8")
        if self.emulated and not self.fp8:
            raise ValueError("emulates only fp8; use precision=fp8")
        return self


class StrategySpec(Group):
    engine: Literal["auto", "ddp", "fsdp", "deepspeed"] = setting(
        "auto", "The data-parallel strategy; `auto` is none on one device, and `ddp` on more."
    )
    stage: Literal[1, 2, 3] | None = setting(None, "DeepSpeed's ZeRO stage.")
    zero: dict[str, Any] = setting({}, "Changes to DeepSpeed's `zero_optimization` settings.")
    reshard: bool = setting(True, "False keeps FSDP's weights whole through a step: more memory, and less traffic.")
    shard_gradients: bool = setting(False, "FSDP reduces after each micro-batch: less memory, and more traffic.")

    @model_validator(mode="after")
    def _suits_the_strategy(self) -> Self:
        if (self.engine == "deepspeed") != (self.stage is not None):
            raise ValueError("has a stage if, and only if, it is DeepSpeed; use strategy=deepspeed_z1, _z2 or _z3")
        for key in {"stage", "offload_optimizer", "offload_param"} & self.zero.keys():
            raise ValueError(f"would overrule zero.{key}; use strategy=deepspeed_z1, _z2 or _z3, and memory.offload")
        return self


class HardwareSpec(Group):
    kind: Literal["auto", DeviceKind] = setting("auto", "The kind of device.")
    device_pattern: str | None = setting(None, "A regular expression that the device's name must contain.")
    capacity: Bytes | None = setting(None, "The GPU's memory.")
    peak_tflops: dict[str, Positive] = setting({}, "Dense peak TFLOPS for each dtype, with fp32 accumulation.")


class MemorySpec(Group):
    recompute: Annotated[list[Part], BeforeValidator(_as_list), AfterValidator(_as_set)] = setting(
        [], "Recomputed in the backward pass: `norm`, `swiglu`, `attention`, `feed_forward`, `block`."
    )
    offload: Annotated[list[Offloaded], BeforeValidator(_as_list), AfterValidator(_as_set)] = setting(
        [], "Offloaded to the host: `activations`, `optimizer`, `master`, `gradients`, `weights`."
    )
    head_chunk: Count | None = setting(
        None, "Tokens whose logits exist at once; at most 256 on a CPU and 2,048 elsewhere if unset."
    )


class ModelSpec(Group):
    id: str | None = setting(None, "A hub id or a local folder.")
    revision: str | None = setting(None, "A branch, tag or commit on the hub.")
    pretrained: bool = setting(True, "False starts from random weights, drawn by `seed`.")
    architecture: dict[str, Any] = setting({}, "The Transformers config to build when `model.pretrained` is false.")
    config: dict[str, Any] = setting({}, "Changes to the model's config, such as `attention_dropout`.")
    adapter: str | None = setting(None, "Start from this PEFT adapter: a cell, folder or hub id.")
    new_tokens: Annotated[list[str], BeforeValidator(_as_list), AfterValidator(_are_distinct_tokens)] = setting(
        [], "[Tokens to add](lora.md#new-tokens). Under LoRA, only their rows train."
    )
    trust_remote_code: bool = setting(False, "Run Python code that comes with the model.")

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.id is None and (self.pretrained or not self.architecture):
            raise ValueError("needs model.id, or model.pretrained=false with a model.architecture")
        return self


class VisionSpec(Section):
    id: str | None = setting(None, "A frozen vision encoder, by hub id or folder: image to text.")
    revision: str | None = setting(None, "Its branch, tag or commit on the hub.")
    architecture: dict[str, Any] = setting({}, "Or the Transformers config of a random encoder.")
    tokens: Count | None = setting(None, "Average an image's patches into this square number of tokens.")
    native: bool | None = setting(
        None, "Give images to a vision-language model's own tower; if unset, whenever the data has any."
    )
    train: Literal["projector", "all"] | None = setting(None, "What the method also trains of that tower.")
    processor: dict[str, Any] = setting({}, "Changes to its processor, such as `do_image_splitting`.")

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.id and self.architecture:
            raise ValueError("takes vision.id or vision.architecture, not both")
        if self.architecture and "model_type" not in self.architecture:
            raise ValueError("needs a vision.architecture.model_type, such as dinov2")
        if (self.tokens or self.revision) and not self.is_on:
            raise ValueError("has no encoder; set vision.id")
        if self.is_on and (self.native or self.train or self.processor):
            raise ValueError("takes native, train and processor for a model's own tower, and not with vision.id")
        return self

    @property
    def is_on(self) -> bool:
        """Whether an encoder is joined to the model."""
        return bool(self.id or self.architecture)

    @property
    def has_images(self) -> bool:
        return self.is_on or bool(self.native)


class DataSpec(Group):
    path: Annotated[str | list[str | dict[str, Any]] | None, BeforeValidator(_as_sources)] = setting(
        None, "A file, folder, glob or hub id, or a list of them to mix."
    )
    weights: Annotated[list[NonNegative] | None, AfterValidator(_as_shares), AfterValidator(_one_for_each_source)] = (
        setting(None, "Each source's share of the training examples; by their sizes if unset.")
    )
    eval_path: Annotated[str | list[str | None] | None, AfterValidator(_one_for_each_source)] = setting(
        None, "Held-out rows, or a list with each source's; split from `data.path` if unset."
    )
    test_path: Annotated[str | list[dict[str, Any]] | None, BeforeValidator(as_named_sets)] = setting(
        None, "Questions that are answered once, at the end, or several [named test sets](test-sets.md)."
    )
    forgetting_path: str | None = setting(None, "Unrelated text, whose loss gives `forgetting`.")
    generator: Literal["arithmetic", "shapes", "synthetic"] | None = setting(None, "Generate the rows instead.")
    encoding: str | None = setting(None, "The files' encoding, such as `cp1250`; detected if unset.")
    columns: Annotated[list[str], Field(min_length=1), BeforeValidator(_as_list)] | None = setting(
        None, "Names for the columns of a table that has no header."
    )
    prompt: str | None = setting(None, "The prompt's column, if it is not recognised.")
    completion: str | None = setting(None, "The completion's column, if it is not recognised.")
    text: str | None = setting(None, "A column of plain text, all of which is trained.")
    messages: str | None = setting(None, "The column of conversations, if it is not recognised.")
    chosen: str | None = setting(None, "The column of chosen answers, if it is not recognised.")
    rejected: str | None = setting(None, "The column of rejected answers, if it is not recognised.")
    label: str | None = setting(None, "The column of classes, or of KTO's true and false, if it is not recognised.")
    image: str | None = setting(None, "The column of images or their files, if it is not recognised.")
    template: str | None = setting(None, "Makes the prompt from columns, such as `Q: {question}\\nA: `.")
    train_on_prompt: bool = setting(False, "Train on every token, not only on the answers.")
    pack: bool = setting(False, "Join the rows, and cut them into sequences of `seq_len`.")
    token_type: Literal["uint16", "uint32"] | None = setting(
        None, "The type in token files that have no header; recognised if unset."
    )
    config: str | None = setting(None, "The config of `data.path`, if that is on the hub.")
    split: str | None = setting(None, "Its training split; `train` if unset.")
    revision: str | None = setting(None, "Its branch, tag or commit.")
    eval_split: str | None = setting(None, "The held-out split, of `data.eval_path` or else of it.")
    test_split: str | None = setting(None, "The test split, of `data.test_path` or else of it.")
    eval_config: str | None = setting(None, "The config of another data set in `data.eval_path`.")
    test_config: str | None = setting(None, "The config of another data set in `data.test_path`.")
    max_characters: Count | None = setting(None, "Drop longer training rows, and say so.")
    train_size: Count | None = setting(
        None, "Train on only the first so many rows; `classify` draws them from all classes."
    )
    eval_size: Count | None = setting(
        None, "Rows drawn to hold out: all of `data.eval_path`, or a tenth up to 200, if unset."
    )
    test_size: Count | None = setting(None, "Draw, or generate, so many test rows; all if unset.")
    forgetting_size: Count = setting(50, "Draw so many rows or passages of the unrelated text.")
    split_seed: Seed = setting(0, "Seeds the choice of scored rows, and generated rows.")
    shuffle: bool = setting(True, "Shuffle each epoch, by `seed` alone.")

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.path is None) == (self.generator is None):
            raise ValueError("needs either data.path or data.generator")
        if sum(map(bool, (self.text, self.messages, self.prompt or self.completion or self.template))) > 1:
            raise ValueError("takes one of data.text, data.messages, and data.prompt, completion or template")
        if self.pack and self.max_characters:
            raise ValueError("cuts no row short with data.pack, so data.max_characters does not apply")
        if self.named_sets and (self.test_split or self.test_config):
            raise ValueError("names its test sets, so each takes its own split and config, beside its path")
        return self

    @property
    def has_test(self) -> bool:
        own = [entry for entry in self.path or () if isinstance(entry, dict)]
        is_generated = self.generator in ("arithmetic", "shapes") and self.test_size
        return bool(is_generated) or any(keys.get("test_path") or keys.get("test_split") for keys in (dict(self), *own))

    @property
    def named_sets(self) -> list[dict[str, Any]]:
        return self.test_path if isinstance(self.test_path, list) else []

    @property
    def paths(self) -> list[str]:
        entries = [self.path] if isinstance(self.path, str) else self.path or []
        return [entry if isinstance(entry, str) else str(entry["path"]) for entry in entries]

    @property
    def title(self) -> str:
        return " + ".join(self.paths) or self.name


class GenerationSpec(Section):
    batch: Count = setting(16, "Questions answered at once. It changes only speed and memory.")
    max_new_tokens: Count | None = setting(None, "Longest answer; a quarter more than the longest reference if unset.")


class LoraSpec(Section):
    rank: Count = setting(16, "Rank of the update.")
    alpha: Positive = setting(32, "The update is scaled by alpha / rank.")
    dropout: Probability = setting(0, "Dropout on the adapters' input.")
    targets: Annotated[list[str], Field(min_length=1), BeforeValidator(_as_list)] = setting(
        ["all-linear"], "Names of the layers to adapt."
    )
    init: Annotated[str, AfterValidator(names_an_init)] = setting(
        DEFAULT, "[How A and B start](lora.md#initialisations), such as `pissa`, `olora`, `eva` or `loftq`."
    )
    also_train: Annotated[list[str], BeforeValidator(_as_list), AfterValidator(_as_set)] = setting(
        [], "Modules that [train whole](lora.md#whole-modules), such as `lm_head` or `all-norms`."
    )
