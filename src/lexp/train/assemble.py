"""Put a cell's model together, in the one order that every method follows."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import seed_everything

from lexp.data.batches import Steps
from lexp.data.corpus import Corpus
from lexp.devices.precision import Placement
from lexp.methods.base import Method
from lexp.models.load import load_config, load_weights, random_model
from lexp.models.structure import learned_prompt, position_limit
from lexp.ops.arrange import Levers, arrange
from lexp.ops.forward import Forward
from lexp.results.atomic import replacing
from lexp.results.folder import CellFolder
from lexp.spec import user_code
from lexp.spec.errors import UnsupportedError
from lexp.spec.job import Job
from lexp.spec.schema import Spec


def build_method(spec: Spec) -> Method:
    method: Method = user_code.instantiate({**spec.method.args, "_target_": spec.method.target})
    return method


def apply_method(method: Method, base: Any, job: Job, steps: int) -> Any:
    adapter, spec = job.inputs.adapter, job.spec.model_copy(update={"steps": steps, "epochs": None})
    return method.prepare_from(base, adapter.folder, spec) if adapter else method.prepare(base, spec)


def assemble(job: Job, method: Method, corpus: Corpus, note: Callable[[str], None]) -> Forward:
    """Base weights, adapters, then the fast path and the memory levers."""
    spec, placement = job.spec, Placement.of(job.spec)
    levers, trains_base, steps = _levers(spec), spec.method.trains_base, Steps(corpus.train, spec)
    seed_everything(spec.seed, verbose=False)
    base = base_model(job, levers.loading(placement, trains_base), trained=trains_base)
    # Seeded again, so that adapters start alike however the base was loaded.
    seed_everything(spec.seed, verbose=False)
    model = apply_method(method, base, job, steps.total)
    longest = corpus.longest + learned_prompt(model).length
    if longest > (limit := position_limit(base) or longest):
        raise UnsupportedError(
            f"With its virtual tokens an example needs {longest} positions, of {limit}. Lower seq_len."
        )
    forward = arrange(
        model,
        placement,
        levers,
        trains_base=trains_base,
        longest=longest,
        fixed_shapes=steps.has_fixed_shapes,
        note=note,
    )
    seed_everything(spec.seed, verbose=False)
    return forward


def _levers(spec: Spec) -> Levers:
    memory = spec.memory.model_dump(exclude={"name"})
    precision = spec.precision.model_dump(include={"fp8", "emulated"})
    return Levers(fast=spec.fast, compile=spec.compile, cuda_graphs=spec.cuda_graphs, **memory, **precision)


def base_model(job: Job, placement: Placement, *, trained: bool) -> Any:
    spec, files = job.spec, job.inputs.model
    config = load_config(spec.model, files)
    folder, name = files.folder, spec.model.id
    if not spec.model.pretrained:
        if trained:
            return random_model(spec.model, config, placement.weights(trained)).to(placement.device)
        # An adapter is of no use without its base, and Transformers quantises only while it loads.
        folder = CellFolder(job.folder).random_base
        with replacing(folder) as scratch:
            random_model(spec.model, config, torch.float32).save_pretrained(scratch)
    assert folder is not None
    model = load_weights(spec.model, folder, config, placement, trained=trained, quantize=spec.quantization)
    if spec.model.pretrained and not files.is_local:
        # A saved adapter then names its base as the hub does, not by this machine's cache.
        model.name_or_path = model.config.name_or_path = name
    return model
