"""A worker's line to its sweep. The job comes down it, reports go up it, and its closing ends the worker."""

import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

import psutil

from lexp.spec.job import Job, Report

_REPORT_EVERY_SEC = 1
# A thread that only waits still wakes now and then.
_BUSY_CPU_SEC = 0.1
_WAITS_IN = ("torch/distributed/", "torch/autograd/graph.py", "deepspeed/comm/")


class Lifeline:
    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._lock = channel, threading.Lock()
        with channel.makefile("rb") as lines:
            self.job = Job.model_validate_json(lines.readline())
        if self.job.spec.ranks > 1:  # A rank that has never been heard from is not suspected of hanging.
            self.say(_state(computed=True))
        threading.Thread(target=self._hold, name="lifeline", daemon=True).start()

    def say(self, report: Report) -> None:
        with self._lock, suppress(OSError):
            self._channel.sendall(report.model_dump_json().encode() + b"\n")

    def _hold(self) -> None:
        used = time.process_time()
        while not select.select([self._channel], [], [], _REPORT_EVERY_SEC if self.job.spec.ranks > 1 else None)[0]:
            self.say(_state(computed=time.process_time() - used > _BUSY_CPU_SEC))
            used = time.process_time()
        if os.getpgrp() == os.getpid():  # Started any other way, the group is somebody else's.
            os.killpg(0, signal.SIGKILL)
        os._exit(1)


def _state(computed: bool) -> Report:
    stack = list(traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0]))
    (frame, line), on_disk = stack[0], psutil.Process().status() == psutil.STATUS_DISK_SLEEP
    return Report(
        busy=computed or on_disk or _a_child_runs(),
        waiting=any(folder in frame.f_code.co_filename for folder in _WAITS_IN),
        where=f"{frame.f_code.co_name} ({Path(frame.f_code.co_filename).name}:{line})",
    )


def _a_child_runs() -> bool:
    """Such as a compiler."""
    with suppress(psutil.Error):
        return any(child.status() == psutil.STATUS_RUNNING for child in psutil.Process().children(recursive=True))
    return True
