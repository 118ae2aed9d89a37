"""A sweep that can be killed, and is then started again."""

import os
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

_MARK = "LEXP_STRESS"
_LOOK_EVERY_SEC = 0.02


class KilledSweep:
    """One command, started again whenever it has ended."""

    def __init__(self, folder: Path, arguments: list[str]) -> None:
        self.folder, self.mark = folder, uuid.uuid4().hex
        self._arguments = arguments
        self.memory: list[list[tuple[int, int]]] = []
        """For each start, the finished cells and the commanding process's resident bytes."""
        folder.mkdir(exist_ok=True)
        self.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.process.poll() is None:
            self.process.kill()

    def start(self) -> None:
        with (self.folder / "output.txt").open("a") as output:
            command, environment = [sys.executable, "-m", "lexp", *self._arguments], os.environ | {_MARK: self.mark}
            self.process = psutil.Popen(command, cwd=self.folder, env=environment, stdout=output, stderr=output)
        self.memory.append([])

    def worker(self) -> psutil.Process | None:
        """The one that is training a cell."""
        if not any(self.folder.glob("multirun/*/progress.json")):
            return None
        with suppress(psutil.Error, OSError):
            for server in self.process.children():
                for worker in server.children():
                    if "multirun" in str(Path(f"/proc/{worker.pid}/fd/1").readlink()):
                        return worker
        return None

    def look(self) -> int:
        """How many cells have a result."""
        time.sleep(_LOOK_EVERY_SEC)
        done, samples = len(list(self.folder.glob("multirun/*/result.json"))), self.memory[-1]
        if self.process.poll():
            self.start()
        elif (not samples or samples[-1][0] < done) and self.worker():
            with suppress(psutil.Error):
                samples.append((done, self.process.memory_info().rss))
        return done

    def kill(self, victim: str) -> bool:
        """Send SIGKILL to the `sweep` or to its `worker`, if that is still there."""
        with suppress(psutil.Error, OSError):
            if process := self.process if victim == "sweep" else self.worker():
                process.kill()
                return True
        return False

    def finish(self) -> None:
        while self.process.poll() != 0:
            self.look()

    def strays(self) -> list[int]:
        marked = psutil.process_iter(["environ"])
        return [process.pid for process in marked if (process.info["environ"] or {}).get(_MARK) == self.mark]
