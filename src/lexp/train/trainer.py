"""Build Lightning's Trainer for a cell, with its logger and accelerator."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.profilers import AdvancedProfiler, SimpleProfiler

from lexp.devices.backend import backend_of
from lexp.devices.precision import Placement
from lexp.parallel.strategy import AS_SHARDS, BaseStrategy
from lexp.results import lines
from lexp.results.folder import CellFolder
from lexp.results.metrics import METRICS, STEP_PREFIX
from lexp.spec.schema import Spec
from lexp.train.checkpoint.files import AtomicCheckpointIO
from lexp.utils import user_code

_PROFILERS = {"simple": SimpleProfiler, "advanced": AdvancedProfiler}


class _LossScaling(MixedPrecision):
    @contextmanager
    def forward_context(self) -> Iterator[None]:
        """Skip Lightning's autocast, which would cover backward passes too. The forward pass has its own."""
        yield


class _Trainer(Trainer):
    fast_dev_run: int | bool

    def save_checkpoint(self, filepath: Any, weights_only: bool | None = None, storage_options: Any = None) -> None:
        """Save a schedule-free optimizer's training weights for lexp to resume from, and their average for a user."""
        module: Any = self.lightning_module
        with module.averaged_weights.using(averaged=storage_options != AS_SHARDS):
            super().save_checkpoint(filepath, weights_only, storage_options)


def build_trainer(
    spec: Spec, strategy: BaseStrategy, folder: CellFolder, steps: int, callbacks: Sequence[Callback]
) -> Trainer:
    placement = Placement.of(spec)
    # Named, so that Lightning does not take a Slurm allocation for a multi-process job.
    plugins: list[Any] = [LightningEnvironment(), AtomicCheckpointIO(mmap=spec.ranks > 1)]
    if placement.compute_dtype == torch.float16:
        kind = placement.device.type
        plugins.append(_LossScaling("16-mixed", kind, torch.amp.GradScaler(kind)))
    own = [logger for logger in spec.loggers.values() if logger]
    for callback in callbacks:
        # Lightning would choose the folder of lexp's own checkpoints, which is removed when the cell ends.
        if isinstance(callback, ModelCheckpoint) and callback.dirpath is None:
            callback.dirpath = str(folder.callback_checkpoints)
    flags = spec.trainer
    trainer = _Trainer(
        accelerator=accelerator_for(placement.device.type),
        devices=spec.devices,
        num_nodes=spec.nodes,
        strategy=strategy,
        use_distributed_sampler=False,  # It would repeat examples to fill the last batch.
        plugins=plugins,
        max_steps=steps,
        min_steps=flags.min_steps and min(flags.min_steps, steps),
        max_epochs=-1,
        num_sanity_val_steps=-1,  # The whole held-out set, which gives the loss before training.
        check_val_every_n_epoch=None,
        # `trainer.limit_val_batches` shortens the split itself, for the baseline and a search's pauses too.
        limit_val_batches=(flags.fast_dev_run or 1) if spec.trial else None,
        callbacks=list(callbacks),
        logger=[CellLogger(folder), *map(user_code.instantiate, own)] if strategy.dims.is_rank_zero else False,
        log_every_n_steps=1,
        default_root_dir=folder.path,
        # A user's own ModelCheckpoint is allowed; Lightning's default one is not wanted.
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        inference_mode=False,  # Quantised layers keep tensors from evaluation for training.
        detect_anomaly=bool(flags.detect_anomaly),
        deterministic=flags.deterministic,
        benchmark=flags.benchmark,
        profiler=_PROFILERS[flags.profiler](folder.path, "profiler") if flags.profiler else None,
    )
    # Callbacks go by this. As an argument, it would also replace the logger that writes the cell's folder.
    trainer.fast_dev_run = flags.fast_dev_run or False
    return trainer


class TorchAccelerator(Accelerator):
    """A Lightning accelerator for a torch device type that Lightning does not know."""

    kind: str

    def setup_device(self, device: torch.device) -> None:
        backend_of(device).select()

    def teardown(self) -> None:
        """Do nothing: the process ends with its cell."""

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        live = backend_of(device).live()
        return {"memory_in_use_bytes": live.now, "memory_peak_bytes": live.peak} if live else {}

    @staticmethod
    def parse_devices(devices: Any) -> int:
        return int(devices)

    @classmethod
    def get_parallel_devices(cls, devices: int) -> list[torch.device]:
        return [torch.device(cls.kind, index) for index in range(devices)]

    @classmethod
    def auto_device_count(cls) -> int:
        return backend_of(cls.kind).count()

    @classmethod
    def is_available(cls) -> bool:
        return cls.auto_device_count() > 0

    @classmethod
    def name(cls) -> str:
        return cls.kind


def accelerator_for(kind: str) -> str | Accelerator:
    if kind in AcceleratorRegistry:
        return kind
    # Lightning asks the class, not the instance.
    accelerator: Accelerator = type(f"{kind.upper()}Accelerator", (TorchAccelerator,), {"kind": kind})()
    return accelerator


class CellLogger(Logger):
    """Write metrics to the cell's folder. The commanding process forwards them to MLflow."""

    name = version = ""

    def __init__(self, folder: CellFolder) -> None:
        self._folder = folder
        self._step: dict[str, float] = {}

    @property
    def save_dir(self) -> str:
        return str(self._folder.path)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the spec is already in the folder."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        series = {}
        for name, value in metrics.items():
            if name.startswith(STEP_PREFIX):
                self._step[name.removeprefix(STEP_PREFIX)] = value
            elif name not in (*METRICS, "epoch"):  # Summaries go to result.json, and Lightning adds `epoch`.
                series[name] = float(value)
        if series:
            lines.append(self._folder.series_file, {**series, "step": step or 0})
        # The module logs after every callback, so its loss completes the step's line.
        if f"{STEP_PREFIX}loss" in metrics:
            own = {name.removeprefix(STEP_PREFIX): value for name, value in metrics.items()}
            lines.append(self._folder.steps_file, {"step": step, **own, **self._step})
            self._step = {}
