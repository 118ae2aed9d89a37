"""What each strategy leaves on a rank, and lexp's DDP beside the Trainer's. docs/benchmarks.md has the method."""

import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from statistics import median

from train_speed import HERE, LEXP, lexp_command, parse_options
from turns import Contender, race
from workloads import SMOLLM, WORK

import lexp

MIB = 2**20
LAYOUTS = [
    *({"strategy": name} for name in ("ddp", "deepspeed_z1", "deepspeed_z2", "deepspeed_z3", "fsdp")),
    {"strategy": "fsdp", "strategy.shard_gradients": True},
    {"pp": 2},
]


def print_memory() -> None:
    print("| Layout | Weights, MiB | Optimizer, MiB | Peak, MiB | Weights and optimizer | Peak |")
    print("|---|--:|--:|--:|--:|--:|")
    settings = {"model.id": SMOLLM, "method": "full", "data": "synthetic", "hardware": "cpu", "precision": "fp32"}
    settings |= {"devices": 2, "batch": 1, "global_batch": 4, "seq_len": 128, "steps": 1, "save_weights": False}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("conf/experiment").mkdir(parents=True)
        Path("conf/experiment/memory.yaml").write_text(json.dumps(settings | {"cells": LAYOUTS}))
        results = [json.loads(Path(cell, "result.json").read_text()) for cell in lexp.run("experiment=memory").folder]
    if failed := [result["error"] for result in results if result["status"] != "ok"]:
        sys.exit(failed[0])
    names = "weight_bytes", "optimizer_bytes", "memory_peak_bytes"
    worst = [[max(rank[name] for rank in result["ranks"]) / MIB for name in names] for result in results]
    for layout, (weights, state, peak) in zip(LAYOUTS, worst, strict=True):
        ratios = f"{(weights + state) / sum(worst[0][:2]):.2f} | {peak / worst[0][2]:.2f}"
        label = " ".join(f"{key}={str(value).lower()}" for key, value in layout.items())
        print(f"| `{label}` | {weights:,.0f} | {state:,.0f} | {peak:,.0f} | {ratios} |", flush=True)


def print_race(key: str, steps: int, gsm8k: Path) -> None:
    work = WORK[key]
    with tempfile.TemporaryDirectory() as folder:
        on_two = ["devices=2", "strategy=ddp", f"batch={work.batch // 2}", "hang_timeout=null"]
        trainer = [sys.executable, str(HERE / "peers/run_trainer_ddp.py"), key, str(steps), str(gsm8k), "trainer"]
        ours = Contender(LEXP, [*lexp_command(LEXP, work, steps, gsm8k, Path(folder)), *on_two], Path(folder, "0"))
        peer = Contender("Trainer", [*trainer, "padding-free"], Path(folder, "1"))
        race([ours, peer], steps)
    pairs = list(zip(ours.steps, peer.steps, strict=True))
    own, theirs = (sum(step["seconds"] for step in each.steps[1:]) / (steps - 1) for each in (ours, peer))
    ratios = [their["seconds"] / our["seconds"] for our, their in pairs[1:]]
    gap = max(abs(our["loss"] - their["loss"]) for our, their in pairs)
    by_step = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"| {work.title} | {own:.2f} | {theirs:.2f} | {theirs / own:.2f} | {by_step} | {gap:.0e} |", flush=True)
    if gap > work.loss_tolerance:
        sys.exit("The losses differ, so the Trainer did not do lexp's work.")


def main() -> None:
    options = parse_options(__doc__, work=["full", "lora"], steps=10)
    print("| Work | lexp, s | Trainer, s | Speed ratio | By step | Loss gap |\n|---|--:|--:|--:|--:|--:|")
    for key in options.work:
        print_race(key, options.steps, options.gsm8k)
    print()
    print_memory()


if __name__ == "__main__":
    main()
