"""Load what a cell trained: as it was, or with its adapter merged in."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftConfig
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME, logging

from lexp.data.micro_batch import MicroBatch
from lexp.data.store import load_examples
from lexp.devices.backend import BACKENDS, backend_of
from lexp.devices.machine import Device, choose_device, choose_precision
from lexp.devices.precision import DTYPES, Placement
from lexp.devices.probe import probe
from lexp.evaluation.losses import losses_on
from lexp.inference.saved import SavedModel
from lexp.inputs import ModelFiles
from lexp.methods.adapter import as_trained
from lexp.methods.initialisation import check_saved_init, init_of
from lexp.methods.saved import merged, with_adapter
from lexp.models.load import load_config, load_weights
from lexp.models.new_tokens import with_new_tokens
from lexp.models.quantize import dequantised
from lexp.ops.forward import Forward
from lexp.spec.groups import HardwareSpec, ModelSpec, PrecisionSpec, Quantization
from lexp.spec.schema import Spec
from lexp.tasks.sft import CrossEntropy


class LoadedModel(NamedTuple):
    model: Any
    placement: Placement

    def held_out_loss(self, examples_file: Path) -> float:
        batches = (MicroBatch.of([example]) for example in load_examples(examples_file))
        return losses_on(CrossEntropy(), Forward(self.model.eval(), self.placement), batches).mean


def merge_cell(saved: SavedModel, *, dequantize: bool, fp32: bool = False) -> LoadedModel:
    """Merge a cell's adapter into its base. With `dequantize`, that is first quantised as in training and expanded."""
    assert saved.spec is not None
    placement = _where_trained(saved.spec)
    model = _load_base(saved, placement, saved.spec.quantization if dequantize else "none")
    changes = {}
    if getattr(model, "is_quantized", False):
        # OLoRA trained on what it left of the base, quantised again.
        if init_of(PeftConfig.from_pretrained(saved.folder)) == "olora":
            model, changes = with_adapter(model, saved.folder).unload(), {"init_lora_weights": True}
        model = dequantised(model, placement.compute_dtype)
    if fp32:
        model, placement = model.float(), Placement(placement.device)
    model = merged(model, saved.folder, **changes)
    if (saved.folder / GENERATION_CONFIG_NAME).exists():
        model.generation_config = GenerationConfig.from_pretrained(saved.folder)
    return LoadedModel(model, placement)


def load_as_trained(saved: SavedModel) -> LoadedModel:
    assert saved.spec is not None
    return load_saved(saved, _where_trained(saved.spec), saved.spec.quantization)


def load_full_model(model: ModelSpec, files: ModelFiles) -> LoadedModel:
    assert files.folder is not None
    config = load_config(model, files)
    device = torch.device(next(kind for kind in BACKENDS if backend_of(kind).count()))
    placement = Placement(device, config.dtype or torch.float32)
    return LoadedModel(load_weights(model, files.folder, config, placement, trained=False), placement)


def load_saved(saved: SavedModel, placement: Placement, quantize: Quantization) -> LoadedModel:
    """Load any model, with its adapter if it has one, in evaluation mode."""
    model = _load_base(saved, placement, quantize)
    if saved.is_adapter:
        check_saved_init(PeftConfig.from_pretrained(saved.folder), saved.folder)
        model = as_trained(model, saved.folder)
    return LoadedModel(model.eval(), placement)


def on_this_machine(hardware: HardwareSpec, precision: PrecisionSpec) -> tuple[Device, Placement]:
    """Choose a device, and decide `precision=auto` for it."""
    device = choose_device(hardware, probe())
    precision = choose_precision(precision, device)
    return device, Placement(torch.device(device.kind), DTYPES[precision.dtype], precision.mixed)


def _where_trained(spec: Spec) -> Placement:
    """The kind of device that a cell was trained on, or the CPU if this machine has none."""
    kind = spec.hardware.kind if backend_of(spec.hardware.kind).count() else "cpu"
    return Placement(torch.device(kind), DTYPES[spec.precision.dtype])


def _load_base(saved: SavedModel, placement: Placement, quantize: Quantization) -> Any:
    """Load a whole model, or the base of an adapter."""
    folder = saved.random_base or saved.files.folder
    assert folder is not None
    config, trained = load_config(saved.model, saved.files), bool(saved.spec and saved.spec.method.trains_base)
    model = load_weights(saved.model, folder, config, placement, trained=trained, quantize=quantize)
    return with_new_tokens(model, saved.model, saved.files) if saved.is_adapter else model


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silence warnings and progress bars, for a command that loads a model itself."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
