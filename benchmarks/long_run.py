"""Time the delivery of a long run to MLflow: late, by `lexp sync`, and live, as a sweep forwards it."""

import argparse
import json
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

from lexp.results import lines
from lexp.results.folder import CellFolder
from lexp.results.record import Progress
from lexp.tracking.forwarder import Forwarder

_SPIKE = 1000.0


def long_series(like: lines.Line, steps: int) -> Iterator[lines.Line]:
    """A real step's line, with noise on every number, which thins least. The loss has one spike."""
    draw = random.Random(0)
    for step in range(1, steps + 1):
        noisy = {
            key: value * draw.uniform(0.9, 1.1) + draw.random() for key, value in like.items() if value is not None
        }
        yield noisy | {"step": step} | ({"loss": _SPIKE} if step == steps * 2 // 3 else {})


def run_live(steps: int, steps_per_poll: int) -> None:
    """Append steps as a worker does, and have the forwarder send them as it does every five seconds."""
    (folder,) = (CellFolder(file.parent) for file in Path.cwd().glob("multirun/*/result.json"))
    result, series = folder.result(), long_series(lines.read(folder.steps_file)[-1], steps)
    assert result is not None
    folder.steps_file.unlink()
    folder.result_file.unlink()
    folder.write_progress(Progress(draft=result, steps=steps))
    forwarder, seconds = Forwarder(print), 0.0
    forwarder.open(folder, "lexp")
    while batch := list(islice(series, steps_per_poll)):
        lines.append(folder.steps_file, *batch)
        started = time.process_time()
        forwarder.open(folder, "lexp")  # As `forward`, but it waits, and keeps no interval.
        seconds += time.process_time() - started
    folder.write_result(result)
    started = time.perf_counter()
    assert forwarder.deliver(folder, "lexp"), forwarder.problem
    print(f"Forwarding took {seconds:.1f} s of CPU in training, and {time.perf_counter() - started:.1f} s after it.")


def measure(title: str, command: list[str], project: Path, steps: int) -> None:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *command], cwd=project)
    _, status, used = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    assert status == 0
    with closing(sqlite3.connect(project / "mlflow.db")) as store:
        loss = dict(store.execute("SELECT step, value FROM metrics WHERE key = 'step/loss'"))
        ((points, series),) = store.execute("SELECT count(*), count(DISTINCT key) FROM metrics WHERE key LIKE 'step/%'")
    assert (min(loss), max(loss), max(loss.values())) == (1, steps, _SPIKE)
    megabytes = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    print(
        f"{title}: {seconds:.1f} s, {used.ru_utime + used.ru_stime:.1f} s of CPU and {megabytes:.0f} MB, "
        f"for {points:,} points in {series} series, {len(loss):,} of them the loss."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--steps-per-poll", type=int, default=250, help="steps that the live run makes in five seconds")
    parser.add_argument("--live-here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    if options.live_here:
        run_live(options.steps, options.steps_per_poll)
        return
    with tempfile.TemporaryDirectory(prefix="lexp-long-run-") as scratch:
        trained, late, live = (Path(scratch) / name for name in ("trained", "late", "live"))
        trained.mkdir()
        subprocess.run([sys.executable, "-m", "lexp", "model=tiny", "steps=8"], cwd=trained, check=True)
        for project in (late, live):  # Each starts with no store.
            shutil.copytree(trained / "multirun", project / "multirun")
        (file,) = late.glob("multirun/*/metrics.jsonl")
        series = long_series(lines.read(file)[-1], options.steps)
        with file.open("w") as out:
            out.writelines(json.dumps(line) + "\n" for line in series)
        measure("Late", ["-m", "lexp", "sync"], late, options.steps)
        measure("Live", [str(Path(__file__).absolute()), *sys.argv[1:], "--live-here"], live, options.steps)


if __name__ == "__main__":
    main()
