"""Run cells on this machine and on any nodes that have joined it, one at a time or side by side."""

import os
import socket
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from lexp.cell.cell import Cell
from lexp.devices.machine import Device, choose_device
from lexp.display.display import Display
from lexp.runtime.job import Job
from lexp.runtime.supervisor import JobHandle, Supervisor
from lexp.runtime.workers import Workers
from lexp.spec.schema import Spec
from lexp.sweep.baseline import provide_baseline
from lexp.sweep.executors.base import Executor
from lexp.sweep.reference import provide_reference
from lexp.utils.locations import cache_dir


@dataclass(frozen=True)
class Slot:
    """A GPU, or some CPU cores. No other sweep takes it until the locks in `held` are closed."""

    env: dict[str, str] = field(default_factory=dict)
    cores: list[int] = field(default_factory=list)
    held: ExitStack = field(default_factory=ExitStack)


class LocalExecutor(Executor):
    def __init__(self, workers: Workers, display: Display) -> None:
        super().__init__(workers, display)
        self._slots: dict[Cell, Slot] = {}

    def device_for(self, spec: Spec) -> Device:
        device = choose_device(spec.hardware, self._workers.machine)
        device = device.model_copy(update={"nodes": 1 + len(self._workers.remote_nodes)})
        return device.shared_by(spec.devices * _concurrency(spec, device))

    def reserve(self, cell: Cell) -> bool:
        concurrency = _concurrency(cell.spec, cell.device)
        if len(self._slots) >= min(_concurrency(other.spec, other.device) for other in (cell, *self._slots)):
            return False
        slot = free_slot(cell.device, concurrency) if concurrency > 1 else Slot()
        if slot is None:
            if not self._slots:
                self._display.say("Every device is in use; waiting for a free one.")
            return False
        self._slots[cell] = slot
        return True

    def release(self, cell: Cell) -> None:
        if cell in self._slots:
            self._slots.pop(cell).held.close()

    def start(self, cell: Cell, job: Job) -> JobHandle:
        slot = self._slots[cell]
        job = job.model_copy(update={"cores": slot.cores})
        if failed := provide_reference(job, self._workers, self._display.scoring_reference, slot.env):
            return failed
        provide_baseline(job, self._workers, self._display.scoring_untrained, self._display.warn, slot.env)
        return Supervisor(job, self._workers, slot.env)


def _concurrency(spec: Spec, device: Device) -> int:
    """How many such cells may run at once. Of accelerators, only NVIDIA's can be told apart and seen to be free."""
    if spec.side_by_side == 1 or spec.ranks > 1:
        return 1
    return min(spec.side_by_side, len(_cores()) if device.kind == "cpu" else len(device.uuids) or 1)


def free_slot(device: Device, slots: int) -> Slot | None:
    if device.kind == "cpu":
        cores = _cores()
        each = len(cores) // slots
        for share in (cores[start : start + each] for start in range(0, each * slots, each)):
            if (held := _lock_devices([f"core-{core}" for core in share])) is not None:
                return Slot(cores=share, held=held)
        return None
    for uuid in device.uuids:
        if (held := _lock_devices([uuid])) is not None:
            if uuid not in _gpus_in_use():
                return Slot(env={"CUDA_VISIBLE_DEVICES": uuid}, held=held)
            held.close()
    return None


def _lock_devices(names: list[str]) -> ExitStack | None:
    folder = cache_dir() / "devices" / socket.gethostname()
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(Timeout), ExitStack() as held:
        for name in names:
            held.enter_context(FileLock(folder / f"{name}.lock", blocking=False))
        return held.pop_all()
    return None


def _gpus_in_use() -> list[str]:
    """The UUIDs of the GPUs that any program is using."""
    query = ["nvidia-smi", "--query-compute-apps=gpu_uuid", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(query, capture_output=True, text=True, timeout=30).stdout.split()
    return []


def _cores() -> list[int]:
    """The cores that this process may use, with each core's hardware threads next to each other."""

    def siblings(core: int) -> str:
        with suppress(OSError):
            return Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
        return ""

    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return sorted(allowed, key=lambda core: (siblings(core), core))
