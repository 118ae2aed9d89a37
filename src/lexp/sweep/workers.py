"""Start worker processes through the fork server, and probe the machine."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Self

from lexp.devices.allocator import worker_environment
from lexp.spec.errors import InputError
from lexp.spec.job import Job
from lexp.spec.machine import Machine

_EXIT_GRACE_SEC = 1


def _python(module: str) -> list[str]:
    # -P keeps the user's files from shadowing libraries.
    return [sys.executable, "-P", "-u", "-m", module]


def _broken_install(output: bytes) -> InputError:
    last = output.decode(errors="replace").strip().rpartition("\n")[2]
    return InputError(f"The training libraries do not start, so check their installation: {last or 'no output'}")


class Workers:
    """Runs one job at a time. Closing it leaves no process behind."""

    def __init__(self) -> None:
        self._server: subprocess.Popen[bytes] | None = None
        self._server_log: IO[bytes] | None = None
        self._pid: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @cached_property
    def machine(self) -> Machine:
        probe = subprocess.run(_python("lexp.devices.probe"), capture_output=True, stdin=subprocess.DEVNULL)
        if probe.returncode == -signal.SIGINT:
            raise KeyboardInterrupt
        if probe.returncode:
            raise _broken_install(probe.stderr)
        return Machine.model_validate_json(probe.stdout.splitlines()[-1])

    def warm_up(self) -> None:
        """Begin importing the libraries, without waiting for that."""
        if self._server is not None and self._server.poll() is None:
            return
        self.close()
        self._server_log = tempfile.TemporaryFile()  # noqa: SIM115
        self._server = subprocess.Popen(
            _python("lexp.train.fork_server"),
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._server_log,
            env=worker_environment(),
            start_new_session=True,  # Ctrl-C goes to the sweep alone, which then stops the worker in order.
        )

    def start(self, job: Job, log: Path) -> None:
        request = {"job": job.model_dump_json(), "log": str(log), "cwd": str(Path.cwd()), "env": dict(os.environ)}
        for _ in range(2):  # Once more with a new server, if this one has been killed.
            self.warm_up()
            assert self._server is not None
            assert self._server.stdin is not None
            with suppress(BrokenPipeError):
                self._server.stdin.write(json.dumps(request).encode() + b"\n")
            if answer := self._answer(timeout=None):
                self._pid = answer["pid"]
                return
            self._server.wait()
        assert self._server_log is not None
        self._server_log.seek(0)
        raise _broken_install(self._server_log.read())

    def wait(self, timeout: float | None) -> int | None:
        """The worker's exit status, negative for a signal, or None if it is still running."""
        if self._pid is None:
            return 0
        answer = self._answer(timeout)
        if answer is None:
            return None
        if not answer:  # The server was killed.
            self.send(signal.SIGKILL)
        self._pid = None
        return answer.get("exit", -signal.SIGKILL)

    def send(self, number: signal.Signals) -> None:
        if self._pid is not None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, number)

    def close(self) -> None:
        server, self._server = self._server, None
        if server is None or server.stdin is None or server.stdout is None or self._server_log is None:
            return
        server.stdin.close()
        try:
            # Given a moment, the server ends and reaps a running worker.
            server.wait(_EXIT_GRACE_SEC if self._pid else 0)
        except subprocess.TimeoutExpired:
            pass
        finally:
            server.kill()
            server.wait()
            server.stdout.close()
            self._server_log.close()
            self._pid = None

    def _answer(self, timeout: float | None) -> dict[str, int] | None:
        """None if there is none yet, and an empty one if the server has gone."""
        assert self._server is not None
        assert self._server.stdout is not None
        if not select.select([self._server.stdout], [], [], timeout)[0]:
            return None
        answer: dict[str, int] = json.loads(self._server.stdout.readline() or "{}")
        return answer
