"""Predict a cell's memory and FLOPs from dry runs of its step."""

import traceback
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

from lexp.data.batches import Steps
from lexp.data.corpus import Corpus
from lexp.models.load import load_config
from lexp.models.prequantised import stored_format_notes
from lexp.models.tokenizer import load_tokenizer
from lexp.plan.dry_run import DryRun, dry_run
from lexp.plan.forecast import Forecast
from lexp.plan.host import host_memory
from lexp.plan.peaks import DEPTHS, at_depth, highest, of_worst_stage, peaks_at_depth, traced_twin, under_zero
from lexp.plan.work import MAX_READ, RunWork
from lexp.runtime.job import Job
from lexp.spec.lora_init import CALIBRATED, chosen_init
from lexp.spec.schema import Spec
from lexp.tasks.build import task_for
from lexp.utils.errors import InputError, UnsupportedError, one_line

_SAMPLED = f"The FLOPs are scaled up from at most {MAX_READ:,} of the examples."
_OWN_TASK = (
    "The FLOPs and times are of one pass of the trained model. A teacher, or whatever else your task runs, adds."
)


def write_forecast(job: Job) -> None:
    warnings.simplefilter("ignore")
    try:
        result = forecast(job)
    except UnsupportedError as error:
        result = Forecast(status="unsupported", error=str(error))
    except Exception as error:
        traceback.print_exc()
        reason = str(error) if isinstance(error, InputError) else one_line(error, 200)
        result = Forecast(status="failed", error=f"The step cannot be traced without weights. {reason}")
    Forecast.file_in(job.folder).write_text(result.model_dump_json(), encoding="utf-8")


def forecast(job: Job) -> Forecast:
    spec, task = job.spec, task_for(job.spec)
    corpus = task.examples(spec, job.inputs, cache(partial(load_tokenizer, spec.model, job.inputs.model)))
    steps, config = Steps(corpus.train, spec), load_config(spec.model, job.inputs.model)
    twin = job.model_copy(update={"spec": traced_twin(spec)})
    work = RunWork.of(task, spec.task, corpus, steps)

    text = config.get_text_config()
    if _should_extrapolate(spec, text) and (pair := _shallow_runs(twin, text, corpus, steps, work)):
        run, depth = pair[1], text.num_hidden_layers
        counts = _counts_at(depth, pair)
        peaks_of = partial(peaks_at_depth, shallow=pair[0].peaks, deeper=pair[1].peaks)
        peaks = of_worst_stage(spec, peaks_of, depth, counts) if spec.pp > 1 else peaks_of(depth)
    elif spec.pp > 1:
        raise InputError("A pipeline is predicted only for blocks that are all alike.")
    else:
        run = dry_run(twin, corpus, steps, work)
        counts, peaks = run.counts, run.peaks
    if spec.strategy.engine == "deepspeed":
        peaks = under_zero(spec, peaks, counts["trainable_params"])

    return Forecast(
        parts=highest(peaks),
        host=host_memory(spec, highest(peaks), counts),
        estimates=estimates(spec, text.to_dict()) + [_SAMPLED] * work.is_sampled,
        notes=stored_format_notes(spec, job.inputs.model) + run.notes,
        steps=steps.total,
        tokens=int(steps.uses() @ corpus.train.column("length")),
        worst_lengths=run.worst_lengths,
        trainable_params=counts["trainable_params"],
        total_params=counts["total_params"],
        flops=counts["flops"],
        fp8_flops=counts["fp8_flops"],
        reference_flops=counts["reference_flops"],
    )


def _should_extrapolate(spec: Spec, config: Any) -> bool:
    """Whether to trace shallow models in place of the whole. They never reach offloading's cap on bytes in flight."""
    offloads = spec.memory.offload and spec.hardware.kind != "cpu"
    return spec.pp > 1 or (getattr(config, "num_hidden_layers", 0) > sum(DEPTHS) and not offloads)


def _shallow_runs(job: Job, config: Any, corpus: Corpus, steps: Steps, work: RunWork) -> list[DryRun]:
    """Trace two shallow models to extrapolate from, or none if the blocks or their adapters are not all alike."""
    spec, prepared, kinds = job.spec, job.prepared, getattr(config, "layer_types", None) or []
    depth = getattr(config, "num_hidden_layers", 0)
    if prepared is None or len(set(kinds)) > 1:
        return []

    def with_depth(blocks: int) -> Job:
        changes = {"num_hidden_layers": blocks} | ({"layer_types": kinds[:1] * blocks} if kinds else {})
        model = spec.model.model_copy(update={"config": spec.model.config | changes})
        return job.model_copy(update={"spec": spec.model_copy(update={"model": model})})

    with suppress(Exception):  # The whole model will show a fault that is not the cut's.
        pair = [dry_run(with_depth(blocks), corpus, steps, work) for blocks in DEPTHS]
        counts = _counts_at(depth, pair)
        if (counts["trainable_params"], counts["total_params"]) == (prepared.trainable, prepared.total):
            return pair
    return []


def _counts_at(depth: int, pair: list[DryRun]) -> dict[str, int]:
    return {name: at_depth(depth, count, pair[1].counts[name]) for name, count in pair[0].counts.items()}


def estimates(spec: Spec, config: Mapping[str, Any]) -> list[str]:
    """List the parts of this prediction that are estimated, and not traced."""
    kind, on_cpu = spec.hardware.kind, spec.hardware.kind == "cpu"
    applies = {
        f"A CPU stood in for {kind.upper()}, so its kernels' scratch space is left out.": not on_cpu,
        "DeepSpeed's shares are worked out from a trace of DDP or FSDP.": spec.strategy.engine == "deepspeed",
        "The pipeline's worst stage is worked out from a trace with no pipeline.": spec.pp > 1,
        "The step was traced uncompiled; compiled code usually keeps less.": spec.compile and not on_cpu,
        "int8 was traced through the CPU's matmuls, with no outliers.": spec.quantization == "int8" and not on_cpu,
        "Paged state is counted on the device, which it can leave.": spec.optimizer.is_paged and not on_cpu,
        "EVA's ranks were traced as equal.": chosen_init(spec) == "eva",
        "The pass that calibrates lora.init is left out.": chosen_init(spec) in CALIBRATED,
        _OWN_TASK: not spec.task.target.startswith("lexp."),
        "Every token was routed to the same experts.": bool(config.get("num_experts_per_tok")),
    }
    return [sentence for sentence, holds in applies.items() if holds]
