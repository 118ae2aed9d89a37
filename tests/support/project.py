"""Run lexp as a user does, and read what it leaves with nothing but json and MLflow's client."""

import io
import json
import shlex
import shutil
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import psutil

from lexp.cli import plan, run, tune
from lexp.cli.main import dispatch


@dataclass
class Ran:
    status: int
    out: str
    err: str


@dataclass
class Cell:
    path: Path

    @property
    def result(self):
        return json.loads((self.path / "result.json").read_text())

    @property
    def metrics(self):
        return self.result["metrics"]

    def lines(self, name="metrics.jsonl"):
        return [json.loads(line) for line in (self.path / name).read_text().splitlines()]

    def series(self, key):
        return [line[key] for line in self.lines()]


class Project:
    def __init__(self, path, workers):
        self.path, self._workers = path, workers

    def lexp(self, command):
        """In this process, with the shared fork server."""
        out, err = io.StringIO(), io.StringIO()
        with redirect_stdout(out), redirect_stderr(err), ExitStack() as patches:
            for module in (run, plan, tune):
                patches.enter_context(patch.object(module, "main", partial(module.main, workers=self._workers)))
            status = dispatch(shlex.split(command))
        return Ran(status, out.getvalue(), err.getvalue())

    def succeed(self, command):
        ran = self.lexp(command)
        assert ran.status == 0, ran.err + ran.out + self.logs()
        return ran

    def refuse(self, command):
        """The message of a command that must be refused."""
        ran = self.lexp(command)
        assert ran.status == 2, ran.err + ran.out
        assert not list(self.path.glob("multirun/*/cell.log"))
        return ran.err

    def plan(self, command):
        return json.loads(self.succeed(f"plan --json {command}").out)

    def spawn(self, command, through=(sys.executable,), **options):
        arguments = [*through, "-m", "lexp", *shlex.split(command)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(arguments, cwd=self.path, start_new_session=True, **pipes | options)

    def write(self, name, text):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text), encoding="utf-8")
        return file

    def with_faults(self):
        """Put the callbacks of faults.py into the folder, as a user's own module."""
        shutil.copy(Path(__file__).with_name("faults.py"), self.path)
        return self

    def cells(self, output_dir="multirun"):
        return [Cell(file.parent) for file in sorted(self.path.glob(f"{output_dir}/*/result.json"))]

    def cell(self, *overrides, output_dir="multirun"):
        (found,) = [cell for cell in self.cells(output_dir) if set(overrides) <= set(cell.result["overrides"])]
        return found

    def logs(self):
        return "".join(log.read_text()[-3000:] for log in self.path.glob("*/*/cell.log"))

    def mlflow(self, uri=None):
        from mlflow import MlflowClient

        return MlflowClient(uri or f"sqlite:///{self.path}/mlflow.db")

    def runs(self, name="lexp", uri=None):
        client = self.mlflow(uri)
        experiment = client.get_experiment_by_name(name)
        return client.search_runs([experiment.experiment_id]) if experiment else []

    def wait_for_steps(self, count):
        def reached():
            return any(file.read_text().count("\n") >= count for file in self.path.glob("multirun/*/metrics.jsonl"))

        wait_until(reached)


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
