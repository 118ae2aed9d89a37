"""`lexp caption CELL IMAGE...`: describe images with a trained image-to-text model."""

import argparse
from pathlib import Path

from lexp.cli.selection import CELL_HELP, add_output_dir, cell_path
from lexp.inference.find import finished_cell
from lexp.inference.saved import saved_cell
from lexp.models.fetch import fetch_encoder, fetch_model
from lexp.models.vision.decode import ImageError, open_image
from lexp.models.vision.saved import saved_vision
from lexp.spec import keys
from lexp.spec.groups import ModelSpec
from lexp.utils.errors import InputError
from lexp.utils.printable import printable


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="lexp caption", description="Describe images with a trained model.")
    parser.add_argument("cell", metavar="CELL", help=f"{CELL_HELP}, or a folder that lexp merge wrote")
    parser.add_argument("images", type=Path, nargs="+", metavar="IMAGE")
    parser.add_argument("--prompt", help="the text that follows the image; by default the one used in training")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="by default twice the longest trained answer")
    add_output_dir(parser)
    options = parser.parse_intermixed_args(arguments)
    options.cell = cell_path(options.cell, options.output_dir)
    cell, result = (None, None) if (options.cell / "config.json").is_file() else finished_cell(options.cell)
    folder = cell.weights if cell else options.cell
    if (saved := saved_vision(folder)) is None:
        raise InputError(f"{options.cell} was not trained on images.")
    if options.prompt is None and saved.prompt is None and saved.question is None:
        raise InputError(f"{options.cell} was trained with a different prompt for each image. Give --prompt.")
    if options.max_new_tokens is not None and options.max_new_tokens < 1:
        raise InputError("--max-new-tokens should be at least 1.")
    for path in options.images:
        try:
            open_image(path)
        except ImageError as problem:
            raise InputError(f"{path} {problem}.") from None
    vision = saved.vision.model_copy(update={"revision": saved.encoder_revision})
    encoder = fetch_encoder(vision, True, folder) if vision.is_on else None

    from lexp.inference.captioner import Captioner, ProcessorCaptioner
    from lexp.inference.load import load_as_trained, load_full_model, quiet_libraries

    with quiet_libraries():
        spec = keys.validate(result.spec) if result else None
        is_trusted = bool(spec and spec.model.trust_remote_code)
        if cell and result and cell.adapter_config.exists():
            loaded = load_as_trained(saved_cell(cell, result))
        else:
            own = ModelSpec(id=str(folder), trust_remote_code=is_trusted)
            loaded = load_full_model(own, fetch_model(own).model_copy(update={"takes_images": encoder is None}))
        captioner = (
            Captioner(loaded, folder, saved, encoder, is_trusted)
            if encoder
            else ProcessorCaptioner(loaded, folder, saved, is_trusted)
        )
        for path in options.images:
            caption = captioner.caption(open_image(path), options.prompt, options.max_new_tokens)
            print(printable(f"{path}: {caption}" if len(options.images) > 1 else caption, keep="\t\n"), flush=True)
    return 0
