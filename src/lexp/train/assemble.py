"""Put a cell's model together, in the one order that every method follows."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import seed_everything

from lexp.devices.precision import Placement
from lexp.methods.base import Method
from lexp.models.load import load_config, load_weights, random_model
from lexp.models.structure import find_transformer
from lexp.ops.fast_path import fast_forward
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


def apply_method(method: Method, base: Any, job: Job) -> Any:
    adapter = job.inputs.adapter
    return method.prepare_from(base, adapter.folder, job.spec) if adapter else method.prepare(base, job.spec)


def assemble(job: Job, method: Method, longest: int, note: Callable[[str], None]) -> Forward:
    """Base weights, adapters, recomputation, then the fast path."""
    spec, placement = job.spec, Placement.of(job.spec)
    seed_everything(spec.seed, verbose=False)
    base = _base_model(job, placement)
    # Seeded again, so that adapters start alike however the base was loaded.
    seed_everything(spec.seed, verbose=False)
    model = apply_method(method, base, job)
    if "block" in spec.memory.recompute:
        _recompute_blocks(find_transformer(model))
    model.train()  # from_pretrained returns evaluation mode, which turns dropout and recomputation off.
    forward = Forward(model, placement)
    if spec.fast:
        forward, fallbacks = fast_forward(forward, longest, spec.memory.head_chunk)
        for fallback in fallbacks:
            note(fallback)
    seed_everything(spec.seed, verbose=False)
    return forward


def _base_model(job: Job, placement: Placement) -> Any:
    spec, files = job.spec, job.inputs.model
    config, trained = load_config(spec.model, files), spec.method.trains_base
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


def _recompute_blocks(transformer: Any) -> None:
    if not transformer.supports_gradient_checkpointing:
        raise UnsupportedError(f"{type(transformer).__name__} cannot recompute its blocks.")
    # The reentrant kind detaches the loss when a block's inputs are frozen.
    transformer.gradient_checkpointing_enable({"use_reentrant": False})
    if hasattr(transformer, "_require_grads_hook"):
        transformer.disable_input_require_grads()
