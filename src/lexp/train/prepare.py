"""Check a cell's inputs and tokenise its data, before any cell of the sweep trains."""

from typing import Any

import torch

from lexp.data.batches import Steps
from lexp.data.corpus import Corpus
from lexp.data.warnings import data_warnings
from lexp.devices.backend import backend_of
from lexp.devices.peak import peak_tflops
from lexp.devices.precision import Placement
from lexp.evaluation.evaluator import Evaluator
from lexp.models.load import describe, load_config, random_model
from lexp.models.new_tokens import with_new_tokens
from lexp.models.structure import count_parameters, is_bidirectional, position_limit
from lexp.optim.build import check_optimizer
from lexp.optim.schedule import check_own_schedule
from lexp.runtime.job import Job, Prepared
from lexp.spec.schema import Spec
from lexp.tasks.base import Task
from lexp.tasks.build import task_for
from lexp.train.assemble import apply_method, build_method, load_examples, with_vision
from lexp.train.caveats import conditions
from lexp.utils import user_code
from lexp.utils.errors import InputError


def prepare(job: Job) -> None:
    try:
        prepared = _prepare(job)
    except InputError as mistake:
        prepared = Prepared(error=str(mistake))
    Prepared.file_in(job.folder).write_text(prepared.model_dump_json(), encoding="utf-8")


def _prepare(job: Job) -> Prepared:
    spec, task = job.spec, task_for(job.spec)
    config = load_config(spec.model, job.inputs.model)
    corpus, tokenizer = load_examples(job)
    with torch.device("meta"):
        model = with_new_tokens(random_model(spec.model, config), spec.model, job.inputs.model)
    parameters = model.num_parameters()
    check_model_fits_data(spec, model, corpus, job.inputs.has_text)
    continued, steps = job.inputs.continued, Steps(corpus.train, spec)
    if continued and continued.step >= steps.total:
        raise InputError(
            f"continue_from has had {continued.step} steps, and this run ends at {steps.total}. "
            "steps and epochs count from the very start, so raise one."
        )
    evaluator = Evaluator(spec, corpus, tokenizer()) if spec.generates else None
    position_warnings = evaluator.position_warnings(model) if evaluator else []
    counts = _count_adapted(job, task, model, corpus, steps.total)
    placement = Placement.of(spec)
    has_device = backend_of(placement.device).count()  # A login node may lack it.
    check_optimizer(spec, placement.device if has_device else torch.device("cpu"))
    for plugin in (*spec.callbacks.values(), *spec.loggers.values()):
        if plugin:
            user_code.load(plugin["_target_"])

    peak = job.peak_tflops or spec.hardware.peak_tflops.get(spec.precision.dtype)
    if peak is None and placement.device.type == "cpu":
        peak = peak_tflops(placement.device, placement.compute_dtype)
    return Prepared(
        summary=corpus.summary(),
        accuracy=evaluator.summary() if evaluator else "",
        warnings=data_warnings(spec, job.inputs, corpus, tokenizer)
        + _adapter_warnings(job)
        + check_own_schedule(spec, steps.planned)
        + (evaluator.warnings() if evaluator else [])
        + position_warnings,
        parameters=parameters,
        trainable=counts.get("trainable_params", 0),
        total=counts.get("total_params", 0),
        peak_tflops=peak,
        conditions=conditions(job, corpus, evaluator),
        lacks_positions=bool(position_warnings),
    )


def _count_adapted(job: Job, task: Task, model: Any, corpus: Corpus, steps: int) -> dict[str, int]:
    """Apply the task and method on the meta device and count parameters. Return nothing if they need real weights."""
    method = build_method(job.spec)
    try:
        with torch.device("meta") as meta:
            task.prepare(model)
            adapted = apply_method(method, model, job, steps)
        return count_parameters(with_vision(adapted, job, corpus, Placement(meta), weightless=True))
    except InputError:
        raise
    except Exception:  # A fault, or what is unsupported, shows again in the cell, which records it.
        return {}


def check_model_fits_data(spec: Spec, model: Any, corpus: Corpus, has_text: bool) -> None:
    if is_bidirectional(model):
        raise InputError(f"{describe(spec.model)} attends to later tokens too, so it cannot train as a causal model.")
    if (positions := position_limit(model)) and positions < corpus.longest:
        raise InputError(
            f"{describe(spec.model)} has {positions} positions, and an example has {corpus.longest} tokens. "
            f"Set seq_len={positions}."
        )
    embeddings = model.get_input_embeddings().weight.shape[0]
    highest = max(split.store.info.highest_token for split in corpus.splits)
    if highest >= embeddings:
        source = "its tokenizer gave" if has_text else "the token files, made for another model or type, hold"
        raise InputError(f"{describe(spec.model)} has {embeddings} embeddings, and {source} token {highest}.")


def _adapter_warnings(job: Job) -> list[str]:
    base = job.inputs.adapter and job.inputs.adapter.config.get("base_model_name_or_path")
    if not base or not job.spec.model.pretrained or base in (job.spec.model.id, str(job.inputs.model.folder)):
        return []
    return [f"model.adapter was made for {base}, and is used on {job.spec.model.id}."]
