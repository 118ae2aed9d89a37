"""A worker's entry point. It needs only its job: no Hydra, no MLflow and no network."""

import os
import socket
import traceback

import torch

from lexp.compat.lightning import set_torch_flags
from lexp.models.libraries import forbid_hub_kernels
from lexp.plan.predict import write_forecast
from lexp.runtime.heartbeat import Heartbeat
from lexp.runtime.job import WorkerReport
from lexp.train.baseline import score_untrained
from lexp.train.cell import run_cell
from lexp.train.failures import classify, lost_peer
from lexp.train.prepare import prepare
from lexp.train.reference import compute_reference

_JOBS = {"prepare": prepare, "forecast": write_forecast, "baseline": score_untrained, "reference": compute_reference}


def work() -> None:
    """Run the job that arrives on standard input, which is a socket to the sweep."""
    forbid_hub_kernels()  # Again, since a worker takes its sweep's environment.
    heartbeat = Heartbeat(socket.socket(fileno=os.dup(0)))
    job = heartbeat.job
    if job.cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, job.cores)
    if job.threads and job.threads != torch.get_num_threads():
        torch.set_num_threads(job.threads)
    if job.kind == "train":
        set_torch_flags(job.spec.trainer.deterministic, job.spec.trainer.benchmark)  # Loading computes too.
        run_cell(job, heartbeat)
    try:
        _JOBS[job.kind](job)
    except Exception as error:
        traceback.print_exc()
        status, reason = classify(error)
        heartbeat.send(WorkerReport(status=status, error=reason, lost_peer=lost_peer(error)))
