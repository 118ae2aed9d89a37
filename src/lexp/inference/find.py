"""Find the weights that a cell trained, and the base that they belong to."""

from pathlib import Path

from lexp.inputs import ModelFiles, read_settings
from lexp.models.fetch import fetch_model
from lexp.results.damage import refuse_damaged_result
from lexp.results.folder import CellFolder
from lexp.results.labels import short_path
from lexp.results.record import Result
from lexp.spec.schema import Spec
from lexp.utils.errors import InputError
from lexp.utils.printable import shell_command


def finished_cell(path: Path) -> tuple[CellFolder, Result]:
    cell = CellFolder.holding(path)
    refuse_damaged_result(cell)
    result = cell.result()
    if result is None:
        raise InputError(f"{path} is not a finished cell: it has no result.json. lexp ls lists the cells.")
    if result.source:
        raise InputError(f"{path} was imported from {result.source}, so it has no weights.")
    if result.status != "ok":
        raise InputError(f"{path} ended as {result.status}, so it has no trained weights.")
    if not cell.weights.is_dir():
        again = shell_command([short_path(cell.config_file), "save_weights=true", "rerun=true"])
        raise InputError(f"{path} has no weights folder. To train it again: lexp {again}")
    return cell, result


def find_base_model(cell: CellFolder, spec: Spec, result: Result) -> ModelFiles:
    """Fetch the base model at the exact revision that the cell started from."""
    revision = result.environment.get("model_revision")
    where = {"revision": revision}
    if ModelFiles(revision=revision).is_local:
        named = read_settings(cell.adapter_config).get("base_model_name_or_path")
        where = {"id": named if named and spec.model.pretrained and Path(named).exists() else spec.model.id}
    files = fetch_model(spec.model.model_copy(update=where), any(cell.weights.glob("tokenizer*")))
    if files.revision != revision:
        raise InputError(f"The base model in {files.folder} has changed since this cell was trained.")
    return files.model_copy(update={"takes_images": bool(spec.vision.native)})
