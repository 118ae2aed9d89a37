"""Read and cap the memory that a device's allocator holds."""

import resource
import sys
import threading
import time
from collections.abc import Callable

import psutil
import torch

_WATCH_EVERY_SEC = 0.05


class ResidentMemory:
    """This process's resident memory, above its level when the object was made."""

    def __init__(self) -> None:
        self._baseline = psutil.Process().memory_info().rss
        self._earlier_high_water = _high_water()
        self._highest_seen = 0

    def now(self) -> int:
        used: int = max(0, psutil.Process().memory_info().rss - self._baseline)
        self._highest_seen = max(self._highest_seen, used)
        return used

    def peak(self) -> int:
        self.now()
        # The kernel's mark misses no spike, but speaks of our time only once it has risen.
        if (high_water := _high_water()) > self._earlier_high_water:
            self._highest_seen = max(self._highest_seen, high_water - self._baseline)
        return self._highest_seen


def counts_live_tensors(device: torch.device) -> bool:
    """Whether torch keeps allocator statistics, peaks included, for this device."""
    return hasattr(torch.get_device_module(device), "max_memory_allocated")


def reserved_bytes(device: torch.device, resident: ResidentMemory) -> tuple[int, int]:
    """What the allocator holds now, and the most that it is known to have held."""
    if device.type == "cpu":
        return resident.now(), resident.peak()
    if device.type == "mps":
        return (held := torch.mps.driver_allocated_memory()), held
    module = torch.get_device_module(device)
    return module.memory_reserved(device), module.max_memory_reserved(device)


def limit_memory(device: torch.device, limit: int, resident: ResidentMemory, on_excess: Callable[[int], None]) -> None:
    """A GPU's allocator raises at the limit. A CPU's has none, so a thread watches and calls `on_excess`."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), device)
    elif device.type == "mps":
        torch.mps.set_per_process_memory_fraction(min(2.0, limit / torch.mps.recommended_max_memory()))
    else:

        def watch() -> None:
            while (used := resident.peak()) <= limit:
                time.sleep(_WATCH_EVERY_SEC)
            on_excess(used)

        threading.Thread(target=watch, name="memory limit", daemon=True).start()


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether the error, or one that it wraps, is a failed allocation."""
    while error is not None:
        text = str(error).lower()
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return True
        if any(sign in text for sign in ("out of memory", "can't allocate memory", "status_alloc_failed")):
            return True
        error = error.__cause__
    return False


def _high_water() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
