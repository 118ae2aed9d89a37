"""Set aside stored results that a later correction has made outdated.

Correcting how files are read, sums are rounded or answers are scored changes no identity. So a cell from before the
current `REVISION` is compared once with what its settings give today. It then gets that revision, or is set aside.
"""

from contextlib import suppress

from filelock import Timeout

from lexp.cell.cell import Cell
from lexp.cell.prepare import Preparer
from lexp.compat.transformers import LEAK_PADDING
from lexp.evaluation.scorers import final_number
from lexp.models.prequantised import BNB_FORMATS, stored_format
from lexp.optim.capabilities import may_share_state
from lexp.results import lines
from lexp.results.corrections import why_step_is_outdated
from lexp.results.folder import CellFolder, cell_lock
from lexp.results.labels import short_path
from lexp.results.record import REVISION, Result
from lexp.runtime.job import Prepared
from lexp.spec.lora_init import DEPEND_ON_THE_SEED
from lexp.sweep.executors.slurm_queue import is_queued

_REASONS = {
    "training_data": "its training rows now give other tokens",
    "held_out": "other held-out rows or tokens are now scored",
    "questions": "other questions are now asked",
    "scorer": "another scorer now applies",
    "max_new_tokens": "answers may now have another length",
    "unrelated": "forgetting is now measured on other text",
}


def check_earlier_result(cell: Cell, preparer: Preparer) -> str | None:
    """Check the cell's stored result. Returns a warning if it was set aside, or cannot be checked in full."""
    folder = cell.folder()
    if (record := folder.record()) is None or not needs_check(record):
        return None
    reason = "it is now unsupported" if cell.why_unsupported else why_outdated(folder, record, cell, preparer)
    with suppress(Timeout), cell_lock(cell.output_dir, cell.identity).acquire(blocking=False):
        if is_queued(folder) or folder.record() != record:
            return None
        if reason:
            kept = short_path(folder.set_aside())
            return f"An earlier release's result does not stand, as {reason}. It is kept in {kept}."
        if folder.result() is not None:
            folder.write_result(record.model_copy(update={"revision": REVISION}))
    if cell.spec.callbacks and record.revision < 1:
        return "An earlier release ignored callbacks' changes to the learning rate. If yours make any, set rerun=true."
    if may_share_state(cell.spec.optimizer) and (cell.spec.own_offload or cell.spec.splits_model):
        return (
            "An earlier release lost what an optimizer counts in its parameter groups, when it offloaded, or resumed "
            "a split model. If yours counts there, set rerun=true."
        )
    return None


def why_outdated(folder: CellFolder, record: Result, cell: Cell, preparer: Preparer) -> str | None:
    if not needs_check(record):
        return None
    is_recurrent = cell.inputs.model.settings(cell.spec.model).get("model_type") in LEAK_PADDING
    if is_recurrent and record.metrics["accuracy"] is not None:
        return "padding reached the model's recurrent state while it answered"
    if record.revision < 3 and _changes_rope_theta(cell):
        return "model.architecture.rope_theta was ignored"
    if (reason := why_step_is_outdated(record)) or record.revision >= 1:
        return reason
    if _has_corrected_method(cell):
        return "its method's training or saving has been corrected"
    return _what_changed(folder, record, preparer.prepare(cell))


def needs_check(record: Result) -> bool:
    """Whether the record is from an earlier revision, and got as far as reading its data."""
    return record.revision < REVISION and "training_data" in record.environment


def _changes_rope_theta(cell: Cell) -> bool:
    """Whether a random model has another `rope_theta` than the config.json that it is built from."""
    model, files = cell.spec.model, cell.inputs.model
    if model.pretrained or files.folder is None or "rope_theta" not in model.architecture:
        return False
    published = files.config.get("text_config") or files.config
    rope = published.get("rope_parameters") or published
    return bool(rope.get("full_attention", rope).get("rope_theta") != model.architecture["rope_theta"])


def _has_corrected_method(cell: Cell) -> bool:
    """Whether its method had a correction that shows in neither the data nor the number of trained weights."""
    spec, args = cell.spec, cell.spec.method.args
    init, kind = args.get("init_lora_weights"), str(args.get("peft_type")).upper()
    targets_head = any("lm_head" in name for name in spec.lora.targets)
    return bool(
        str(init).lower().startswith((*DEPEND_ON_THE_SEED, "lora_ga"))
        or (isinstance(init, str) and (targets_head or "adalora" in f"{kind} {spec.method.target}".lower()))
        or args.get("alora_invocation_tokens")
        or kind == "CPT"
        or stored_format(spec.model, cell.inputs.model) in BNB_FORMATS
    )


def _what_changed(folder: CellFolder, record: Result, today: Prepared) -> str | None:
    for key, reason in _REASONS.items():
        if record.environment.get(key) != today.conditions.get(key):
            return reason
    trained = record.metrics["trainable_params"]
    if trained and today.trainable and trained != today.trainable:
        return "other weights now train"
    if today.lacks_positions and record.metrics["accuracy"] is not None:
        return "a long prompt cut its other answers short"
    answers = lines.read(folder.predictions_file) if record.environment.get("scorer") == "final_number" else []
    is_changed = any(final_number(each["prediction"], each["reference"]) != each["score"] for each in answers)
    return "its answers now get other scores" if is_changed else None
