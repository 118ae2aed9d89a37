"""`lexp merge CELL OUT`: a standalone Hugging Face model from a cell's adapter."""

import argparse
import json
import shutil
from pathlib import Path

from lexp.models.fetch import fetch_model
from lexp.models.imports import saving
from lexp.results import atomic
from lexp.results.folder import CellFolder
from lexp.results.record import Result
from lexp.spec import keys
from lexp.spec.errors import InputError
from lexp.spec.inputs import ModelFiles
from lexp.spec.schema import Spec

_ADAPTER_FILES = ("adapter_*", "README.md")


def main(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    cell, result = _finished_cell(options.cell)
    spec, out = keys.validate(result.spec), options.out.absolute()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{options.out} exists and is not an empty folder. Name a new one.")
    out.parent.mkdir(parents=True, exist_ok=True)
    if not (cell.weights / "adapter_config.json").exists():
        with atomic.replacing(out) as scratch:
            shutil.copytree(cell.weights, scratch)
        print(f"This cell trained the whole model, so there is nothing to merge. Copied it to {options.out}.")
        return 0

    base = _base(cell, spec, result)
    from lexp.models.quiet import quiet_libraries
    from lexp.train.merge import merge_cell

    with quiet_libraries():
        merged = merge_cell(cell, spec, base, dequantize=options.base == "dequantized")
        with atomic.replacing(out) as scratch:
            shutil.copytree(cell.weights, scratch, ignore=shutil.ignore_patterns(*_ADAPTER_FILES))
            with saving():
                merged.model.save_pretrained(scratch)
        print(f"Wrote {options.out}, in {spec.precision.dtype}: {_what_was_merged(spec, options.base)}", flush=True)
        if options.evaluate and cell.held_out_tokens.exists():
            before, after = result.metrics["eval_loss"] or 0.0, merged.held_out_loss(cell.held_out_tokens)
            print(f"Held-out loss: {before:.4f} as trained, {after:.4f} merged ({after - before:+.4f}).")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lexp merge", description="Merge a cell's adapter into its base model.")
    parser.add_argument("cell", type=Path, metavar="CELL", help="a cell's folder")
    parser.add_argument("out", type=Path, metavar="OUT", help="a new folder for the model")
    parser.add_argument(
        "--base",
        choices=["dequantized", "original"],
        default="dequantized",
        help="for a quantised cell: the rounded weights that it trained on (the default), or the unrounded ones",
    )
    parser.add_argument("--no-eval", dest="evaluate", action="store_false", help="do not measure the held-out loss")
    return parser


def _finished_cell(path: Path) -> tuple[CellFolder, Result]:
    cell = CellFolder(path.parent if path.name in ("weights", "result.json") else path)
    result = cell.result()
    if result is None:
        raise InputError(f"{path} is not a finished cell: it has no result.json. Name a folder under multirun/.")
    if result.status != "ok":
        raise InputError(f"{path} ended as {result.status}, so it has no trained weights.")
    if not cell.weights.is_dir():
        raise InputError(f"{path} has no weights folder. Run it again with save_weights=true.")
    return cell, result


def _base(cell: CellFolder, spec: Spec, result: Result) -> ModelFiles:
    """The very weights that the adapter was trained on."""
    revision = result.environment.get("model_revision")
    where = {"revision": revision}
    if ModelFiles(revision=revision).is_local:
        named = json.loads((cell.weights / "adapter_config.json").read_bytes())["base_model_name_or_path"]
        where = {"id": named if spec.model.pretrained and Path(named).exists() else spec.model.id}
    files = fetch_model(spec.model.model_copy(update=where), any(cell.weights.glob("tokenizer*")))
    if files.revision != revision:
        raise InputError(f"The base model in {files.folder} has changed since this cell was trained.")
    return files


def _what_was_merged(spec: Spec, base: str) -> str:
    name, bits = spec.model.id if spec.model.pretrained else "the cell's random base", spec.quantization
    if bits == "none":
        return f"the adapter merged into {name}."
    if base == "dequantized":
        return (
            f"the adapter merged into the dequantized {bits} weights of {name}, which it was trained on. "
            "--base original merges into the unrounded weights instead."
        )
    return f"the adapter merged into the original weights of {name}, though it was trained on their {bits} form."
