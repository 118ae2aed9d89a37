"""The benchmark pages of IST-DASLab/llmq. Its speed of light, `sol`, is lexp's `mfu`."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from lexp.interop import history
from lexp.interop.base import Format, Imported, Record
from lexp.interop.finished import FinishedCell
from lexp.interop.llmq_log import STEP_START, device_text, parse_runs, run_text
from lexp.results.lines import Line
from lexp.results.record import Result

_RECOMPUTED = {"attention": "att", "feed_forward": "ffn"}
_OFFLOADED = {
    "activations": ["offload-residual"],
    "optimizer": ["offload-opt-m", "offload-opt-v"],
    "master": ["offload-master"],
    "gradients": ["shard-gradients", "offload-gradients"],
    "weights": ["shard-weights"],
}


class Llmq(Format):
    name = "llmq"
    marker = re.compile(rf"{STEP_START.pattern}|^[ \t$]*\./train\s.*--(matmul-dtype|grad-accumulation)", re.MULTILINE)
    shared_file = "llmq.md"

    def parse(self, text: str) -> list[Record]:
        return parse_runs(text)

    def read(self, records: Sequence[Record], path: Path) -> list[Imported]:
        return [self._imported(run, path) for run in records]

    def _imported(self, run: Record, path: Path) -> Imported:
        flags = run["flags"]
        batch, rounds, length, devices = (
            int(value) if re.fullmatch(r"[1-9][0-9]{0,8}", value := str(flags.get(flag))) else None
            for flag in ("batch-size", "grad-accumulation", "seq-length", "gpus")
        )
        products = flags.get("matmul-dtype") or flags.get("model-dtype")
        groups = {"model": flags.get("model"), "precision": "fp8" if products in ("e4m3", "e5m2") else products}
        typed = [f"{key}={value}" for key, value in (groups | {"batch": batch}).items() if value]
        spec: Record = {group: {"name": str(name)} for group, name in groups.items() if name}
        spec |= {"batch": batch, "global_batch": batch and rounds and devices and batch * rounds * devices}
        spec |= {"seq_len": length, "devices": devices, self.name: flags}
        result = Result(
            status="failed" if "error" in run else "ok",
            error=run.get("error"),
            overrides=typed,
            spec=spec | {"label": run.get("name") or (None if typed else path.stem)},
            environment={"device": run["device"]},
        )
        steps = [_step(line, devices, is_first=line is run["steps"][0]) for line in run["steps"]]
        history.summarise(result, steps)
        return Imported(run, result, steps)

    def describe(self, cell: FinishedCell) -> Record:
        steps = [
            {
                "step": line["step"] - 1,
                "progress": 100 * line["step"] / (cell.planned_steps or line["step"]),
                "time_ms": 1000 * line["step_time_sec"],
                "norm": math.nan if line.get("grad_norm") is None else line["grad_norm"],
                "loss": line["loss"],
                "tps": line["tokens_per_sec"],
                "sol": line.get("mfu") and 100 * line["mfu"],
            }
            for line in cell.steps
        ]
        about = {"name": cell.folder.path.name, "error": cell.result.error}
        return about | {"device": cell.result.environment.get("device"), "flags": _flags(cell), "steps": steps}

    def write(self, records: Sequence[Record]) -> str:
        parts, heading = [], None
        for run in records:
            if heading != (heading := device_text(run)) and heading:
                parts.append(heading)
            parts.append(run_text(run))
        return "\n\n".join(parts) + "\n"


def _step(line: Record, devices: int | None, *, is_first: bool) -> Line:
    return {
        "step": line["step"] + 1,
        "loss": line["loss"],
        "grad_norm": line["norm"],
        **history.timing(line["time_ms"] / 1000, line["tps"], is_first=is_first),
        "tokens_per_sec_per_device": devices and line["tps"] / devices,
        "mfu": line["sol"] and line["sol"] / 100,
    }


def _flags(cell: FinishedCell) -> Record:
    spec = cell.spec
    flags: Record = {
        "model": cell.model_name,
        "seq-length": spec.seq_len,
        "model-dtype": "fp32" if spec.has_masters else spec.precision.dtype,
        "matmul-dtype": "e4m3" if spec.precision.fp8 else spec.precision.dtype,
        "batch-size": spec.batch,
        "grad-accumulation": cell.accumulation,
        "gpus": spec.ranks,
        "learning-rate": f"{spec.learning_rate:g}",
    }
    if spec.optimizer.name == "adamw_bf16":
        flags |= dict.fromkeys(("opt-m-dtype", "opt-v-dtype"), "bf16")
    switches = [f"recompute-{_RECOMPUTED.get(part, part)}" for part in spec.memory.recompute]
    switches += [flag for part in spec.memory.offload for flag in _OFFLOADED[part]]
    return flags | dict.fromkeys(switches + ["from-scratch"] * (not spec.model.pretrained), True)
