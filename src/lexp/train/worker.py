"""A worker's entry. It needs only its job: no Hydra, no MLflow and no network."""

import os
import signal
import sys
import threading
from typing import IO

from lexp.spec.job import Job
from lexp.train.baseline import score_untrained
from lexp.train.cell import run_cell
from lexp.train.prepare import prepare


def work(channel: IO[bytes]) -> None:
    """Read one job from `channel`, whose closing then means that the sweep has gone."""
    job = Job.model_validate_json(channel.readline())
    threading.Thread(target=_end_with, args=[channel.fileno()], name="lifeline", daemon=True).start()
    {"prepare": prepare, "baseline": score_untrained, "train": run_cell}[job.task](job)


def _end_with(descriptor: int) -> None:
    os.read(descriptor, 1)
    if os.getpgrp() == os.getpid():  # Started any other way, the group is somebody else's.
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


if __name__ == "__main__":
    work(sys.stdin.buffer)
