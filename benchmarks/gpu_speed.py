"""Fine-tuning beside Transformers' own step, and pretraining beside llmq's published rates. gpu.py runs this."""

import argparse
import copy
import gc
import random
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch
import yaml
from bare_loop import micro_batch, train_step
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, DataCollatorWithFlattening
from workloads import ALPHA, CLIP, RANK, Example

from lexp.callbacks import Workload
from lexp.callbacks.flop_count import FlopCount
from lexp.devices.peak import card_peaks
from lexp.devices.precision import Placement, has_fp8_units
from lexp.ops.adamw_bf16 import AdamWBf16
from lexp.ops.arrange import Levers, arrange
from lexp.results.utilisation import utilisation
from lexp.spec.locations import builtin_conf

# The micro-batch for 80 GB, and llmq's tokens per second on one H100 SXM in bf16 and in fp8.
_PRETRAINING = {
    "qwen2.5-0.5b": (16, 150_000, 164_000),
    "qwen2.5-1.5b": (16, 58_869, 73_000),
    "qwen2.5-3b": (8, 30_880, 40_230),
    "qwen2.5-7b": (2, 13_811, 19_116),
}
_CASE_SEC = 60


class Bench:
    def __init__(self, rehearsal: bool) -> None:
        self.rehearsal, self.device = rehearsal, torch.device("cpu" if rehearsal else "cuda:0")
        self.peaks, self._draw = card_peaks(self.device), random.Random(0)

    def model(self, preset: str, dtype: torch.dtype) -> Any:
        file = builtin_conf() / "model" / f"{'tiny' if self.rehearsal else preset}.yaml"
        config = AutoConfig.for_model(**yaml.safe_load(file.read_text())["architecture"], use_cache=False)
        with self.device:
            return AutoModelForCausalLM.from_config(config, dtype=dtype)

    def example(self, model: Any, length: int, prompt: int = 0) -> Example:
        tokens = self._draw.choices(range(model.config.vocab_size), k=length)
        return {"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]}

    def timed(self, step: Callable[[], float]) -> tuple[float, float, float]:
        """The step's loss, its seconds, and the most GiB that it added to what was held before."""
        if self.rehearsal:
            start = time.perf_counter()
            return step(), time.perf_counter() - start, 0.0
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        held, start = torch.cuda.memory_allocated(), time.perf_counter()
        loss = step()
        torch.cuda.synchronize()
        return loss, time.perf_counter() - start, (torch.cuda.max_memory_allocated() - held) / 2**30

    def mfu(self, model: Any, examples: list[Example], seconds: float) -> str:
        work = Workload([len(row["input_ids"]) for row in examples], sum(micro_batch(examples).trained))
        count, peaks = FlopCount(model), (self.peaks.get(kind) for kind in ("bf16", "fp8"))
        share = utilisation(count.model(work), count.in_fp8(work), seconds, *peaks)
        return "unknown" if share is None else f"{share:.0%}"

    def fine_tune(self, method: str) -> None:
        placement = Placement(self.device, torch.bfloat16, mixed=True)
        model = self.model("qwen2.5-0.5b", placement.weights(trained=method == "full"))
        if method == "lora":
            model = get_peft_model(model, LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear"))
        models = {"lexp": model, "padded": copy.deepcopy(model), "flattened": copy.deepcopy(model)}
        optimizers = {
            name: torch.optim.AdamW([p for p in own.parameters() if p.requires_grad], lr=2e-5, fused=True)
            for name, own in models.items()
        }
        forward = arrange(model, placement, Levers(), trains_base=method == "full", longest=300)
        # Lengths and prompts are about those of GSM8K.
        batches = [[self.example(model, self._draw.randint(90, 300), 60) for _ in range(16)] for _ in range(6)]
        results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in models}
        for rows in batches:
            results["lexp"].append(self.timed(partial(train_step, forward, optimizers["lexp"], [micro_batch(rows)])))
            for name in ("padded", "flattened"):
                inputs = _collated(rows, name == "flattened")
                results[name].append(self.timed(partial(_own_step, models[name], optimizers[name], inputs, placement)))
        examples = [row for rows in batches[1:] for row in rows]
        for name, steps in results.items():
            seconds = sum(step[1] for step in steps[1:])
            ratios = [theirs[1] / ours[1] for ours, theirs in zip(results["lexp"][1:], steps[1:], strict=True)]
            gap = max(abs(ours[0] - theirs[0]) for ours, theirs in zip(results["lexp"], steps, strict=True))
            print(
                f"{method}, {name}: {sum(len(row['input_ids']) for row in examples) / seconds:,.0f} tokens/s, "
                f"MFU {self.mfu(model, examples, seconds)}, {max(step[2] for step in steps[1:]):.1f} GiB a step; "
                f"lexp is {median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f}) as fast; loss gap {gap:.0e}"
            )
            if gap > 0.05:
                sys.exit("The losses differ, so these did not do the same work.")

    def pretrain(self, preset: str, fp8: bool) -> None:
        batch, *targets = _PRETRAINING[preset]
        length, sequences = (32, batch) if self.rehearsal else (1024, 64)
        model = self.model(preset, torch.bfloat16)
        levers = Levers(compile=not self.rehearsal, fp8=fp8, emulated=self.rehearsal)
        placement = Placement(self.device, torch.bfloat16)
        forward = arrange(model, placement, levers, trains_base=True, longest=length, fixed_shapes=True)
        optimizer = AdamWBf16(model.parameters(), lr=1e-4)
        examples = [self.example(model, length) for _ in range(sequences)]
        batches = [micro_batch(examples[start : start + batch]) for start in range(0, sequences, batch)]
        times = [self.timed(partial(train_step, forward, optimizer, batches))[1] for _ in range(5)][2:]
        slow, usual, fast = (length * sequences / seconds for seconds in (max(times), median(times), min(times)))
        print(
            f"{preset}, {'fp8' if fp8 else 'bf16'}: {usual:,.0f} ({slow:,.0f} to {fast:,.0f}) tokens/s, "
            f"MFU {self.mfu(model, examples, median(times))}; {usual / targets[fp8]:.2f}× llmq on an H100 SXM"
        )


def _collated(rows: list[Example], flattened: bool) -> dict[str, torch.Tensor]:
    if flattened:
        return DataCollatorWithFlattening()(rows)
    rows = [row | {"attention_mask": [1] * len(row["labels"])} for row in rows]
    return {
        key: pad_sequence([torch.tensor(row[key]) for row in rows], batch_first=True, padding_value=filler)
        for key, filler in (("input_ids", 0), ("attention_mask", 0), ("labels", -100))
    }


def _own_step(model: Any, optimizer: Any, inputs: dict[str, torch.Tensor], placement: Placement) -> float:
    with placement.autocast():
        loss = model(**{key: value.to(placement.device) for key, value in inputs.items()}).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
    optimizer.step()
    optimizer.zero_grad()
    return float(loss.detach())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case that may end later")
    parser.add_argument("--rehearse", action="store_true", help="check the script on a CPU, with a tiny model")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        sys.exit("There is no CUDA device.")
    end, bench = time.monotonic() + options.seconds, Bench(options.rehearse)
    print("A rehearsal, whose figures mean nothing." if options.rehearse else torch.cuda.get_device_name())
    print("Skipped: QLoRA, TRL and LitGPT, which need more packages.")
    cases = {method: partial(bench.fine_tune, method) for method in ("lora", "full")}
    cases |= {f"{preset}, bf16": partial(bench.pretrain, preset, False) for preset in _PRETRAINING}
    if find_spec("torchao") and (options.rehearse or has_fp8_units(bench.device)):
        cases |= {f"{preset}, fp8": partial(bench.pretrain, preset, True) for preset in _PRETRAINING}
    else:
        print("Skipped: fp8, which needs torchao and fp8 units.")
    for name, case in cases.items():
        if time.monotonic() + _CASE_SEC > end:
            print(f"Skipped: {name}, for lack of time. benchmarks/gpu_speed.py runs every case.")
            continue
        try:
            case()
        except torch.OutOfMemoryError:
            print(f"{name}: out of memory")
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
