import time
import warnings
from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lexp.callbacks.monitor import TimedStep, TotalsMonitor, over_ranks
from lexp.callbacks.workload import workload_of
from lexp.devices.backend import NvmlGpu, backend_of

_POLL_PROCESSES_EVERY_SEC = 5
_SHARED = "Another process used this GPU, so the speed, power and NVML's memory are not this run's alone."


class PowerMonitor(TotalsMonitor):
    """On NVIDIA GPUs, logs NVML's memory, power and energy, and calls `warn` if another process uses a GPU.

    Elsewhere it logs nothing. The summary's power and energy leave out the first step, and any that compiles.
    """

    def __init__(self, warn: Callable[[str], None] = warnings.warn) -> None:
        self._warn = warn
        self._gpu: NvmlGpu | None = None
        self._tokens = 0
        self._step_start: tuple[float, int | None] | None = None
        """The time and the energy counter when this step began."""
        self._next_poll, self._has_warned = 0.0, False
        self._totals = dict.fromkeys(("joules", "device_seconds", "tokens", "most_bytes"), 0.0)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        backend = backend_of(trainer.strategy.root_device)
        self._gpu = NvmlGpu(backend) if backend.is_nvidia else None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._gpu is not None and self._step_start is None:
            self._step_start = time.perf_counter(), self._gpu.millijoules()
        super().on_train_batch_start(trainer, pl_module, batch, batch_idx)

    def count_batch(self, pl_module: LightningModule, batch: Any) -> None:
        if self._gpu is not None:
            self._tokens += sum(workload_of(pl_module, batch).lengths)

    def measure(self, trainer: Trainer, step: TimedStep) -> dict[str, float | None]:
        if self._gpu is None:
            return {}
        own = self._milliwatts(self._gpu)
        milliwatts, lacking, tokens = over_ranks(trainer, [own or 0, int(own is None), self._tokens], "sum")
        used, others = over_ranks(trainer, [self._gpu.used_bytes() or 0, self._other_processes(self._gpu)], "max")
        self._tokens, self._totals["most_bytes"] = 0, max(self._totals["most_bytes"], used)
        if others and not self._has_warned:
            self._has_warned = True
            self._warn(_SHARED)
        work = {"joules": milliwatts / 1000 * step.seconds, "device_seconds": step.seconds * trainer.world_size}
        work |= {"tokens": tokens}
        if not (step.warmup or lacking):
            for name, amount in work.items():
                self._totals[name] += amount
        return {"nvml_memory_bytes": used or None} | ({} if lacking else _rates(work))

    def summary(self) -> dict[str, float | None]:
        return {"nvml_memory_max_bytes": int(self._totals["most_bytes"]) or None} | _rates(self._totals)

    def _milliwatts(self, gpu: NvmlGpu) -> int | None:
        """Compute the step's mean power from the energy counter, or take the latest sample if there is none."""
        assert self._step_start is not None
        (since, before), after, self._step_start = self._step_start, gpu.millijoules(), None
        if before is None or after is None:
            return gpu.milliwatts()
        return round((after - before) / (time.perf_counter() - since))

    def _other_processes(self, gpu: NvmlGpu) -> int:
        if time.monotonic() < self._next_poll:
            return 0
        self._next_poll = time.monotonic() + _POLL_PROCESSES_EVERY_SEC
        return gpu.other_processes() or 0


def _rates(work: dict[str, float]) -> dict[str, float | None]:
    joules = work["joules"]
    return {
        "power_watts": joules / work["device_seconds"] if joules else None,
        "energy_per_token_joules": joules / work["tokens"] if joules else None,
    }
