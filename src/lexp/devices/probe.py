"""Describe this machine. It runs as a process of its own, because looking at a GPU initialises CUDA."""

import platform
from importlib.metadata import version
from itertools import takewhile

import psutil
import torch

from lexp.devices.precision import has_fp8_units
from lexp.spec.machine import Device, Machine

_LIBRARIES = ("lexp", "torch", "lightning", "transformers", "tokenizers", "peft", "bitsandbytes")


def probe() -> Machine:
    devices = []
    versions = {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
    cpu = torch.cpu.get_capabilities()
    cpu_name = str(cpu.get("cpu_name") or platform.machine())
    if torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        name, fp8 = torch.cuda.get_device_name(), has_fp8_units(torch.device("cuda", 0))
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        uuids = [f"GPU-{card.uuid}" for card in takewhile(lambda card: card.name == name, cards)]
        card = Device(kind="cuda", name=name, native_bf16=native, native_fp8=fp8, count=len(uuids), uuids=uuids)
        card.memory = torch.cuda.get_device_properties(0).total_memory
        devices.append(card)
        versions["cuda"] = str(torch.version.cuda or torch.version.hip)
    if torch.backends.mps.is_available():
        native = torch.backends.mps.is_macos_or_newer(14, 0)
        memory = torch.mps.recommended_max_memory()
        devices.append(Device(kind="mps", name=f"{cpu_name} GPU", native_bf16=native, memory=memory, count=1))
    # Without these units, bf16 products are many times slower than fp32 ones.
    native = bool(cpu.get("avx512_bf16") or cpu.get("amx_bf16"))
    threads, memory = torch.get_num_threads(), psutil.virtual_memory().total
    devices.append(Device(kind="cpu", name=cpu_name, native_bf16=native, threads=threads, memory=memory))
    return Machine(devices=devices, versions=versions)


if __name__ == "__main__":
    print(probe().model_dump_json())
