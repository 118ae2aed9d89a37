"""Kill a race and its workers from start to end, and see that it gives the answer of an unbroken one."""

import argparse
import json
import os
import random
import shutil
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from killed_sweep import KilledSweep

import lexp

_RACE = ["-m", "model=tiny", "steps=32", "data.eval_size=8", "checkpoint_every=3", "lr=auto", "search=race"]
_SETTINGS = ["method=lora,full,ia3", "seed=0,1,2"]
_ANSWER = ("Best quality", "Recommended")
_SWEEPS_SHARE = 0.3


def steps_trained(folder: Path) -> dict[str, int]:
    """By cell. Reading is cheap, and a file may be cut back at any time."""
    return {file.parent.name: file.read_bytes().count(b"\n") for file in folder.glob("multirun/*/metrics.jsonl")}


def kill_throughout(sweep: KilledSweep, unbroken: dict[str, int], kills: int, draw: random.Random) -> Counter[str]:
    """Spread the kills over the steps that the unbroken race took."""
    killed: Counter[str] = Counter()
    for after in sorted(draw.randrange(sum(unbroken.values())) for _ in range(kills)):
        victim, before = "sweep" if draw.random() < _SWEEPS_SHARE else "worker", killed.total()
        while killed.total() == before and sweep.process.poll() != 0:
            sweep.look()
            done = steps_trained(sweep.folder)
            if sum(min(done.get(cell, 0), steps) for cell, steps in unbroken.items()) >= after and sweep.worker():
                time.sleep(draw.uniform(0, 0.4))
                killed[victim] += sweep.kill(victim)
    return killed


def outcome(folder: Path) -> dict[str, Any]:
    """The answer that was printed last, the winner, and each cell's losses as far as the search looked at them."""
    os.chdir(folder)
    printed = [line for line in (folder / "output.txt").read_text().splitlines() if line.startswith(_ANSWER)]
    cells = {}
    for path in map(Path, lexp.load_results(sweep="latest").folder):
        result = json.loads((path / "result.json").read_text())
        steps = [json.loads(line) for line in (path / "metrics.jsonl").read_text().splitlines()]
        assert [line["step"] for line in steps] == list(range(1, len(steps) + 1)), path
        assert result["status"] in ("ok", "pruned", "diverged"), path
        assert not result["undecided"], path
        cells[path.name] = [line["loss"] for line in steps]
    return {"answer": printed[-2:], "winner": Path(lexp.load_results("best").folder[0]).name, "cells": cells}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    folder = Path(tempfile.mkdtemp(prefix="lexp-stress-"))
    print(f"Working in {folder}, which stays if a check fails.", flush=True)
    with KilledSweep(folder / "unbroken", [*_RACE, *_SETTINGS]) as unbroken:
        assert unbroken.process.wait() == 0
    with KilledSweep(folder / "broken", [*_RACE, *_SETTINGS]) as broken:
        killed = kill_throughout(broken, steps_trained(unbroken.folder), options.kills, random.Random(options.seed))
        broken.finish()
    print(f"Killed {killed['worker']} workers, and the sweep {killed['sweep']} times.")

    expected, found = outcome(unbroken.folder), outcome(broken.folder)
    for part in ("answer", "winner"):
        assert found[part] == expected[part], (found[part], expected[part])
    assert found["cells"].keys() == expected["cells"].keys()
    for cell, losses in expected["cells"].items():
        assert found["cells"][cell][: len(losses)] == losses, cell
    assert broken.strays() == []
    needed, taken = (sum(steps_trained(sweep.folder).values()) for sweep in (unbroken, broken))
    print(f"The same answer, from the same {len(found['cells'])} cells, with the same loss at every step:")
    print(*found["answer"], f"The unbroken race kept {needed} steps, and this one {taken}.", sep="\n")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
