"""Every setting, with its type, default and meaning."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from lexp.spec import groups
from lexp.spec.groups import Bytes, Count, NonNegative, Positive, Seconds, Section, Seed, setting
from lexp.spec.trainer import TrainerSpec
from lexp.utils.locations import DEFAULT_OUTPUT_DIR


def _names_a_class(settings: dict[str, Any] | None) -> dict[str, Any] | None:
    if settings is not None and not isinstance(settings.get("_target_"), str):
        raise ValueError("needs a _target_ that names its class")
    return settings


def _names_a_scorer(name: str) -> str:
    known = ("auto", "none", "final_number", "exact_match", "tool_call")
    if name not in known and "." not in name:
        raise ValueError(f"should be {', '.join(known)}, or your own module.function")
    return name


def _names_a_schedule(name: str) -> str:
    known = ("cosine", "linear", "constant", "wsd", "inverse_sqrt")
    if name not in known and "." not in name:
        raise ValueError(f"should be {', '.join(known)}, or your own module.function")
    return name


def _as_tags(tags: Any) -> Any:
    """Join the parts of a dotted name, such as `mlflow.note.content`. A tag that is null is left out."""
    if not isinstance(tags, dict):
        return tags
    flat: dict[str, Any] = {}
    for name, value in tags.items():
        inner = _as_tags(value) if isinstance(value, dict) else {"": value}
        flat |= {f"{name}.{rest}" if rest else str(name): each for rest, each in inner.items()}
    return {name: str(each).lower() if type(each) is bool else each for name, each in flat.items() if each is not None}


Schedule = Annotated[str, AfterValidator(_names_a_schedule)]
Plugins = dict[str, Annotated[dict[str, Any] | None, AfterValidator(_names_a_class)]]


class Spec(Section):
    """One cell's settings."""

    task: groups.TaskSpec = groups.TaskSpec.model_validate({"name": "sft"})
    method: groups.MethodSpec
    optimizer: groups.OptimizerSpec
    precision: groups.PrecisionSpec
    strategy: groups.StrategySpec
    hardware: groups.HardwareSpec
    memory: groups.MemorySpec
    model: groups.ModelSpec
    data: groups.DataSpec
    vision: groups.VisionSpec = groups.VisionSpec()
    lora: groups.LoraSpec = groups.LoraSpec()
    generation: groups.GenerationSpec = groups.GenerationSpec()
    trainer: TrainerSpec = TrainerSpec()

    batch: Count = setting(4, "Examples per micro-batch on a device, or `auto`. It changes only speed and memory.")
    global_batch: Count = setting(4, "Examples per optimizer step; at least `batch` × replicas.")
    devices: Count = setting(1, "Devices on each node. On a CPU, processes.")
    nodes: Count = setting(1, "Machines, under Slurm or torchrun.")
    tp: Count = setting(1, "Devices that split each layer: tensor parallel.")
    pp: Count = setting(1, "Pipeline stages.")
    steps: Count | None = setting(None, "Length of training in optimizer steps.")
    epochs: Positive | None = setting(None, "Length in epochs; one unless either is given.")
    lr: Positive | None = setting(None, "Peak learning rate, or `auto`; the method's own if unset.")
    lr_scale: Positive = setting(1, "Multiplies the learning rate.")
    schedule: Schedule = setting(
        "cosine", "`cosine`, `linear`, `constant`, `wsd`, `inverse_sqrt` or `module.function`."
    )
    warmup: NonNegative = setting(0.1, "A fraction of the steps if below 1, else a count.")
    wsd_decay: Positive = setting(0.2, "The last steps, over which `wsd` decays: a fraction if below 1, else a count.")
    min_lr_ratio: Annotated[NonNegative, Field(le=1)] = setting(0, "The schedule's floor, as a share of the peak.")
    clip: NonNegative | None = setting(1, "Largest gradient norm; 0 or null for no limit.")
    weight_decay: NonNegative = setting(0.01, "Not applied to norms and biases.")
    neftune: NonNegative | None = setting(None, "NEFTune's alpha, such as 5: noise on the embeddings in training.")
    seq_len: Annotated[Count, Field(ge=2)] = setting(1024, "Most tokens in one example.")
    seed: Seed = setting(0, "Seeds the order of examples, new weights and dropout.")
    eval_every: Count | None = setting(None, "Steps between held-out evaluations.")
    log_every: Count | None = setting(None, "Steps between printed lines of loss, `lr` and memory.")
    scorer: Annotated[str, AfterValidator(_names_a_scorer)] = setting(
        "auto", "`final_number`, `exact_match`, `tool_call`, `module.function` or `none`; `auto` needs a test set."
    )
    early_stopping: Count | None = setting(
        None, "Stop after this many evaluations with no better held-out loss, or preference error."
    )
    keep_best: bool = setting(False, "End with the weights of the best evaluation.")
    continue_from: str | None = setting(None, "Train on from a cell that kept its checkpoint.")
    quantize: groups.Quantization | None = setting(
        None, "The frozen base: `none`, `nf4`, `fp4` or `int8`; the method's own if unset."
    )
    fast: bool = setting(True, "False is the plain padded Transformers forward.")
    compile: bool = setting(False, "Compile each block with `torch.compile`.")
    cuda_graphs: bool = setting(True, "With `compile`, use CUDA graphs where they can work.")
    profile: bool = setting(False, "Leave a profiler's trace of one step, and its top operators.")
    callbacks: Plugins = setting({}, "Lightning callbacks, by a name of your choice.")
    loggers: Plugins = setting({}, "Extra Lightning loggers, by a name of your choice.")

    search: Literal["grid", "race"] = setting("grid", "`grid` trains every cell; `race` prunes those that cannot win.")
    budget: Seconds | None = setting(None, "Longest time for the whole sweep, such as `2h`.")
    paused_disk: Bytes | None = setting(
        None, "Most disk for the checkpoints of the cells that a search has paused or pruned."
    )
    memory_limit: Bytes | None = setting(None, "Caps `memory_reserved_max_bytes`.")
    skip_predicted_oom: bool = setting(False, "Do not run a cell that is predicted not to fit.")
    tune_budget: Seconds = setting(900, "Time for the trials of `lexp tune` or `batch=auto`.")
    trial: Seconds | None = setting(None, "Only try the worst micro-batch, and then time steps for so long.")
    timeout: Seconds | None = setting(None, "Longest time for a cell, such as `30m`.")
    hang_timeout: Seconds | None = setting(
        20, "Ranks that make no progress for this long have hung; null for no limit."
    )
    side_by_side: Count = setting(1, "Single-device cells at once, each on a free device.")
    checkpoint_every: Count | None = setting(None, "Steps between resumable checkpoints.")
    checkpoint_interval: Seconds | None = setting(600, "Time between checkpoints; null for no timer.")
    keep_checkpoints: bool = setting(False, "Keep the last checkpoint, for `continue_from`.")
    save_weights: bool = setting(True, "False saves no trained weights, for speed sweeps.")
    name: Annotated[str, Field(min_length=1)] = setting("lexp", "The MLflow experiment.")
    label: str | None = setting(None, "The cell's name in tables, in place of its overrides.")
    tags: Annotated[dict[str, str], BeforeValidator(_as_tags)] = setting(
        {}, "Tags for the MLflow run, such as `tags.team=nlp`."
    )
    output_dir: str = setting(str(DEFAULT_OUTPUT_DIR), "Where cells go.")
    objective: str = setting(
        "auto", "The metric returned to Hydra's sweepers; `auto` is the one that `lr` is tuned on."
    )
    rerun: bool = setting(False, "Repeat `ok` cells, and keep the earlier results.")

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("steps and epochs both set the length of training; set one of them to null")
        if self.warmup > 1 and not float(self.warmup).is_integer():
            raise ValueError(f"warmup={self.warmup} should be a fraction below 1 or a whole number of steps")
        if self.wsd_decay == 1 or (self.wsd_decay > 1 and not float(self.wsd_decay).is_integer()):
            raise ValueError(f"wsd_decay={self.wsd_decay:g} should be a fraction below 1 or a whole number above 1")
        if (self.early_stopping or self.keep_best) and not self.eval_every:
            raise ValueError("early_stopping and keep_best choose among evaluations; set eval_every too")
        if self.trainer.fast_dev_run and self.continue_from:
            raise ValueError("trainer.fast_dev_run tries a run's first steps; set continue_from=null")
        if self.vision.is_on and (self.data.pack or self.data.generator in ("arithmetic", "synthetic")):
            raise ValueError("A vision encoder needs rows with images: set data.path or data=shapes, with no data.pack")
        if self.data.test_size and not (self.data.has_test or self.task.classifies):
            raise ValueError("data has a data.test_size, but no data.test_path or data.test_split")
        if self.lr is None and self.default_lr is None:
            raise ValueError(
                f"method={self.method.name} has no default rate for optimizer={self.optimizer.name}; set lr or lr=auto"
            )
        return self

    def with_own_vision(self, is_used: bool) -> Self:
        """Settle `vision.native`. If the model's own tower is not used, its settings are reset."""
        unused: dict[str, object] = {"native": None, "train": None, "processor": {}}
        vision = self.vision.model_copy(update={"native": True} if is_used else unused)
        return self.model_copy(update={"vision": vision})

    def for_questions(self) -> Self:
        """The settings that a test file is read with. Under a preference task, it holds ordinary questions."""
        if not self.task.has_preferences:
            return self
        data = self.data.model_copy(update=dict.fromkeys(("chosen", "rejected", "label")))
        return self.model_copy(update={"task": groups.TaskSpec.model_validate({}), "data": data})

    @property
    def default_lr(self) -> float | None:
        """The method's learning rate for this optimizer, which may derive from Adam's, and for this task."""
        rates, family, multiple = self.method.rates, self.optimizer.family, self.optimizer.lr_over_adam
        if multiple and "adam" in rates and (family == "adam" or family not in rates):
            return float(f"{rates['adam'] * multiple * self.task.lr_over_sft:.12g}")
        return float(f"{rates[family] * self.task.lr_over_sft:.12g}") if family in rates else None

    @property
    def learning_rate(self) -> float:
        lr = self.lr or self.default_lr
        assert lr is not None
        return lr * self.lr_scale

    @property
    def has_own_schedule(self) -> bool:
        return "." in self.schedule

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
        """Whether the base has fp32 master weights, with matmuls in half precision."""
        return self.precision.mixed and self.method.trains_base

    @property
    def trains_in_half(self) -> bool:
        return self.method.trains_base and self.precision.dtype != "fp32" and not self.precision.mixed

    @property
    def own_offload(self) -> list[str]:
        """What lexp itself offloads to the host. DeepSpeed offloads all but the activations."""
        return [part for part in self.memory.offload if part == "activations" or self.strategy.engine != "deepspeed"]

    @property
    def generates(self) -> bool:
        """Whether any questions are scored, by generation or by the likelihood of their choices."""
        return (self.data.has_test or self.task.classifies) if self.scorer == "auto" else self.scorer != "none"

    @property
    def quantization(self) -> groups.Quantization:
        return self.quantize or self.method.quantize


class Request(Section):
    """One point of a sweep as it was asked for, before it is resolved for a machine."""

    spec: Spec
    overrides: list[str]
    tunes: bool = False
    """Whether `batch=auto`. If so, `spec` has the smallest batch until trials have chosen one."""
    lr_auto: bool = False
    """Whether `lr=auto`. If so, `spec` has the first learning rate to try, and then each one tried."""
    timed_for: str | None = None
    """For a cell that a race only times: the identity of the cell that trains in its place."""
    notes: tuple[str, ...] = ()
