"""Kill a sweep and its workers at random, and see that nothing is lost or left behind. Then time a large folder."""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from itertools import cycle
from pathlib import Path

from killed_sweep import KilledSweep
from rich.console import Console

from lexp.cli.compose import composing
from lexp.display.display import Display
from lexp.runtime.workers import Workers
from lexp.sweep.sweep import Sweep

_STEPS = 6
_CELL = [f"steps={_STEPS}", "model=tiny", "checkpoint_every=2", "data.eval_size=4"]
_SWEEPS_SHARE = 0.2


def kill_at_random(sweep: KilledSweep, cells: int, kills: int, draw: random.Random) -> Counter[str]:
    """The sweep itself is spared in the second half, which shows whether its memory grows."""
    on_the_sweep = round(kills * _SWEEPS_SHARE)
    plan = [(draw.randrange(cells // 2), "sweep") for _ in range(on_the_sweep)]
    plan += [(draw.randrange(cells - 10), "worker") for _ in range(kills - on_the_sweep)]
    killed: Counter[str] = Counter()
    for after, victim in sorted(plan):
        before = killed.total()
        while killed.total() == before:
            assert sweep.process.poll() != 0, "The sweep finished before every kill was made."
            if sweep.look() < after or not sweep.worker():
                continue
            time.sleep(draw.uniform(0, 1.5 if victim == "sweep" else 0.7))
            killed[victim] += sweep.kill(victim)
    return killed


def check(sweep: KilledSweep, cells: int) -> None:
    from mlflow import MlflowClient

    results = [json.loads(file.read_text()) for file in sweep.folder.glob("multirun/*/result.json")]
    assert Counter(result["status"] for result in results) == {"ok": cells}
    for folder in (file.parent for file in sweep.folder.glob("multirun/*/result.json")):
        steps = [json.loads(line)["step"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
        assert steps == list(range(1, _STEPS + 1)), folder
        assert any(folder.glob("weights/*.safetensors")), folder
    client = MlflowClient(f"sqlite:///{sweep.folder}/mlflow.db")
    runs = client.search_runs([client.get_experiment_by_name("lexp").experiment_id], max_results=2 * cells)
    assert Counter(run.info.status for run in runs) == {"FINISHED": cells}
    assert {run.info.run_id for run in runs} == {result["mlflow_run_id"] for result in results}
    for run in runs:
        assert len(client.get_metric_history(run.info.run_id, "step/loss")) == _STEPS, run.info.run_name
    assert sweep.strays() == []
    print(f"{cells} whole results, {len(runs)} finished MLflow runs, and no stray process.")
    samples = max(sweep.memory, key=len)
    (first, before), (last, after) = samples[len(samples) // 10], samples[-1]
    print(f"The commanding process held {before / 2**20:.0f} MiB at cell {first}, and {after / 2**20:.0f} at {last}.")


def time_a_large_folder(folder: Path, total: int) -> None:
    """The further cells of the sweep get copies of results. The first command gives each its own MLflow run."""
    os.chdir(folder)
    originals = [file.parent for file in folder.glob("multirun/*/result.json")]
    arguments = [*_CELL, "method=lora,full", "seed=range(10)", f"clip=range(1,{total // 20 + 1})"]
    with composing(arguments) as composer, Workers() as workers, Sweep(workers, Display(Console())) as sweep:
        cells = [sweep.cell_for(request) for request in composer.listed_requests()]
    for cell, original in zip(cells, cycle(originals), strict=False):
        if not (copy := cell.folder()).path.exists():
            shutil.copytree(original, copy.path, ignore=shutil.ignore_patterns("weights", "base", "*.html"))
            own = {"spec": cell.recorded_spec(), "overrides": cell.overrides, "cell": cell.identity}
            own |= {"uid": uuid.uuid4().hex, "mlflow_run_id": None, "sweep": None}
            copy.result_file.write_text(json.dumps(json.loads(copy.result_file.read_text()) | own))
    sweep_command = ["-m", *arguments]
    commands = {"Delivering the copies": sweep_command, f"Skipping {total:,} cells": sweep_command}
    for what, command in (commands | {"A report on all": ["report"], "Listing the sweeps": ["ls"]}).items():
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "lexp", *command], check=True, capture_output=True)
        print(f"{what}: {time.perf_counter() - started:.1f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"cells": 200, "kills": 50, "results": 2000, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--keep", action="store_true", help="leave the folder")
    options = parser.parse_args()
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    folder = Path(tempfile.mkdtemp(prefix="lexp-stress-"))
    print(f"Working in {folder}, which stays if a check fails.", flush=True)
    with KilledSweep(folder, ["-m", *_CELL, "method=lora,full", f"seed=range({options.cells // 2})"]) as sweep:
        killed = kill_at_random(sweep, options.cells, options.kills, random.Random(options.seed))
        sweep.finish()
    print(f"Killed {killed['worker']} workers, and the sweep {killed['sweep']} times.")
    check(sweep, options.cells)
    time_a_large_folder(folder, options.results)
    if not options.keep:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
