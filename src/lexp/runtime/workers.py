"""Start worker processes through fork servers, one on each node, and probe the machine."""

import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import IO, Self

from lexp.devices.allocator import worker_environment
from lexp.devices.machine import Machine
from lexp.runtime.channel import Channel, Message
from lexp.runtime.hangs import Liveness
from lexp.runtime.job import Job, WorkerReport
from lexp.utils.errors import InputError

POLL_SEC = 0.5
_EXIT_GRACE_SEC = 1


def python_module(module: str) -> list[str]:
    # -P keeps the user's files from shadowing libraries.
    return [sys.executable, "-P", "-u", "-m", module]


def _broken_install(output: bytes) -> InputError:
    last = output.decode(errors="replace").strip().rpartition("\n")[2]
    return InputError(f"The training libraries do not start, so check their installation: {last or 'no output'}")


@dataclass(eq=False)
class Node:
    """The connection to a machine's fork server."""

    channel: Channel
    interface: str = ""
    """The network interface on which it reaches the others."""
    is_ready: bool = False


@dataclass(eq=False)
class Worker:
    number: int
    node: Node
    exit_status: int | None = None
    """Negative for a signal."""
    ended_at: float = 0.0
    failure: WorkerReport | None = None
    """Why it failed, if it reported that."""
    last_report: WorkerReport = field(default_factory=WorkerReport)
    reported_at: float | None = None
    liveness: Liveness = field(default_factory=Liveness)

    def record_report(self, report: WorkerReport) -> None:
        now = self.reported_at = time.monotonic()
        if report.status is not None:
            self.failure = report
            return
        self.last_report = report
        self.liveness.record_report(report, now)

    def send(self, number: signal.Signals) -> None:
        if self.exit_status is None:
            self.node.channel.send({"worker": self.number, "signal": int(number)})

    def end(self, exit_status: int) -> None:
        self.exit_status, self.ended_at = exit_status, time.monotonic()


class Workers:
    """The fork servers of a sweep's nodes, and their workers. Closing it leaves no process behind."""

    def __init__(self) -> None:
        self.host, self.interface = "", ""
        """How other nodes reach this one."""
        self.remote_nodes: list[Node] = []
        self.peak_tflops: dict[str, float | None] = {}
        """What workers have found, by hardware, dtype and threads. On a CPU, measuring takes a second."""
        self._local: Node | None = None
        self._server: subprocess.Popen[bytes] | None = None
        self._server_log: IO[bytes] | None = None
        self._probe: subprocess.Popen[bytes] | None = None
        self._running: dict[int, Worker] = {}
        self._numbers = count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for node in self.remote_nodes:
            node.channel.close()
        if self._probe is not None:
            with self._probe:
                self._probe.kill()
        self._close_local()

    def start_probe(self) -> None:
        """Start finding `machine` without waiting for it, since that imports torch."""
        if self._probe is None and "machine" not in vars(self):
            command, pipe = python_module("lexp.devices.probe"), subprocess.PIPE
            self._probe = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe)

    @cached_property
    def machine(self) -> Machine:
        self.start_probe()
        assert self._probe is not None
        described, errors = self._probe.communicate()
        status, self._probe = self._probe.returncode, None
        if status == -signal.SIGINT:
            raise KeyboardInterrupt
        if status:
            raise _broken_install(errors)
        return Machine.model_validate_json(described.splitlines()[-1])

    def warm_up(self) -> Node:
        """Start this node's fork server unless it is running, without waiting for its imports."""
        is_running = self._server is not None and self._server.poll() is None
        if is_running and self._local is not None and self._local.channel.is_open:
            return self._local
        self._close_local()
        self._server_log = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with theirs:
            self._server = subprocess.Popen(
                python_module("lexp.runtime.fork_server"),
                stdin=theirs.fileno(),
                stdout=self._server_log,
                stderr=self._server_log,
                env=worker_environment(),
                start_new_session=True,  # Ctrl-C goes to the sweep alone, which then stops the workers gracefully.
            )
        self._local = Node(Channel(ours))
        return self._local

    def nodes(self, wanted: int) -> list[Node]:
        """Return so many nodes, this one first, once each has imported the libraries or been lost."""
        for _ in range(2):  # Once more with a new server, if this one has been killed.
            nodes = [self.warm_up(), *self.remote_nodes][:wanted]
            nodes[0].interface = self.interface
            self.poll(0)
            while any(node.channel.is_open and not node.is_ready for node in nodes):
                self.poll(POLL_SEC / 10)
            if nodes[0].channel.is_open:
                return nodes
        assert self._server_log is not None
        self._server_log.seek(0)
        raise _broken_install(self._server_log.read())

    def start(self, job: Job, log: Path, node: Node, env: Mapping[str, str]) -> Worker:
        worker = Worker(next(self._numbers), node)
        self._running[worker.number] = worker
        node.channel.send(
            {
                "worker": worker.number,
                "job": job.model_dump_json(),
                "log": str(log),
                "cwd": str(Path.cwd()),
                "inherited": dict(os.environ) if node is self._local else None,  # Another node keeps its own.
                "env": dict(env),
                "deepspeed": job.kind == "train" and job.spec.strategy.engine == "deepspeed",
                "watched": job.spec.ranks > 1,
            }
        )
        return worker

    def poll(self, seconds: float = POLL_SEC) -> None:
        """Handle the nodes' messages, for so long or until a worker exits."""
        deadline, running = time.monotonic() + seconds, len(self._running)
        while True:
            nodes = [node for node in (self._local, *self.remote_nodes) if node is not None and node.channel.is_open]
            for node in nodes:
                for message in node.channel.receive():
                    self._dispatch(node, message)
            for worker in [worker for worker in self._running.values() if not worker.node.channel.is_open]:
                self._running.pop(worker.number).end(-signal.SIGKILL)  # It exits with its server.
            if len(self._running) < running or (left := deadline - time.monotonic()) <= 0:
                return
            select.select([node.channel for node in nodes if node.channel.is_open], [], [], left)

    def _dispatch(self, node: Node, message: Message) -> None:
        node.is_ready = True
        if "report" in message:
            self._running[message["worker"]].record_report(WorkerReport.model_validate(message["report"]))
        elif "activity" in message:
            self._running[message["worker"]].liveness.record_activity(time.monotonic(), **message["activity"])
        elif "exit" in message:
            self._running.pop(message["worker"]).end(message["exit"])

    def _close_local(self) -> None:
        local, server, self._local = self._local, self._server, None
        if local is None or server is None or self._server_log is None:
            return
        local.channel.close()
        try:
            # Given a moment, the server ends and reaps its workers.
            server.wait(_EXIT_GRACE_SEC if self._running else 0)
        except subprocess.TimeoutExpired:
            pass
        finally:
            server.kill()
            server.wait()
            self._server_log.close()
