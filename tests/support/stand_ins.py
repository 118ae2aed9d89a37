"""Device modules for hardware that is not here, each with only the calls and arguments that its vendor documents."""

from types import SimpleNamespace

GIB = 2**30


class _Card:
    def __init__(self, names=("Card",)):
        self.names, self.calls = list(names), []
        self.live = self.live_peak = 0

    def allocate(self, count):
        self.live += count
        self.live_peak = max(self.live_peak, self.live)

    def is_available(self):
        return bool(self.names)

    def device_count(self):
        return len(self.names)

    def get_device_name(self, device=None):
        return self.names[device.index or 0]

    def set_device(self, device):
        self.calls.append(f"use {device}")

    def memory_allocated(self, device=None):
        return self.live

    def max_memory_allocated(self, device=None):
        return self.live_peak

    def reset_peak_memory_stats(self, device=None):
        self.live_peak = self.live


class LikeCuda(_Card):
    """torch.cuda, under CUDA or ROCm, and torch.xpu."""

    def get_device_properties(self, device=None):
        return SimpleNamespace(total_memory=16 * GIB, uuid=f"uuid-{device.index or 0}")

    def get_device_capability(self, device=None):
        return 9, 4

    def is_bf16_supported(self, including_emulation=True):
        return True

    def synchronize(self, device=None):
        self.calls.append("synchronize")

    def memory_reserved(self, device=None):
        return 3 * GIB

    def max_memory_reserved(self, device=None):
        return 4 * GIB

    def set_per_process_memory_fraction(self, fraction, device=None):
        self.calls.append(f"cap {fraction}")


class Gaudi(_Card):
    def is_bf16_supported(self):
        return True

    def synchronize(self):
        self.calls.append("synchronize")

    def memory_stats(self, device=None):
        return {"Limit": 16 * GIB, "InUse": self.live, "MaxInUse": self.live_peak}

    def memory_reserved(self, device=None):
        return 16 * GIB


class Apple:
    def __init__(self):
        self.calls = []

    def is_available(self):
        return True

    def device_count(self):
        return 1

    def synchronize(self):
        self.calls.append("synchronize")

    def recommended_max_memory(self):
        return 16 * GIB

    def driver_allocated_memory(self):
        return 3 * GIB

    def set_per_process_memory_fraction(self, fraction):
        self.calls.append(f"cap {fraction}")
