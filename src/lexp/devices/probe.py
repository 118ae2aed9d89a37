"""Describe this machine. It runs as a process of its own, because looking at a GPU initialises its driver."""

import os
import platform
from importlib.metadata import distributions, version
from itertools import takewhile
from typing import Any

import torch

from lexp.devices.backend import BACKENDS, backend_of
from lexp.devices.machine import Device, Machine
from lexp.devices.precision import has_fp8_units

_LIBRARIES = ("lexp", "torch", "lightning", "transformers", "tokenizers", "peft", "bitsandbytes")
_IF_INSTALLED = "deepspeed", "torchao", "liger-kernel", "lion-pytorch", "schedulefree", "galore-torch", "apollo-torch"


def probe() -> Machine:
    devices = [_described(kind) for kind in BACKENDS if backend_of(kind).count()]
    versions = {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
    versions |= {name: found.version for name in _IF_INSTALLED for found in distributions(name=name)}
    if devices[0].kind == "cuda":
        versions["cuda"] = str(torch.version.cuda or torch.version.hip)
    return Machine(devices=devices, versions=versions)


def _described(kind: Any) -> Device:
    first = backend_of(torch.device(kind, 0))
    found = Device(kind=kind, name=first.name(), native_bf16=first.has_bf16_units(), memory=first.total_bytes())
    if kind == "cpu":
        found.threads = torch.get_num_threads()
    elif kind == "hpu":  # A process can open only one.
        found.count = first.count()
    else:
        gpus = (backend_of(torch.device(kind, index)) for index in range(first.count()))
        alike = list(takewhile(lambda gpu: gpu.name() == found.name, gpus))
        found.count, found.native_fp8 = len(alike), has_fp8_units(first.device)
        found.uuids = [uuid for gpu in alike if (uuid := gpu.uuid())]
    return found


if __name__ == "__main__":
    print(probe().model_dump_json(), flush=True)
    os._exit(0)  # The command waits for this process, and torch is slow to shut down.
