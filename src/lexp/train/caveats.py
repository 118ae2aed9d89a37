"""What a reader of a cell's metrics should know: caveats, and the conditions that comparable cells share."""

from collections.abc import Mapping
from typing import Any

from lexp.data.corpus import Corpus
from lexp.evaluation.evaluator import Evaluator
from lexp.optim.capabilities import Capability, capabilities, is_known, may_share_state
from lexp.results.metrics import PREFERENCE_ERROR
from lexp.runtime.job import Job
from lexp.spec.schema import Spec
from lexp.tasks import CrossEntropy
from lexp.tasks.build import task_for
from lexp.tasks.preference import Preference


def caveats(spec: Spec) -> list[str]:
    notes, on_cpu, precision = [], spec.hardware.kind == "cpu", spec.precision
    if spec.optimizer.is_paged:
        notes.append(
            f"optimizer={spec.optimizer.name} ran unpaged: a CPU has no other memory to page to."
            if on_cpu
            else "Paged optimizer state lies outside torch's allocator, so the memory figures leave it out."
        )
    if spec.trains_in_half and Capability.STOCHASTIC_ROUNDING not in capabilities(spec.optimizer):
        notes.append(
            "Weights in bf16 round small updates away; precision=bf16_mixed or optimizer=adamw_bf16 keeps them."
        )
    if Capability.AVERAGING in capabilities(spec.optimizer) and spec.schedule != "constant":
        notes.append(
            f"The optimizer averages its weights in place of a decay, and schedule={spec.schedule} was applied too."
        )
    if set(spec.own_offload) - {"activations"} and may_share_state(spec.optimizer) and not is_known(spec.optimizer):
        notes.append(
            "An offloaded update takes a few parameters at a time. "
            "That changes the result if this optimizer sums over all of them, as Prodigy does."
        )
    if spec.trainer.fast_dev_run:
        notes.append("trainer.fast_dev_run only tried this cell. Its figures mean nothing, and it saved no weights.")
    elif spec.trial:
        notes.append("This is a trial of speed and memory. Its losses mean nothing.")
    if precision.emulated:
        notes.append("fp8 was emulated, so this cell has no speed, and its memory is not that of real fp8.")
    elif precision.fp8 and not spec.method.trains_base and not spec.compile:
        notes.append("Unless compile=true, torchao also computes the frozen weights' gradients, which costs time.")
    if spec.memory.offload and on_cpu:
        notes.append("memory.offload saved nothing: a CPU's memory is the host's.")
    elif "master" in spec.memory.offload and not spec.has_masters:
        notes.append("There were no master weights to offload: only a full model in mixed precision has them.")
    if on_cpu and spec.devices > 1:
        notes.append("These ranks shared one CPU, so their speed says nothing of several GPUs.")
    if spec.side_by_side > 1 and spec.ranks == 1:
        notes.append("Cells ran side by side, and may have slowed each other on their way to the host's memory.")
    if spec.compile and on_cpu:
        notes.append("memory_peak_bytes is that of an uncompiled step: a CPU cannot count inside compiled code.")
    return notes


def impossible_mfu(spec: Spec, metrics: Mapping[str, float | None]) -> str | None:
    if (mfu := metrics.get("mfu") or 0) <= 1:
        return None
    busy = ", or the CPU was busy while its peak was measured" * (spec.hardware.kind == "cpu")
    return f"An MFU of {mfu:.0%} cannot be true. hardware.peak_tflops may be too low{busy}."


def conditions(job: Job, corpus: Corpus, evaluator: Evaluator | None) -> dict[str, Any]:
    """Return what two cells must share to be comparable, for a result's `environment`."""
    found: dict[str, Any] = {
        "held_out": corpus.held_out.fingerprint,
        "training_data": corpus.train.fingerprint,
        "tokenizer": job.inputs.model.tokenizer_for(job.spec.model),
    }
    task = job.spec.task
    if isinstance(built := task_for(job.spec), Preference):
        found["ranked_by"] = PREFERENCE_ERROR
    elif type(built).scores is not CrossEntropy.scores:  # Its held-out loss means something of its own.
        found["loss_of"] = [task.target, task.beta, task.args]
    if corpus.held_out_sizes:  # As pairs, since their order is that of held_out.json.
        found["held_out_sources"] = [list(pair) for pair in corpus.held_out_sizes.items()]
    if evaluator is not None:
        found |= evaluator.conditions()
    # A result that names no sample used the whole text, or, before there were samples, its first rows.
    if corpus.unrelated is not None and corpus.unrelated.is_sample:
        found["unrelated"] = corpus.unrelated.fingerprint
    return found
