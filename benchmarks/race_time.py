"""One real search beside its grid, by the clock. docs/search.md has the results."""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from race_grids import GRIDS, METHODS, SCALES

from lexp.report.comparison import Comparison
from lexp.sweep.stored_runs import load_runs

WAYS = {"search": "lr=auto search=race", "grid": f"lr_scale={','.join(map(str, SCALES))}"}


def timed(words: str, folder: Path) -> tuple[float, int, Comparison]:
    """The seconds from typing the command to its end, with nothing cached but the model; and the steps trained."""
    folder.mkdir(parents=True)
    began = time.perf_counter()
    command = [sys.executable, "-m", "lexp", "-m", *shlex.split(words)]
    subprocess.run(
        command,
        cwd=folder,
        env=os.environ | {"LEXP_CACHE": str(folder.resolve() / "cache")},
        stdout=sys.stderr,
        check=True,
    )
    seconds, runs = time.perf_counter() - began, load_runs([folder / "multirun"])[0]
    return seconds, sum(len(run.steps) for run in runs), Comparison(runs)


def main(data: Path, work: Path) -> None:
    settings, steps = GRIDS["banking77"]
    common = f"{settings.format(data=data)} steps={steps} {METHODS} seed=0,1,2 save_weights=false side_by_side=2"
    found = {way: timed(f"{common} {words}", work / way) for way, words in WAYS.items()}
    print("| | Seconds | Steps | Winner | Held-out loss |\n|---|--:|--:|---|--:|")
    for way, (seconds, trained, comparison) in found.items():
        best = comparison.ranking[0]
        loss = best.value("eval_loss")
        print(f"| {way} | {seconds:,.0f} | {trained:,} | `{best.method}` at {best.lr:g} | {loss:.4f} |")
    search, grid = found.values()
    print(f"| ratio | 1/{grid[0] / search[0]:.1f} | 1/{grid[1] / search[1]:.1f} | | |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("LEXP_TEST_DATA", ""), "data"))
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the cells")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(options.data.resolve(), options.keep or Path(temporary))
