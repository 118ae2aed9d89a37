"""`lexp merge CELL OUT`: merge a cell's adapter into a standalone Hugging Face model."""

import argparse
import shutil
from pathlib import Path

from lexp.cli.output import remark, say
from lexp.cli.selection import CELL_HELP, add_output_dir, cell_path
from lexp.inference.find import finished_cell
from lexp.inference.saved import form_of_cell, saved_cell
from lexp.inputs import PROMPT_FILE
from lexp.models.libraries import without_deepspeed
from lexp.models.prequantised import BNB_FORMATS, stored_format
from lexp.results import atomic
from lexp.results.folder import CellFolder
from lexp.results.record import Result
from lexp.spec import keys
from lexp.spec.schema import Spec
from lexp.utils.errors import InputError, one_line

_ADAPTER_FILES = ("adapter_*", "README.md")
_NOTABLE_LOSS_INCREASE = 0.005


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="lexp merge", description="Merge a cell's adapter into its base model.")
    parser.add_argument("cell", metavar="CELL", help=CELL_HELP)
    parser.add_argument("out", type=Path, metavar="OUT", help="a new folder for the model")
    parser.add_argument(
        "--base",
        choices=["dequantized", "original"],
        default="dequantized",
        help="for a quantised cell: the rounded weights that it trained on (the default), or the unrounded ones",
    )
    parser.add_argument("--fp32", action="store_true", help="merge in fp32, whatever precision the cell trained in")
    parser.add_argument("--no-eval", dest="evaluate", action="store_false", help="do not measure the held-out loss")
    add_output_dir(parser)
    options = parser.parse_args(arguments)
    cell, result = finished_cell(cell_path(options.cell, options.output_dir))
    spec, out = keys.validate(result.spec), options.out.absolute()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{options.out} exists and is not an empty folder. Name a new one.")
    out.parent.mkdir(parents=True, exist_ok=True)
    if not cell.adapter_config.exists():
        with atomic.replacing(out) as scratch:
            shutil.copytree(cell.weights, scratch)
            if not (scratch / "README.md").exists():
                _carry_card(cell, result, scratch, None)
        say(f"This cell trained the whole model, so there is nothing to merge. Copied it to {options.out}.")
        return 0

    saved = saved_cell(cell, result)
    stored = stored_format(spec.model, saved.files)
    if stored in BNB_FORMATS and options.base == "original":
        raise InputError(
            f"model.id={spec.model.id} is stored in {stored}, and has no unrounded weights. Leave out --base."
        )
    from lexp.inference.load import load_as_trained, merge_cell, quiet_libraries

    dtype = "fp32" if options.fp32 else spec.precision.dtype
    with quiet_libraries():
        merged = merge_cell(saved, dequantize=options.base == "dequantized", fp32=options.fp32)
        with atomic.replacing(out) as scratch:
            shutil.copytree(cell.weights, scratch, ignore=shutil.ignore_patterns(*_ADAPTER_FILES))
            with without_deepspeed():
                merged.model.save_pretrained(scratch)
            is_rounded = options.base == "dequantized" and spec.quantization != "none"
            _carry_card(cell, result, scratch, dtype + f", on dequantized {spec.quantization} weights" * is_rounded)
        say(f"Wrote {options.out}, in {dtype}: {_what_was_merged(spec, options.base, stored)}")
        if options.evaluate and cell.held_out_tokens.exists():
            after = merged.held_out_loss(cell.held_out_tokens)
            del merged  # Before the base may be loaded again.
            name, before = _recorded_loss(spec, result)
            if before is None:
                before = load_as_trained(saved).held_out_loss(cell.held_out_tokens)
            say(f"{name}: {before:.4f} as trained, {after:.4f} merged ({after - before:+.4f}).")
            if after > before * (1 + _NOTABLE_LOSS_INCREASE) and (advice := _advice(spec, options.base, dtype)):
                say(advice)
    return 0


def _carry_card(cell: CellFolder, result: Result, folder: Path, dtype: str | None) -> None:
    """Write the merged model's card and, for a cell of an earlier release, its prompt's form."""
    from lexp.train.card import CARD_FILE, merged_card

    try:
        if (form := form_of_cell(cell, keys.validate(result.spec))) and not (folder / PROMPT_FILE).exists():
            form.save(folder)
        earlier = (cell.weights / CARD_FILE).read_text(encoding="utf-8") if (cell.weights / CARD_FILE).exists() else ""
        (folder / CARD_FILE).write_text(merged_card(earlier, result, form, folder, dtype), encoding="utf-8")
    except Exception as error:  # The model is worth more than its card.
        remark(f"Warning: the model has no {CARD_FILE}. {one_line(error)}")


def _recorded_loss(spec: Spec, result: Result) -> tuple[str, float | None]:
    """Name the cross entropy that checks a merge, and give it if the cell recorded it. Other tasks' losses differ."""
    if spec.task.is_sft:
        return "Held-out loss", result.metrics["eval_loss"]
    if spec.task.has_preferences:
        return "Held-out loss of the chosen answers", result.metrics.get("chosen_loss")
    return "Held-out cross entropy", None


def _advice(spec: Spec, base: str, dtype: str) -> str | None:
    """Name the likely cause of a rise in loss. Another base changes far more than a merge's rounding does."""
    if base == "original" and spec.quantization != "none":
        return f"The adapter fits the {spec.quantization} weights that it was trained on. Leave out --base to use them."
    return None if dtype == "fp32" else f"Weights in {dtype} round small updates away. --fp32 keeps them."


def _what_was_merged(spec: Spec, base: str, stored: str | None) -> str:
    name, bits = spec.model.id if spec.model.pretrained else "the cell's random base", spec.quantization
    if stored:
        return f"the adapter merged into the dequantized {stored} weights of {name}."
    if bits == "none":
        return f"the adapter merged into {name}."
    if base == "dequantized":
        return (
            f"the adapter merged into the dequantized {bits} weights of {name}, which it was trained on. "
            "--base original merges into the unrounded weights instead."
        )
    return f"the adapter merged into the original weights of {name}, though it was trained on their {bits} form."
