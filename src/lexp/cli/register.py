"""`lexp register CELL NAME`: log a cell's model to its MLflow run, and register it."""

import argparse
from contextlib import closing

from lexp.cli.output import deleted_experiments, remark, say
from lexp.cli.selection import CELL_HELP, add_output_dir, cell_path
from lexp.data.prompt_form import PromptForm
from lexp.inference.find import finished_cell
from lexp.inference.saved import form_of_cell, saved_cell
from lexp.models.libraries import without_deepspeed
from lexp.results.folder import CellFolder
from lexp.results.labels import short_path
from lexp.spec import keys
from lexp.spec.schema import Spec
from lexp.sweep.backlog import deliver_backlog
from lexp.tracking.forwarder import Forwarder
from lexp.tracking.store import StoreError, explaining, tracking_uri
from lexp.utils.errors import InputError


def main(arguments: list[str]) -> int:
    about = "Log a cell's model to its MLflow run, with any adapter merged in, and register it."
    parser = argparse.ArgumentParser(prog="lexp register", description=about)
    parser.add_argument("cell", metavar="CELL", help=CELL_HELP)
    parser.add_argument("name", metavar="NAME", help="the registered model, which gains a version")
    parser.add_argument("--fp32", action="store_true", help="merge and store in fp32, whatever the cell trained in")
    add_output_dir(parser)
    options, uri = parser.parse_args(arguments), tracking_uri()
    cell, result = finished_cell(cell_path(options.cell, options.output_dir).absolute())
    spec = keys.validate(result.spec)
    form, saved = _prompt_form(cell, spec), saved_cell(cell, result)
    for warning in form.warnings:
        remark(f"Warning: {warning}")
    run_id = _delivered_run(cell)
    from lexp.tracking.registry import Registry

    with explaining(uri):
        registry = Registry(uri, run_id, options.name)
    from lexp.inference.load import quiet_libraries
    from lexp.inference.serving import servable

    with quiet_libraries():
        model = servable(saved, form, options.fp32, lambda warning: remark(f"Warning: {warning}"))
        with without_deepspeed(), explaining(uri):
            model_uri = registry.register(model, {"cell": result.cell, "method": spec.method.name})
    asked = '{"messages": [{"role": "user", "content": TEXT}]}' if model.is_chat else "[TEXT]"
    say(
        f"Registered {short_path(cell.path)} as {model_uri}",
        *[f"pyfunc puts each text into {model.prompt_template!r}."] * bool(model.prompt_template),
        *_rounding_note(spec, saved.is_adapter, options.fp32),
        f"  mlflow.pyfunc.load_model({model_uri!r}).predict({asked})",
    )
    return 0


def _prompt_form(cell: CellFolder, spec: Spec) -> PromptForm:
    """How the cell was prompted. It is refused if MLflow's text generation could not answer as it did."""
    name = short_path(cell.path)
    if spec.task.classifies:
        raise InputError(
            f"{name} is a classifier, which can only spell its labels, and MLflow's pipeline would write any text. "
            "Use lexp chat, or lexp merge and its classifier.json."
        )
    if spec.vision.has_images:
        raise InputError(f"{name} takes images, which MLflow's text pipeline does not. Use lexp caption.")
    if not any(cell.weights.glob("tokenizer*")):
        raise InputError(f"{name} has no tokenizer, which MLflow's pipeline needs. Use lexp merge for its weights.")
    if (form := form_of_cell(cell, spec)) is None:
        raise InputError(
            f"Only its data says whether {name} was trained on chats, and data.path={spec.data.title} is not here. "
            "Run this in the folder where it was trained."
        )
    return form


def _delivered_run(cell: CellFolder) -> str:
    with closing(Forwarder(remark)) as forwarder:
        deliver_backlog(cell.path, forwarder, check_all=True)
    if forwarder.undelivered:
        raise StoreError(f"MLflow failed: {forwarder.problem}")
    result = cell.result()
    if result is None or result.mlflow_run_id is None:
        raise InputError(" ".join(deleted_experiments(forwarder)) or "A sweep is using this cell. Wait for it to end.")
    return result.mlflow_run_id


def _rounding_note(spec: Spec, is_adapter: bool, fp32: bool) -> list[str]:
    if spec.quantization == "int8":
        return ["Its base is dequantized, and no longer rounds activations to int8, so some answers may differ."]
    if is_adapter and not fp32 and spec.precision.dtype != "fp32":
        return [f"Merging in {spec.precision.dtype} rounds small updates, so some answers may differ. --fp32 does not."]
    return []
