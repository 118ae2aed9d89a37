"""A worker's connection to its sweep: receive the job, send reports, and exit when the connection closes."""

import _thread  # noqa: PLC2701  # Python documents it.
import os
import select
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from types import CodeType
from typing import Any

from lexp.runtime.job import Job, WorkerReport

_REPORT_EVERY_SEC = 1
_COLLECTIVE_PATHS = ("torch/distributed/", "torch/autograd/graph.py", "deepspeed/comm/")
_UNUSED_SIGNAL = signal.SIGURG


class Heartbeat:
    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._lock = channel, threading.Lock()
        with channel.makefile("rb") as lines:
            self.job = Job.model_validate_json(lines.readline())
        if self.job.spec.ranks > 1:  # Hang detection starts only once every rank has reported.
            self._execution = _ExecutionProbe()
            self.send(_report(ran_python=True))
        threading.Thread(target=self._run, name="heartbeat", daemon=True).start()

    def send(self, report: WorkerReport) -> None:
        with self._lock, suppress(OSError):
            self._channel.sendall(report.model_dump_json().encode() + b"\n")

    def _run(self) -> None:
        while not select.select([self._channel], [], [], _REPORT_EVERY_SEC if self.job.spec.ranks > 1 else None)[0]:
            self.send(_report(self._execution.has_run_python()))
        if os.getpgrp() == os.getpid():  # Started any other way, the group is somebody else's.
            os.killpg(0, signal.SIGKILL)
        os._exit(1)


class _ExecutionProbe:
    """Detect whether Python has run. Its line cannot tell, as a loop over slow calls always stands at the same one."""

    def __init__(self) -> None:
        self._pending: dict[int, Any] = {}
        self._positions: list[tuple[CodeType, int]] = []
        # A handler written in Python would be traced by torch.compile.
        signal.signal(_UNUSED_SIGNAL, self._pending.pop)

    def has_run_python(self) -> bool:
        before, self._positions = self._positions, _native_thread_positions()
        ran_python = not self._pending or self._positions != before
        self._pending[_UNUSED_SIGNAL] = None
        # No signal is sent, so no call is interrupted. The main thread runs the handler before its next instruction.
        _thread.interrupt_main(_UNUSED_SIGNAL)
        return ran_python


def _native_thread_positions() -> list[tuple[CodeType, int]]:
    """Return where threads such as autograd's stand. Python's own are left out, as they poll even in a hung rank."""
    # No frame is kept: a list that held this one would be a cycle, and keep every stack's tensors until collected.
    stacks = [[(f.f_code, f.f_lasti) for f, _ in traceback.walk_stack(top)] for top in sys._current_frames().values()]
    return [position for stack in stacks if stack[-1][0].co_filename != threading.__file__ for position in stack]


def _report(ran_python: bool) -> WorkerReport:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    return WorkerReport(
        busy=ran_python,
        waiting=any(folder in frame.f_code.co_filename for folder in _COLLECTIVE_PATHS),
        where=f"{frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}:{frame.f_lineno})",
    )
