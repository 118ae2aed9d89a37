from collections import Counter
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lexp.callbacks.monitor import Monitor, TimedStep, over_ranks
from lexp.callbacks.workload import workload_of


class ThroughputMonitor(Monitor):
    """Logs step time, and real tokens and examples per second over all devices.

    The summary leaves out the first step, and any that compiles.
    """

    def __init__(self) -> None:
        self._step: Counter[str] = Counter()
        self._devices = 1
        self._totals = dict.fromkeys(("steps", "tokens", "samples", "seconds", "seconds_with_warmup"), 0.0)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._devices = trainer.world_size

    def count_batch(self, pl_module: LightningModule, batch: Any) -> None:
        lengths = workload_of(pl_module, batch).lengths
        self._step.update(tokens=sum(lengths), samples=len(lengths))

    def measure(self, trainer: Trainer, step: TimedStep) -> dict[str, float]:
        tokens, samples = over_ranks(trainer, [self._step.pop("tokens"), self._step.pop("samples")], "sum")
        self._totals["seconds_with_warmup"] += step.seconds
        if not step.warmup:
            for name, amount in (("steps", 1), ("tokens", tokens), ("samples", samples), ("seconds", step.seconds)):
                self._totals[name] += amount
        return {
            "tokens": tokens,
            "samples": samples,
            "step_time_sec": step.seconds,
            "tokens_per_sec": tokens / step.seconds,
            "tokens_per_sec_per_device": tokens / step.seconds / self._devices,
            "samples_per_sec": samples / step.seconds,
            "warmup": int(step.warmup),
        }

    def summary(self) -> dict[str, float | None]:
        totals, seconds = self._totals, self._totals["seconds"]
        return {
            "tokens_per_sec": totals["tokens"] / seconds if seconds else None,
            "tokens_per_sec_per_device": totals["tokens"] / seconds / self._devices if seconds else None,
            "samples_per_sec": totals["samples"] / seconds if seconds else None,
            "step_time_sec": seconds / totals["steps"] if seconds else None,
            "train_time_sec": totals["seconds_with_warmup"] or None,
        }

    def state_dict(self) -> dict[str, Any]:
        return dict(self._totals)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._totals = dict(state_dict)
