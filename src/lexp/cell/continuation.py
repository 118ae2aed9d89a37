"""Find the checkpoint that `continue_from` names, and check that it suits the new settings."""

from typing import Any

from lexp.inputs import Continued, Inputs
from lexp.results import lines
from lexp.results.checkpoints import STATE_FILE, state_file
from lexp.results.damage import has_damaged_result
from lexp.results.folder import CellFolder
from lexp.spec.keys import flat_settings
from lexp.spec.lora_init import DEPEND_ON_THE_SEED, chosen_init
from lexp.spec.schema import Spec
from lexp.utils.digest import file_digest
from lexp.utils.errors import InputError
from lexp.utils.locations import user_path

_MODEL_KEYS = ("model.pretrained", "model.adapter", "model.new_tokens")
# The checkpoint fixes these: they shape the weights, live in the optimizer's state, or give its losses their meaning.
_FIXED = ("task", "method", "optimizer", "lora", "vision", "quantize", "weight_decay", *_MODEL_KEYS)


def find_continued(where: str) -> Continued:
    folder = _folder(where)
    if has_damaged_result(folder):
        raise InputError(
            f"continue_from={where}: its {folder.result_file.name} is damaged. Put it back, or train again."
        )
    if folder.result() is None:
        raise InputError(f"continue_from={where} is not a finished cell's folder.")
    if not folder.final_checkpoint.exists():
        raise InputError(
            f"continue_from={where} kept no checkpoint; keep_checkpoints=true does. "
            "To start from its weights alone, use model.adapter or model.id."
        )
    if not (steps := lines.read(folder.steps_file)):
        raise InputError(
            f"continue_from={where}: its {folder.steps_file.name} is damaged. Put it back, or train again."
        )
    if not state_file(checkpoint := folder.final_checkpoint).exists():
        raise InputError(f"continue_from: {checkpoint} is damaged (it has no {STATE_FILE}).")
    return Continued(checkpoint=checkpoint, digest=file_digest(state_file(checkpoint)), step=steps[-1]["step"])


def check_continuation(spec: Spec, inputs: Inputs) -> None:
    """Refuse a resolved `spec` that changes a setting which the checkpoint fixes."""
    result = _folder(spec.continue_from).result() if spec.continue_from else None
    if result is None:
        return
    then, now = flat_settings(result.spec), flat_settings(spec.model_dump(mode="json"))
    # A random base or encoder is drawn again from the seed, as are fast-SVD PiSSA's base and EVA's ranks.
    is_drawn = str(chosen_init(spec)).startswith(DEPEND_ON_THE_SEED)
    fixed = (*_FIXED, "seed") if is_drawn or spec.vision.architecture or not spec.model.pretrained else _FIXED
    for key in sorted(then.keys() | now.keys()):
        if key.startswith(fixed) and then.get(key) != now.get(key):
            raise InputError(f"continue_from was trained with {key}={then.get(key)}, not {now.get(key)}. Set that.")
    if (before := _optimizer_form(then)) != _optimizer_form(now):
        raise InputError(f"continue_from keeps its optimizer's state {before}. Set strategy, tp and pp to match.")
    if result.environment.get("model_revision") != inputs.model.revision:
        raise InputError(f"continue_from was trained on another model, {then.get('model.id') or then['model']}.")
    if inputs.encoder and result.environment.get("encoder_revision") != inputs.encoder.revision:
        raise InputError(f"continue_from was trained on another revision of vision.id={spec.vision.id}.")


def _optimizer_form(settings: dict[str, Any]) -> str:
    if settings["strategy.engine"] == "deepspeed":
        return f"as ZeRO-{settings['strategy.stage']} divides it over {settings['devices'] * settings['nodes']} devices"
    is_split = settings["strategy.engine"] == "fsdp" or settings["tp"] * settings["pp"] > 1
    return "for fsdp, tp or pp, on any number of devices" if is_split else "for one device or ddp"


def _folder(where: str) -> CellFolder:
    return CellFolder(user_path(where).absolute())
