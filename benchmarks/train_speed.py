"""lexp beside the padded Transformers Trainer: LoRA 16 on GSM8K, in fp32, on the same examples in the same order.

Each run is a process of its own. The two take turns, since a shared machine's speed drifts.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

LOSS_TOLERANCE = 1e-3


def run_lexp(options: argparse.Namespace) -> dict[str, Any]:
    settings = {
        "model.id": options.model,
        "data.path": options.gsm8k / "train.jsonl",
        "data.eval_path": options.gsm8k / "test.jsonl",
        "data.eval_size": 1,
        "data.train_size": options.steps * options.batch,
        "data.shuffle": "false",
        "batch": options.batch,
        "global_batch": options.batch,
        "precision": "fp32",
        "schedule": "constant",
        "warmup": 0,
    }
    with tempfile.TemporaryDirectory() as scratch:
        _run(["-m", "lexp", *(f"{key}={value}" for key, value in settings.items())], scratch)
        (result,) = Path(scratch).glob("multirun/*/result.json")
        metrics = json.loads(result.read_text())["metrics"]
        losses = [json.loads(line)["loss"] for line in result.with_name("metrics.jsonl").read_text().splitlines()]
    return metrics | {"resident_bytes": metrics["memory_reserved_max_bytes"], "losses": losses}


def run_trainer(options: argparse.Namespace) -> dict[str, Any]:
    script = Path(__file__).resolve().with_name("transformers_trainer.py")
    sizes = [f"--steps={options.steps}", f"--batch={options.batch}"]
    output = _run([str(script), options.model, str(options.gsm8k / "train.jsonl"), *sizes], ".")
    return json.loads(output.splitlines()[-1])


def _run(arguments: list[str], folder: str) -> str:
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def spread(values: list[float], digits: int) -> str:
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(os.environ.get("LEXP_TEST_DATA", ".")) / "data" / "gsm8k"
    parser.add_argument("--gsm8k", type=Path, default=default, help="a folder with train.jsonl and test.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=10, help="the first is not timed")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    options.gsm8k = options.gsm8k.resolve()
    if not (options.gsm8k / "train.jsonl").is_file():
        parser.error(f"{options.gsm8k} has no train.jsonl; name GSM8K's folder with --gsm8k")

    rounds = [(run_trainer(options), run_lexp(options)) for _ in range(options.rounds)]
    gap = max(abs(a - b) for peer, own in rounds for a, b in zip(peer["losses"], own["losses"], strict=True))

    print("| | tokens/s | peak resident MiB |\n|---|---|---|")
    for name, runs in zip(("Transformers Trainer, padded", "lexp"), zip(*rounds, strict=True), strict=True):
        speeds, sizes = [run["tokens_per_sec"] for run in runs], [run["resident_bytes"] / 2**20 for run in runs]
        print(f"| {name} | {spread(speeds, 0)} | {spread(sizes, 0)} |")
    ratios = [[own[name] / peer[name] for peer, own in rounds] for name in ("tokens_per_sec", "resident_bytes")]
    print(f"| ratio | {spread(ratios[0], 2)} | {spread(ratios[1], 2)} |")
    print(f"\nlexp's MFU: {median(own['mfu'] for _, own in rounds):.0%}. Largest gap in any step's loss: {gap:.1e}.")
    if gap > LOSS_TOLERANCE:
        sys.exit("The losses differ, so the two did not do the same work.")


if __name__ == "__main__":
    main()
