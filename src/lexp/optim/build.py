"""Build the configured optimizer."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import SGD, Optimizer

from lexp.devices.precision import Placement
from lexp.methods.base import Method
from lexp.models.quantize import import_bitsandbytes
from lexp.ops.adamw_bf16 import AdamWBf16
from lexp.ops.offload.copier import copier_for
from lexp.ops.offload.optimizer import StreamedOptimizer
from lexp.optim import Groups
from lexp.optim.capabilities import Capability, capabilities, is_known
from lexp.optim.low_rank import LowRank
from lexp.optim.matrices import block_matrices, split_off
from lexp.spec.schema import Spec
from lexp.utils import user_code
from lexp.utils.errors import InputError, UnsupportedError, one_line

_IMPORT_BITSANDBYTES = ("bitsandbytes.", "galore_torch.", "apollo_torch.", "lexp.optim.galore.", "lexp.optim.apollo.")


def optimizer_for(
    method: Method, model: Any, spec: Spec, regroup: Callable[[Groups], Groups], note: Callable[[str], None]
) -> Optimizer:
    offload, able = set(spec.own_offload) - {"activations"}, capabilities(spec.optimizer)
    if type(method).after_step is not Method.after_step:
        if offload & {"gradients", "weights"}:
            raise UnsupportedError(
                f"method={spec.method.name} needs its weights and gradients on the device. Offload less."
            )
        if Capability.AVERAGING in able:
            raise UnsupportedError(
                f"method={spec.method.name} can change its weights between steps, which the average of "
                f"optimizer={spec.optimizer.name} would miss. Use another optimizer."
            )

    def build(groups: Groups, lr: float) -> Optimizer:
        names = {parameter: name for name, parameter in model.named_parameters()}
        device = Placement.of(spec).device
        groups = _with_matrices_apart(groups, model, spec, note) if Capability.MATRICES in able else groups
        try:
            built = build_optimizer(spec, regroup(groups), lr, names)
        except InputError as refusal:
            if Capability.NAMED_PARAMETERS in able:
                raise
            check_optimizer(spec, device)  # If that passes, the weights are at fault, and not the settings.
            raise UnsupportedError(_why_not_these_weights(spec, refusal)) from refusal
        if isinstance(built, AdamWBf16):
            built.seeds.manual_seed(spec.seed)
            if spec.fast:
                built.fuse(device, note)
        if isinstance(built, LowRank) and (counts := built.unreduced())[0]:
            note(
                f"{counts[0]} of {counts[1]} matrices have a side no longer than optimizer.args.rank, so they were "
                "projected at their full rank, which saves no memory."
            )
        return StreamedOptimizer(built, offload, copier_for(device)) if offload else built

    optimizer = method.optimizer(model, spec, build)
    if offload and not isinstance(optimizer, StreamedOptimizer):
        raise UnsupportedError(f"method={spec.method.name} has an optimizer of its own. Offload only activations.")
    return optimizer


def _with_matrices_apart(groups: Groups, model: Any, spec: Spec, note: Callable[[str], None]) -> Groups:
    matrices = block_matrices(model) & {weight for group in groups for weight in group["params"]}
    stacks = {weight for weight in matrices if weight.ndim == 3}
    if stacks and Capability.EXPERT_STACKS not in capabilities(spec.optimizer):
        matrices -= stacks
        note(f"optimizer={spec.optimizer.name} takes no stack of experts for a matrix, so the experts got plain AdamW.")
    if not matrices:
        raise UnsupportedError(
            f"method={spec.method.name} trains no matrix that optimizer={spec.optimizer.name} takes, so the cell "
            "would be plain AdamW. Use optimizer=adamw."
        )
    return split_off(matrices, groups)


def _why_not_these_weights(spec: Spec, refusal: InputError) -> str:
    is_muon = spec.optimizer.target == "torch.optim.Muon"
    remedy = " Use optimizer=muon, which gives the other weights to AdamW." if is_muon else ""
    reason = str(refusal.__cause__ or refusal).rstrip(".")
    return f"{spec.optimizer.target} refuses the weights that method={spec.method.name} trains: {reason}.{remedy}"


def check_optimizer(spec: Spec, device: torch.device) -> None:
    """Raise an InputError if the optimizer refuses its settings, by trying it on a made-up matrix."""
    able = capabilities(spec.optimizer)
    if Capability.NAMED_PARAMETERS in able:  # It may refuse a made-up name.
        return
    weight = nn.Parameter(torch.eye(2, device=device))
    groups: Groups = [{"params": [weight]}]
    groups = split_off({weight}, groups) if Capability.MATRICES in able else groups
    optimizer = build_optimizer(spec, groups, spec.learning_rate)
    if is_known(spec.optimizer) and device.type == spec.hardware.kind:  # Some settings are first read in a step.
        weight.grad = torch.eye(2, device=device)
        try:
            optimizer.step()
        except (TypeError, ValueError, IndexError) as error:
            raise InputError(f"optimizer={spec.optimizer.name} refuses its settings: {one_line(error)}") from error
        except RuntimeError:  # The device's fault, which shows again in the cell, and need not stop the sweep.
            return


def build_optimizer(spec: Spec, groups: Groups, lr: float, names: Mapping[Tensor, str] = {}) -> Optimizer:
    if Capability.NAMED_PARAMETERS in capabilities(spec.optimizer):
        groups = [group | {"params": [(names.get(p, ""), p) for p in group["params"]]} for group in groups]
    if spec.optimizer.target.startswith(_IMPORT_BITSANDBYTES):
        import_bitsandbytes()
    optimizer_class = user_code.load(spec.optimizer.target)
    options = user_code.instantiate_within(spec.optimizer.args)
    for key in {"lr", "weight_decay"} & options.keys():
        raise InputError(f"optimizer.args.{key} would be overruled. Set the key {key} itself.")
    # SGD's fused kernel takes no DTensors, and on a CPU it leaves bf16 weights as they were.
    can_fuse = "fused" in inspect.signature(optimizer_class).parameters and optimizer_class is not SGD
    if spec.fast and can_fuse and "foreach" not in options:
        options.setdefault("fused", True)
    try:
        optimizer = optimizer_class(groups, lr=lr, **options)
    except (TypeError, ValueError, AssertionError) as error:
        reason = str(error) or f"{options} is out of range."
        raise InputError(f"optimizer={spec.optimizer.name} refuses its settings: {reason}") from error
    if Capability.AVERAGING in capabilities(spec.optimizer):
        optimizer.train()
    return cast(Optimizer, optimizer)
