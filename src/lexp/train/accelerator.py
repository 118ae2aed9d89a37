"""A Lightning accelerator for the devices that torch knows and Lightning does not, such as XPU and HPU."""

from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator, AcceleratorRegistry

from lexp.devices.backend import backend_of


class TorchAccelerator(Accelerator):
    kind: str

    def setup_device(self, device: torch.device) -> None:
        backend_of(device).select()

    def teardown(self) -> None:
        """The process ends with its cell."""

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
