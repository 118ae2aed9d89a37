"""The flags of Lightning's Trainer that a cell takes, and what stands in for each of the others."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator

from lexp.spec.groups import Count, Section, setting

_SET_BY = {
    "accelerator": "hardware, such as hardware=cpu",
    "strategy": "strategy, such as strategy=fsdp",
    "devices": "devices",
    "num_nodes": "nodes",
    "precision": "precision, such as precision=bf16_mixed",
    "logger": "loggers, whose entries each have a _target_",
    "callbacks": "callbacks, whose entries each have a _target_",
    "max_epochs": "epochs",
    "min_epochs": "trainer.min_steps",
    "max_steps": "steps",
    "max_time": "timeout for a cell, or budget for a sweep",
    "limit_train_batches": "steps, or data.train_size",
    "limit_test_batches": "data.test_size",
    "overfit_batches": "data.train_size and epochs",
    "val_check_interval": "eval_every",
    "check_val_every_n_epoch": "eval_every, which counts steps",
    "log_every_n_steps": "log_every for the terminal. Every step is recorded",
    "enable_checkpointing": "checkpoint_every and checkpoint_interval",
    "accumulate_grad_batches": "global_batch, the examples in one optimizer step",
    "gradient_clip_val": "clip",
    "gradient_clip_algorithm": "clip, which limits the norm",
    "default_root_dir": "output_dir",
}
_FIXED = {
    "limit_predict_batches": "a cell runs no prediction loop",
    "num_sanity_val_steps": "the check before training gives the first held-out loss. See trainer.limit_val_batches",
    "enable_progress_bar": "lexp shows the progress of the whole sweep. log_every adds a line every few steps",
    "enable_model_summary": "lexp counts the parameters itself. For a summary, add ModelSummary to callbacks",
    "inference_mode": "quantised layers keep tensors from evaluation for training",
    "use_distributed_sampler": "lexp shards each step itself, and repeats no example",
    "barebones": "it would switch off the logging that makes a cell's result",
    "plugins": "lexp brings its own for precision, checkpoints and the cluster",
    "sync_batchnorm": "language models have no batch norm",
    "reload_dataloaders_every_n_epochs": "the step's number alone fixes its examples",
    "enable_autolog_hparams": "every setting is recorded already",
    "model_registry": "lexp register puts a cell's model into MLflow's registry",
    "_target_": "lexp builds the Trainer",
}


def why_not_passed_on(flag: str) -> str | None:
    """The message for an argument of Lightning's Trainer that `trainer.*` does not take."""
    if flag in _SET_BY:
        return f"lexp sets the Trainer's {flag} itself. Use {_SET_BY[flag]}."
    return f"The Trainer's {flag} cannot be set: {_FIXED[flag]}." if flag in _FIXED else None


def _as_steps(value: Any) -> Any:
    return (int(value) or None) if type(value) in (bool, int) else value


def _as_limit(value: Any) -> Any:
    """As in Lightning, 1 is one batch and 1.0 is all of them."""
    if value is None:
        return None
    if type(value) not in (int, float) or not (0 < value < 1 or (value >= 1 and float(value).is_integer())):
        raise ValueError("should be a number of batches, or a fraction above 0. Every cell needs a held-out loss")
    if type(value) is float and value == 1:
        return None
    return value if value < 1 else int(value)


class TrainerSpec(Section):
    fast_dev_run: Annotated[Count | None, BeforeValidator(_as_steps)] = setting(
        None, "`true` or a count: [only try](hydra.md#lightnings-flags) so many steps and held-out batches."
    )
    limit_val_batches: Annotated[int | float | None, BeforeValidator(_as_limit)] = setting(
        None, "Evaluate on only so many batches of `global_batch` held-out rows, or on this fraction."
    )
    min_steps: Count | None = setting(None, "Steps that train before any early stop.")
    detect_anomaly: bool | None = setting(None, "Fail at the first NaN in a backward pass, and name its operation.")
    deterministic: Literal[True, False, "warn"] | None = setting(
        None, "Use only deterministic algorithms; `warn` allows the others, with a warning."
    )
    benchmark: bool | None = setting(None, "Let cuDNN time its algorithms.")
    profiler: Literal["simple", "advanced"] | None = setting(
        None, "`simple` or `advanced`: Lightning's profiler, into the cell's `fit-profiler.txt`."
    )

    def without_false(self) -> Self:
        """A flag that is switched off makes the same cell as one that is not given."""
        return self.model_copy(update={flag: None for flag, value in self if value is False})

    def held_out_rows(self, rows: int, global_batch: int) -> int:
        """How many of the held-out rows are evaluated. It depends on neither `batch` nor the layout."""
        limit = self.limit_val_batches
        if limit is None:
            return rows
        return max(1, int(round(rows * limit, 9))) if limit < 1 else min(rows, int(limit) * global_batch)
