"""Everything that a person can set, with its type, default and meaning."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from lexp.spec.groups import (
    DataSpec,
    GenerationSpec,
    HardwareSpec,
    LoraSpec,
    MemorySpec,
    MethodSpec,
    ModelSpec,
    OptimizerSpec,
    PrecisionSpec,
    Quantization,
    Section,
    StrategySpec,
    VisionSpec,
)
from lexp.spec.quantities import Bytes, Count, NonNegative, Positive, Seconds, Seed


def _names_a_class(settings: dict[str, Any] | None) -> dict[str, Any] | None:
    if settings is not None and not isinstance(settings.get("_target_"), str):
        raise ValueError("needs a _target_ that names its class")
    return settings


def _names_a_scorer(name: str) -> str:
    known = ("auto", "none", "final_number", "exact_match", "tool_call")
    if name not in known and "." not in name:
        raise ValueError(f"should be {', '.join(known)}, or your own module.function")
    return name


Schedule = Literal["cosine", "linear", "constant"]
Plugins = dict[str, Annotated[dict[str, Any] | None, AfterValidator(_names_a_class)]]


class Spec(Section):
    """One cell's settings."""

    method: MethodSpec
    optimizer: OptimizerSpec
    precision: PrecisionSpec
    strategy: StrategySpec
    hardware: HardwareSpec
    memory: MemorySpec
    model: ModelSpec
    data: DataSpec
    vision: VisionSpec = VisionSpec()
    lora: LoraSpec = LoraSpec()
    generation: GenerationSpec = GenerationSpec()

    batch: Count = Field(
        default=4, description="Examples per micro-batch on a device, or `auto`. It changes only speed and memory."
    )
    global_batch: Count = Field(default=4, description="Examples per optimizer step; at least `batch` × replicas.")
    devices: Count = Field(default=1, description="Devices on each node. On a CPU, processes.")
    nodes: Count = Field(default=1, description="Machines, under Slurm or torchrun.")
    tp: Count = Field(default=1, description="Devices that split each layer: tensor parallel.")
    pp: Count = Field(default=1, description="Pipeline stages.")
    steps: Count | None = Field(default=None, description="Length of training in optimizer steps.")
    epochs: Positive | None = Field(default=None, description="Length in epochs; one unless either is given.")
    lr: Positive | None = Field(default=None, description="Peak learning rate, or `auto`; the method's own if unset.")
    lr_scale: Positive = Field(default=1, description="Multiplies the learning rate.")
    schedule: Schedule = Field(default="cosine", description="`cosine`, `linear` or `constant`.")
    warmup: NonNegative = Field(default=0.1, description="A fraction of the steps if below 1, else a count.")
    clip: NonNegative | None = Field(default=1, description="Largest gradient norm; 0 or null for no limit.")
    weight_decay: NonNegative = Field(default=0.01, description="Spares norms and biases.")
    seq_len: Annotated[Count, Field(ge=2)] = Field(default=1024, description="Most tokens in one example.")
    seed: Seed = Field(default=0, description="Draws the order of examples, new weights and dropout.")
    eval_every: Count | None = Field(default=None, description="Steps between held-out evaluations.")
    log_every: Count | None = Field(default=None, description="Steps between printed lines of loss, rate and memory.")
    scorer: Annotated[str, AfterValidator(_names_a_scorer)] = Field(
        default="auto",
        description="`final_number`, `exact_match`, `tool_call`, `module.function` or `none`; `auto` needs a test set.",
    )
    early_stopping: Count | None = Field(
        default=None, description="Stop after this many evaluations with no better held-out loss."
    )
    keep_best: bool = Field(default=False, description="End with the weights of the best evaluation.")
    continue_from: str | None = Field(default=None, description="Train on from a cell that kept its checkpoint.")
    quantize: Quantization | None = Field(
        default=None, description="The frozen base: `none`, `nf4`, `fp4` or `int8`; the method's own if unset."
    )
    fast: bool = Field(default=True, description="False is the plain padded Transformers forward.")
    compile: bool = Field(default=False, description="Compile each block with `torch.compile`.")
    cuda_graphs: bool = Field(default=True, description="With `compile`, use CUDA graphs where they can work.")
    profile: bool = Field(default=False, description="Leave a profiler's trace of one step, and its top operators.")
    callbacks: Plugins = Field(default={}, description="Lightning callbacks, by a name of your choice.")
    loggers: Plugins = Field(default={}, description="Extra Lightning loggers, likewise.")

    search: Literal["grid", "race"] = Field(
        default="grid", description="`grid` trains every cell; `race` stops those that cannot win."
    )
    budget: Seconds | None = Field(default=None, description="Longest time for the whole sweep, such as `2h`.")
    paused_disk: Bytes | None = Field(
        default=None, description="Most disk for the checkpoints of the cells that a search has paused or pruned."
    )
    memory_limit: Bytes | None = Field(default=None, description="Caps `memory_reserved_max_bytes`.")
    skip_predicted_oom: bool = Field(default=False, description="Do not run a cell that is predicted not to fit.")
    tune_budget: Seconds = Field(default=900, description="Time for the trials of `lexp tune` or `batch=auto`.")
    trial: Seconds | None = Field(
        default=None, description="Only try the worst micro-batch, and then time steps for so long."
    )
    timeout: Seconds | None = Field(default=None, description="Longest time for a cell, such as `30m`.")
    hang_timeout: Seconds | None = Field(
        default=20, description="Ranks that stand still for this long have hung; null waits on."
    )
    side_by_side: Count = Field(default=1, description="Single-device cells at once, each on a free device.")
    checkpoint_every: Count | None = Field(default=None, description="Steps between resumable checkpoints.")
    checkpoint_interval: Seconds | None = Field(default=600, description="Time between them; null for no timer.")
    keep_checkpoints: bool = Field(default=False, description="Keep the last one, for `continue_from`.")
    save_weights: bool = Field(default=True, description="False saves no trained weights, for speed sweeps.")
    name: Annotated[str, Field(min_length=1)] = Field(default="lexp", description="The MLflow experiment.")
    label: str | None = Field(default=None, description="The cell's name in tables, in place of its overrides.")
    output_dir: str = Field(default="multirun", description="Where cells go.")
    objective: str = Field(default="eval_loss", description="The metric returned to Hydra's sweepers.")
    rerun: bool = Field(default=False, description="Repeat `ok` cells, and keep the earlier results.")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("steps and epochs both set the length of training; set one of them to null")
        if self.warmup > 1 and not float(self.warmup).is_integer():
            raise ValueError(f"warmup={self.warmup} should be a fraction below 1 or a whole number of steps")
        if (self.early_stopping or self.keep_best) and not self.eval_every:
            raise ValueError("early_stopping and keep_best choose among evaluations; set eval_every too")
        if (self.data.image or self.data.generator == "shapes") and not self.vision.is_on:
            raise ValueError("This data has images. Name their encoder, such as vision.id=facebook/dinov2-small")
        if self.vision.is_on and (self.data.pack or self.data.generator in ("arithmetic", "synthetic")):
            raise ValueError("A vision encoder needs rows with images: set data.path or data=shapes, with no data.pack")
        if self.lr is None and self.optimizer.family not in self.method.rates:
            raise ValueError(
                f"method={self.method.name} has no default rate for optimizer={self.optimizer.name}; set lr or lr=auto"
            )
        return self

    @property
    def learning_rate(self) -> float:
        return (self.lr or self.method.rates[self.optimizer.family]) * self.lr_scale

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes

    @property
    def replicas(self) -> int:
        """The data-parallel size."""
        return max(1, self.ranks // (self.tp * self.pp))

    @property
    def splits_model(self) -> bool:
        """Whether each device holds only a part of the weights."""
        return self.tp * self.pp > 1 or self.strategy.engine == "fsdp" or self.strategy.stage == 3

    @property
    def has_masters(self) -> bool:
        """Whether the base's trained weights are in fp32, beside products in half precision."""
        return self.precision.mixed and self.method.trains_base

    @property
    def trains_in_half(self) -> bool:
        return self.method.trains_base and self.precision.dtype != "fp32" and not self.precision.mixed

    @property
    def own_offload(self) -> list[str]:
        """What lexp itself moves to the host. DeepSpeed moves all but the activations."""
        return [part for part in self.memory.offload if part == "activations" or self.strategy.engine != "deepspeed"]

    @property
    def generates(self) -> bool:
        return self.data.has_test if self.scorer == "auto" else self.scorer != "none"

    @property
    def quantization(self) -> Quantization:
        return self.quantize or self.method.quantize


class Request(Section):
    """One point of a sweep, as it was asked for."""

    spec: Spec
    overrides: list[str]
    tunes: bool = False
    """`batch=auto`, for which `spec` has the smallest batch until trials have chosen."""
    lr_auto: bool = False
    """`lr=auto`, for which `spec` has the first learning rate to try, and then each one tried."""
    timed_for: str | None = None
    """For a cell that a race only times: the identity of one that trains in its place."""
    notes: tuple[str, ...] = ()
