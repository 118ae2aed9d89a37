"""Run each cell as a Slurm job. The jobs write to the cells' folders, and only this process writes to MLflow."""

import re
import signal
import subprocess
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from lexp.cell.cell import Cell
from lexp.devices.machine import Device, assumed_device, choose_device
from lexp.display.display import Display
from lexp.results import atomic
from lexp.results.folder import CellFolder
from lexp.results.record import Result, Status
from lexp.results.units import show_bytes
from lexp.runtime.job import Job
from lexp.runtime.supervisor import JobHandle
from lexp.runtime.worker_group import last_log_line
from lexp.runtime.workers import Workers
from lexp.spec.schema import Spec
from lexp.sweep.executors.base import Executor
from lexp.sweep.executors.slurm_memory import Partition, is_set_by_user
from lexp.sweep.executors.slurm_queue import ArrayTask, JobStatus, array_status
from lexp.utils.errors import InputError

_CPUS_PER_GPU = 4
_SBATCH_ERROR = "sbatch: error:"
_ORDINARY_WAITS = ("None", "Priority", "Resources", "BeginTime", "JobArrayTaskLimit")
# A shared file system can be this slow to show a file that another machine wrote.
_RESULT_WAIT_SEC = 90
_STATUSES: dict[str, Status] = {
    "CANCELLED": "interrupted",
    "PREEMPTED": "interrupted",
    "TIMEOUT": "timeout",
    "OUT_OF_MEMORY": "oom",
}

Submit = Callable[[dict[str, Any], list[Job], Path], "subprocess.Popen[bytes]"]
"""Submit jobs, given changes to the launcher's settings and a log file. The process fails if Slurm refuses them."""


@dataclass
class _JobArray:
    """Cells that need the same resources, and are submitted together."""

    name: str
    resources: dict[str, Any]
    mem_gb: int | None
    """The memory that lexp requests on each node, if the user has set none."""
    jobs: list[Job] = field(default_factory=list)
    submitter: "subprocess.Popen[bytes] | None" = None
    was_seen: bool = False
    unfinished: int = 0

    @property
    def log(self) -> Path:
        return self.jobs[0].folder.parent / ".submitit" / f"{self.name}.log"

    def accepts(self, resources: dict[str, Any], mem_gb: int | None) -> bool:
        """Whether a cell can join. It never waits for more than twice the memory that it needs."""
        is_alike = (self.mem_gb or 0).bit_length() == (mem_gb or 0).bit_length()
        return self.submitter is None and self.resources == resources and is_alike

    def end_submitter(self) -> None:
        if self.submitter is not None and self.submitter.stdin is not None:
            self.submitter.kill()
            self.submitter.wait()
            self.submitter.stdin.close()

    @property
    def needs_retry(self) -> bool:
        """Whether Slurm refused it with lexp's memory request. Some clusters allow none, or have no such node."""
        job = self.job(0) if self.mem_gb else None
        return job is not None and job.state == "REFUSED" and _SBATCH_ERROR in self.log.read_text(errors="replace")

    def job(self, index: int) -> JobStatus | None:
        """One job's status, or None until Slurm lists the array."""
        if self.submitter is None:
            return None
        has_quit, found = self.submitter.poll() is not None, array_status(self.name)
        if has_quit and not self.was_seen:
            found.refresh(force=True)
        self.was_seen |= any(not job.was_refused for job in found.jobs.values())
        if self.was_seen:
            return found.jobs.get(index, JobStatus("", "COMPLETED"))
        return JobStatus("", "REFUSED" if self.submitter.returncode else "COMPLETED") if has_quit else None


class SlurmExecutor(Executor):
    has_queue = True

    def __init__(self, workers: Workers, display: Display, settings: dict[str, Any], submit: Submit) -> None:
        """`settings` are the launcher's."""
        super().__init__(workers, display)
        self._settings, self._submit = settings, submit
        self._arrays: list[_JobArray] = []
        self._in_queue: set[Cell] = set()
        # A lost connection then leaves the jobs running, for the same command to find.
        if threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGHUP)):
            signal.signal(signal.SIGHUP, signal.SIG_DFL)

    def device_for(self, spec: Spec) -> Device:
        """The device that a job will get: a named GPU, which the node checks, or else one like this machine's."""
        hardware, settings = spec.hardware, self._settings
        if settings["nodes"] not in (1, spec.nodes):
            raise InputError(f"hydra.launcher.nodes would be overruled. Set nodes={settings['nodes']} instead.")
        if hardware.kind not in ("auto", "cpu", "mps"):
            return assumed_device(hardware)
        device = choose_device(hardware, self._workers.machine)
        if device.kind == "cpu" and hardware.kind == "auto" and self._asks_for_gpus:
            raise InputError(
                "The jobs ask for GPUs, and this machine has none to go by. Name the GPU, as in hardware=h100-sxm."
            )
        threads = device.threads and self._cpus(spec.devices, device.kind)
        return device.model_copy(update={"count": None, "nodes": None, "threads": threads}).shared_by(spec.devices)

    def reserve(self, cell: Cell) -> bool:
        if has_room := len(self._in_queue) < self._settings["array_parallelism"]:
            self._in_queue.add(cell)
        return bool(has_room)

    def release(self, cell: Cell) -> None:
        self._in_queue.discard(cell)

    def start(self, cell: Cell, job: Job) -> JobHandle:
        spec, kind = cell.spec, cell.device.kind
        # One task on each node, which starts that node's ranks itself.
        cpus = None if self._settings["cpus_per_gpu"] else self._cpus(spec.devices, kind)
        resources = {"nodes": spec.nodes, "tasks_per_node": 1, "cpus_per_task": cpus}
        if kind in ("cuda", "xpu") and not self._asks_for_gpus:
            resources["gpus_per_node"] = spec.devices
        elif each := self._settings["gpus_per_task"]:
            resources["gpus_per_task"] = max(each * self._settings["tasks_per_node"], spec.devices)
        mem_gb = self._memory_gb(job, cpus or self._settings["cpus_per_gpu"] * spec.devices)
        array = next((array for array in self._arrays if array.accepts(resources, mem_gb)), None)
        if array is None:
            name = f"{re.sub(r'[^A-Za-z0-9_.-]', '-', self._settings['name'])}-{uuid.uuid4().hex[:8]}"
            self._arrays.append(array := _JobArray(name, resources, mem_gb))
        array.mem_gb = max(array.mem_gb or 0, mem_gb or 0) or None
        # A CPU's peak was measured on this machine, so the node measures its own.
        array.jobs.append(job.model_copy(update={"peak_tflops": None}) if kind == "cpu" else job)
        array.unfinished += 1
        folder, index = CellFolder(job.folder), len(array.jobs) - 1
        atomic.write_text(folder.slurm_file, ArrayTask(name=array.name, index=index).model_dump_json())
        return _SlurmJobHandle(array, index, folder)

    def wait(self) -> None:
        for array in self._arrays:
            if array.needs_retry:
                self._display.warn(
                    f"Slurm refused {array.name}, which is tried again with no memory request. {_refusal(array.log)}"
                )
                array.end_submitter()
                array.submitter = array.mem_gb = None
            if array.submitter is None and array.jobs:
                array.log.parent.mkdir(mode=0o700, exist_ok=True)  # The jobs' settings may hold secrets.
                memory = {"mem_gb": array.mem_gb} if array.mem_gb else {}
                array.submitter = self._submit(array.resources | memory | {"name": array.name}, array.jobs, array.log)
                asks = f", with {array.mem_gb} GiB on each node" * bool(memory)
                self._display.say(f"Submitting {len(array.jobs)} of the cells to Slurm, as {array.name}{asks}.")
            elif array.unfinished:
                for job in array_status(array.name).jobs.values():
                    if job.state == "PENDING" and job.reason not in _ORDINARY_WAITS:
                        self._display.warn(f"Slurm holds back a job of {array.name}: {job.reason}.")
        super().wait()

    def close(self) -> None:
        for array in self._arrays:
            array.end_submitter()

    @property
    def _asks_for_gpus(self) -> bool:
        settings = self._settings
        return bool(settings["gpus_per_node"] or settings["gpus_per_task"] or "gpu" in (settings["gres"] or ""))

    @cached_property
    def _partition(self) -> Partition:
        return Partition.look_up(self._settings)

    def _memory_gb(self, job: Job, cpus: int) -> int | None:
        """The memory to request on each node, if any."""
        if job.host_bytes is None:
            return None
        needed, wanted = job.host_bytes
        predicted = f"{job.folder.name} needs about {show_bytes(needed)} of host memory"
        if is_set_by_user(self._settings):
            if 0 < (given := self._settings["mem_gb"] or 0) * 2**30 < needed:
                self._display.warn(f"{predicted}, and hydra.launcher.mem_gb is {given}.")
            return None
        if self._partition.allocates_memory and (most := self._partition.most) < needed:
            self._display.warn(f"{predicted}, and its job can have at most {show_bytes(most)} on a node.")
        return self._partition.request_gb(wanted, cpus, gpus=job.spec.devices * (job.spec.hardware.kind != "cpu"))

    def _cpus(self, devices: int, kind: str) -> int:
        asked = (self._settings["cpus_per_task"] or 0) * self._settings["tasks_per_node"]
        return int(asked or devices * (1 if kind == "cpu" else _CPUS_PER_GPU))


class _SlurmJobHandle:
    def __init__(self, array: _JobArray, index: int, folder: CellFolder) -> None:
        self._array, self._index, self._folder = array, index, folder
        self._job: JobStatus | None = None
        self._ended: tuple[int, float] | None = None
        self._to_cancel = False

    @property
    def has_started(self) -> bool:
        return self._job is not None and self._job.state == "RUNNING"

    def is_over(self) -> bool:
        job = self._job = self._array.job(self._index)
        if job is not None and self._to_cancel and job.id:
            subprocess.run(["scancel", job.id], capture_output=True)
            self._to_cancel = False
        if job is None or not (job.has_ended or job.state == "REFUSED") or self._array.needs_retry:
            self._ended = None
            return False
        polls, now = array_status(self._array.name).polls, time.monotonic()
        self._ended = self._ended or (polls, now)
        if job.state in ("PREEMPTED", "NODE_FAIL"):  # On its way back into the queue, a job passes through these.
            return polls > self._ended[0] + 1
        has_result = self._folder.result_file in self._folder.path.iterdir()
        return has_result or job.state != "COMPLETED" or now - self._ended[1] > _RESULT_WAIT_SEC

    def interrupt(self) -> None:
        self._to_cancel = True

    def finalize(self, draft: Result) -> None:
        job, folder = self._job, self._folder
        if self._ended is None or job is None:
            return  # The job goes on, and the same command finds it.
        self._array.unfinished -= 1
        folder.slurm_file.unlink(missing_ok=True)
        if not self._array.unfinished:
            self._array.end_submitter()
        if job.state == "REFUSED":
            folder.finish(draft, "failed", f"Slurm refused the job. {_refusal(self._array.log)}")
        elif (result := folder.result()) is None or (result.status == "interrupted" and job.state != "COMPLETED"):
            status = _STATUSES.get(job.state, result.status if result else "failed")
            logs = self._array.log.with_name(job.id)
            folder.finish(
                folder.record() or draft, status, f"Slurm's job {job.id} ended as {job.state}. Its log is in {logs}."
            )
        if job.state == "OUT_OF_MEMORY" and (result := folder.result()) is not None and result.status != "ok":
            advised = f"{result.error} The job ran out of host memory, so set a higher hydra.launcher.mem_gb."
            folder.write_result(result.model_copy(update={"error": advised}))


def _refusal(log: Path) -> str:
    errors = [line for line in log.read_text(errors="replace").splitlines() if _SBATCH_ERROR in line]
    return errors[0].partition(_SBATCH_ERROR)[2].strip() if errors else last_log_line(log)
