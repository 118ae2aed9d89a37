"""A cell's identity: a hash of everything that affects its result, and nothing else."""

from typing import Any

from lexp.devices.machine import Device
from lexp.inputs import DATA_NAMES, Inputs
from lexp.spec.keys import HOUSEKEEPING, SAME_RESULT
from lexp.spec.schema import Spec
from lexp.utils.digest import digest, file_digest
from lexp.utils.secrets import redact_settings
from lexp.utils.user_code import partial_targets, source_file

# The inputs' content and the device that was found are hashed in place of names and paths.
_NOT_IDENTITY: dict[str, Any] = dict.fromkeys(HOUSEKEEPING, True) | {
    "hardware": True,
    "continue_from": True,
    "task": {"name", "lr_over_sft"},
    "method": {"rates", "quantize"},
    "optimizer": {"name", "family", "lr_over_adam"},
    "precision": {"name"},
    "memory": {"name"},
    "model": {"name", "id", "revision", "adapter"},
    "vision": {"id", "revision"},
    "data": DATA_NAMES,
}


def identity(spec: Spec, inputs: Inputs, device: Device) -> str:
    """Hash the settings, inputs, device and user code. Defaults are left out, so a new key changes no identity."""
    settings = spec.model_dump(mode="json", exclude=_NOT_IDENTITY, exclude_defaults=True)
    if not settings.get("task"):
        settings.pop("task", None)
    if spec.model.pretrained:
        settings["model"].pop("architecture", None)
    return digest([redact_settings(settings), inputs.content(), device.label, user_code_digests(spec)])[:12]


def lineage(spec: Spec, inputs: Inputs, device: Device) -> str:
    """The identity without the number of devices. Cells that share it can take over each other's checkpoints."""
    alone = spec.model_copy(update={"devices": 1, "nodes": 1})
    return identity(alone, inputs, device.model_copy(update={"threads": None}))


def recipe(spec: Spec, inputs: Inputs, device: Device) -> str:
    """A hash shared by cells that learn the same, given the same learning rate and seed."""
    apart = _NOT_IDENTITY | dict.fromkeys([*SAME_RESULT, "lr", "lr_scale", "seed"], True)
    return digest([spec.model_dump(mode="json", exclude=apart), inputs.content(), device.name, user_code_digests(spec)])


def user_code_digests(spec: Spec) -> dict[str, str]:
    """Hashes of the user's source files that take part in training."""
    targets = [spec.task.target, spec.method.target, spec.optimizer.target]
    targets += [plugin["_target_"] for plugin in spec.callbacks.values() if plugin]
    targets += [spec.scorer] if "." in spec.scorer else []
    targets += [spec.schedule] if spec.has_own_schedule else []
    parts = [spec.task.args, spec.method.args, spec.optimizer.args, *spec.callbacks.values()]
    targets += partial_targets(parts)
    return {target: file_digest(file) for target in targets if (file := source_file(target))}
