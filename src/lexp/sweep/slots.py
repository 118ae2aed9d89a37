"""Find a free device for a cell that runs beside others."""

import os
import socket
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from lexp.spec.locations import cache_dir
from lexp.spec.machine import Device


@dataclass(frozen=True)
class Slot:
    """A card, or some of a CPU's cores. No other sweep takes it until `held` is closed."""

    env: dict[str, str] = field(default_factory=dict)
    cores: list[int] = field(default_factory=list)
    held: ExitStack = field(default_factory=ExitStack)


def slot_count(device: Device, wanted: int) -> int:
    """Of accelerators, only NVIDIA's cards can be told apart and seen to be free."""
    return min(wanted, len(_cores()) if device.kind == "cpu" else len(device.uuids) or 1)


def free_slot(device: Device, slots: int) -> Slot | None:
    if device.kind == "cpu":
        cores = _cores()
        each = len(cores) // slots
        for share in (cores[start : start + each] for start in range(0, each * slots, each)):
            if (held := _hold([f"core-{core}" for core in share])) is not None:
                return Slot(cores=share, held=held)
        return None
    for uuid in device.uuids:
        if (held := _hold([uuid])) is not None:
            if uuid not in _cards_in_use():
                return Slot(env={"CUDA_VISIBLE_DEVICES": uuid}, held=held)
            held.close()
    return None


def _hold(names: list[str]) -> ExitStack | None:
    folder = cache_dir() / "devices" / socket.gethostname()
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(Timeout), ExitStack() as held:
        for name in names:
            held.enter_context(FileLock(folder / f"{name}.lock", blocking=False))
        return held.pop_all()
    return None


def _cards_in_use() -> list[str]:
    """By any program."""
    query = ["nvidia-smi", "--query-compute-apps=gpu_uuid", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(query, capture_output=True, text=True, timeout=30).stdout.split()
    return []


def _cores() -> list[int]:
    """Those that this process may use, with a core's hardware threads next to each other."""

    def siblings(core: int) -> str:
        with suppress(OSError):
            return Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
        return ""

    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return sorted(allowed, key=lambda core: (siblings(core), core))
