"""Callbacks that make a real worker fail in a chosen way."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback


class Fault(Callback):
    """Strikes after the step `at`. With `armed_by`, only while that file exists, and it removes the file."""

    def __init__(self, kind, at=2, armed_by=None):
        self.kind, self.at, self.armed_by = kind, at, armed_by

    def on_train_batch_end(self, trainer, module, *_):
        if self.armed_by is None:
            if trainer.global_step == self.at:
                getattr(self, self.kind)(module)
        elif (armed := Path(self.armed_by)).exists() and trainer.global_step == int(armed.read_text() or self.at):
            armed.unlink()
            getattr(self, self.kind)(module)

    def none(self, module):
        pass

    def error(self, module):
        raise RuntimeError("a fault in [bold]my[/bold] callback")

    def segfault(self, module):
        ctypes.string_at(0)

    def exit(self, module):
        os._exit(3)

    def kill(self, module):
        os.kill(os.getpid(), signal.SIGKILL)

    def terminate(self, module):
        os.kill(os.getpid(), signal.SIGTERM)

    def kill_server(self, module):
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)

    def hang(self, module):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        Path("child.pid").write_text(str(child.pid))
        time.sleep(600)

    def stall(self, module):
        time.sleep(3)

    def hoard(self, module):
        self.held = torch.ones(2**28)
        time.sleep(5)

    def overallocate(self, module):
        torch.empty(2**60, dtype=torch.uint8)

    def poison(self, module):
        next(p for p in module.parameters() if p.requires_grad).data.fill_(float("nan"))


def fault(kind, **options):
    """The overrides that add a Fault. `kind` may list several, to sweep over them."""
    settings = {"_target_": "faults.Fault", "kind": kind, **options}
    return " ".join(f"callbacks.fault.{key}={value}" for key, value in settings.items())
