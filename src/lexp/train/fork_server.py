"""Import the libraries once, then fork a fresh process for each job.

It reads a request per line from standard input, and answers each with the worker's pid and later its
exit status. It ends, with any running worker, when standard input closes. The preload must start no
threads of torch's and must leave CUDA untouched, as neither survives a fork.
"""

import gc
import importlib
import json
import os
import select
import signal
import sys
import traceback
from contextlib import suppress
from typing import IO, Any, NoReturn

_POLL_SEC = 0.02


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever a library prints must not reach the answers.
    preloaded = _preload()
    for line in sys.stdin.buffer:
        request = json.loads(line)
        job_out, job_in = os.pipe()
        if (pid := os.fork()) == 0:
            answers.close()
            os.close(job_in)
            _become_worker(request, job_out, preloaded)
        os.close(job_out)
        with os.fdopen(job_in, "wb", buffering=0) as lifeline:
            _answer(answers, pid=pid)
            with suppress(BrokenPipeError):
                lifeline.write(request["job"].encode() + b"\n")
            _answer(answers, exit=_wait(pid))


def _answer(answers: IO[str], **fields: int) -> None:
    try:
        answers.write(json.dumps(fields) + "\n")
    except BrokenPipeError:
        os._exit(0)


def _preload() -> bool:
    """Whether forks of this process can train. If not, each worker starts from nothing."""
    if sys.platform == "darwin":  # Metal and Apple's frameworks do not survive a fork.
        return False
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    gc.disable()
    for module in ("lexp.train.worker", "lexp.methods.lora", "transformers.models.llama.modeling_llama"):
        importlib.import_module(module)
    import torch

    from lexp.models.quantize import import_bitsandbytes

    has_gpu = torch.cuda.is_available()
    if not has_gpu:  # Its import initialises CUDA.
        import_bitsandbytes()
    # Collections then skip these objects, which keeps them out of step times and their pages shared.
    gc.freeze()
    gc.enable()
    return not has_gpu or _fork_can_use_cuda()


def _fork_can_use_cuda() -> bool:
    import torch

    if (pid := os.fork()) == 0:
        try:
            torch.cuda.init()
        except Exception:
            os._exit(1)
        os._exit(0)
    return os.waitpid(pid, 0)[1] == 0


def _become_worker(request: dict[str, Any], job_pipe: int, preloaded: bool) -> NoReturn:
    status = 1
    try:
        os.setsid()  # Its own group, so that whatever it starts can be ended with it.
        log = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.dup2(job_pipe, 0)
        os.chdir(request["cwd"])
        os.environ.clear()
        os.environ.update(request["env"])
        if not preloaded:
            os.execv(sys.executable, [sys.executable, "-P", "-u", "-m", "lexp.train.worker"])
        importlib.import_module("lexp.train.worker").work(os.fdopen(job_pipe, "rb"))
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _wait(pid: int) -> int:
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        # No request comes while a worker runs, so anything readable is the end of input.
        if select.select([sys.stdin], [], [], _POLL_SEC)[0]:
            os.kill(pid, signal.SIGKILL)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(ended[1])


if __name__ == "__main__":
    serve()
    os._exit(0)
