"""Record the full grids that race_replay.py replays the search over: 8 methods × 7 learning rates × 3 seeds.

`--data` is a folder with tinyshakespeare.txt, gsm8k/train.jsonl and banking77/train.csv.
"""

import argparse
import json
import os
import shlex
from contextlib import chdir
from pathlib import Path
from statistics import median

from lexp.cli import run
from lexp.report.comparison import Comparison
from lexp.report.entries import Entry
from lexp.report.lr_tuning import Setting
from lexp.report.verdicts import SignificanceTests
from lexp.results import lines
from lexp.results.metrics import EVAL_LOSS_SERIES
from lexp.runtime.workers import Workers
from lexp.sweep.search.race import Cost
from lexp.sweep.stored_runs import load_comparison

RECORDED = Path(__file__).with_name("race_grids")
METHODS = "method=lora,qlora,dora,loraplus,miss,ia3,ln_tuning,full"
SCALES = 0.3, 1, 3, 10, 30, 100, 300
PYTHIA = "model.id=EleutherAI/pythia-14m"
BASE = "model=tiny data.path={data}/tinyshakespeare.txt data.pack=true seq_len=256 method=full lr=3e-3 steps=1000"
# Each grid's settings, and its steps.
GRIDS = {
    "arithmetic": (f"{PYTHIA} data.train_size=64 data.eval_size=24", 32),
    "gsm8k": ("model.id={base} data.path={data}/gsm8k/train.jsonl data.eval_size=24 batch=2 global_batch=2", 64),
    "banking77": (
        f"{PYTHIA} data.path={{data}}/banking77/train.csv data.prompt=text data.completion=category "
        "data.eval_size=64 batch=8 global_batch=8",
        48,
    ),
}


def train(words: str, workers: Workers) -> None:
    assert run.main(["-m", *shlex.split(words)], workers) == 0


def settings_of(name: str, data: Path, workers: Workers) -> str:
    settings, steps = GRIDS[name]
    if "{base}" in settings:
        train(f"{BASE.format(data=data)} batch=8 global_batch=8 output_dir=base", workers)
    return f"{settings.format(data=data, base=next(Path('base').glob('full*'), ''))} steps={steps} {METHODS}"


def record(name: str, data: Path, workers: Workers) -> None:
    grid = f"lr_scale={','.join(map(str, SCALES))} seed=0,1,2 eval_every={GRIDS[name][1] // 8} save_weights=false"
    train(f"{settings_of(name, data, workers)} {grid} output_dir={name}", workers)


def condense(cells: Path) -> None:
    comparison = load_comparison([cells])
    methods = {setting.shown.method: condensed(setting, comparison) for setting in comparison.settings}
    RECORDED.mkdir(exist_ok=True)
    rows = [f'"{method}": {json.dumps(methods[method])}' for method in METHODS.partition("=")[2].split(",")]
    (RECORDED / f"{cells.name}.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


def condensed(setting: Setting, comparison: Comparison) -> dict:
    """Its cost, its verdict at each rate, and its losses by rate, seed and eighth. A diverged cell's end early."""
    runs = [run for entry in setting.entries for run in entry.runs]
    losses = [[[] for _ in range(3)] for _ in SCALES]
    for each in runs:
        series = {line["step"]: line.get(EVAL_LOSS_SERIES) for line in lines.read(each.folder.series_file)}
        curve = [round(loss, 4) for loss in series.values() if loss is not None]
        losses[SCALES.index(each.result.spec["lr_scale"])][each.seed] = curve[: 9 if each.result.status == "ok" else 8]
    costs = [Cost.of_finished(each.folder, each.result) for each in runs if each.result.status == "ok"]
    whole = {entry.first.spec["lr_scale"]: entry for entry in setting.finished if len(entry.runs) == 3}
    verdicts = [verdict(whole[scale], comparison) if scale in whole else "unstable" for scale in SCALES]
    return {
        "cost": [round(median(each), 3) for each in zip(*costs, strict=True)],
        "verdicts": verdicts,
        "losses": losses,
    }


def verdict(entry: Entry, comparison: Comparison) -> str:
    """What the grid's table would say of this row, if its method had entered at this rate."""
    top, *others = [row for row in comparison.ranking if row not in comparison.lost_seeds]
    if entry is top:
        return "best"
    rows = sorted([entry, *(row for row in others if row.method != entry.method)], key=lambda r: r.value("eval_loss"))
    return SignificanceTests([top, *rows], "eval_loss").verdicts[entry]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("LEXP_TEST_DATA", ""), "data"))
    parser.add_argument("work", type=Path, help="where the cells go; the same command continues there")
    parser.add_argument("--grids", nargs="+", choices=GRIDS, default=list(GRIDS))
    options = parser.parse_args()
    data = options.data.resolve()
    options.work.mkdir(parents=True, exist_ok=True)
    with Workers() as running, chdir(options.work):
        for grid in options.grids:
            record(grid, data, running)
            condense(Path(grid))
