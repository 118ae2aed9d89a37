"""Watch a cell's worker to its end, and write its result if the worker could not."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lexp.results import atomic, lines
from lexp.results.folder import CellFolder
from lexp.results.record import Result, Status
from lexp.results.units import show_duration
from lexp.spec.job import Job
from lexp.spec.secrets import redact, secrets_in
from lexp.sweep.workers import Workers

_POLL_SEC = 0.5
# How long a worker has to finish its step and stop in order.
_INTERRUPT_GRACE_SEC = 20
_TIMEOUT_GRACE_SEC = 3
_LONGEST_SAVE_SEC = 1800


def supervise(
    job: Job, draft: Result, workers: Workers, on_poll: Callable[[], None], on_interrupt: Callable[[], None]
) -> None:
    """Leaves a result in the job's folder, also when it passes on a KeyboardInterrupt."""
    folder, timeout = CellFolder(job.folder), job.spec.timeout
    oom_kills, exit_status = _oom_kills(), None
    verdict: tuple[Status, str] | None = None
    try:
        workers.start(job, folder.log_file)
        started = time.monotonic()
        while (exit_status := workers.wait(_POLL_SEC)) is None:
            if timeout and time.monotonic() - started > timeout:
                verdict = "timeout", f"Still {_phase(folder)} at the timeout of {show_duration(timeout)}."
                _stop(workers, folder, _TIMEOUT_GRACE_SEC)
                break
            on_poll()
    except KeyboardInterrupt:
        verdict = "interrupted", "The sweep was interrupted."
        with suppress(OSError):  # A hang-up leaves no terminal to write to.
            on_interrupt()
        _stop(workers, folder, _INTERRUPT_GRACE_SEC)
        raise
    finally:
        scrub(folder.log_file, secrets_in(job.spec.model_dump()))
        result = folder.result()
        if result is None or (verdict and result.status == "interrupted"):
            verdict = verdict or _explain_exit(exit_status, folder, _oom_kills() > oom_kills)
            folder.finish(folder.record() or draft, *verdict)


def _stop(workers: Workers, folder: CellFolder, grace: float) -> None:
    """Wait for the step in progress and then for its checkpoint. A second Ctrl-C cuts the wait short."""
    workers.send(signal.SIGTERM)
    try:
        grace += 2 * max((step.get("step_time_sec") or 0 for step in lines.read(folder.steps_file)[-5:]), default=0)
        deadline = time.monotonic() + _LONGEST_SAVE_SEC
        while workers.wait(grace) is None and _phase(folder).startswith("saving") and time.monotonic() < deadline:
            grace = _POLL_SEC
    finally:
        workers.send(signal.SIGKILL)
        workers.wait(timeout=None)


def _phase(folder: CellFolder) -> str:
    progress = folder.progress()
    return progress.phase if progress else "running"


def _explain_exit(exit_status: int | None, folder: CellFolder, system_ran_out: bool) -> tuple[Status, str]:
    during = f"while {_phase(folder)}"
    if exit_status is None:
        return "failed", f"The sweep lost its worker {during}."
    if exit_status == -signal.SIGKILL and system_ran_out:
        return "oom", f"The system ran out of memory and killed the worker {during}."
    if exit_status in (-signal.SIGTERM, -signal.SIGINT):
        return "interrupted", f"Stopped by {signal.Signals(-exit_status).name} {during}."
    if exit_status < 0:
        name = next((known.name for known in signal.Signals if known == -exit_status), f"signal {-exit_status}")
        return "failed", f"The worker was killed by {name} {during}."
    return ("failed", f"The worker exited with status {exit_status} {during}. {last_words(folder.log_file)}".strip())


def last_words(log: Path) -> str:
    with suppress(OSError):
        return log.read_text(errors="replace").strip().rpartition("\n")[2][-300:]
    return ""


def _oom_kills() -> int:
    """How many processes Linux has killed for lack of memory."""
    with suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def scrub(log: Path, secrets: list[str]) -> None:
    with suppress(OSError):
        text = log.read_text(errors="replace")
        if (clean := redact(text, secrets)) != text:
            atomic.write_text(log, clean)
