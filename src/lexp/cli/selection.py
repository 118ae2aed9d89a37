"""The arguments and settings that name a cell, or select several."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from lexp.cli.output import remark
from lexp.cli.overrides import to_text
from lexp.results.labels import short_path
from lexp.spec.schema import Request
from lexp.sweep.lookup import find_cell, is_hub_id
from lexp.utils.locations import DEFAULT_OUTPUT_DIR, user_path

CELL_HELP = "a cell's folder, the start of its id, best (of the latest sweep) or NAME/best"


def add_output_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output-dir",
        type=Path,
        default=DEFAULT_OUTPUT_DIR,
        metavar="DIR",
        help="where the cells are; multirun by default",
    )


def cell_path(text: str, output_dir: Path) -> Path:
    """Resolve a CELL argument, and say on standard error which cell a short name stands for."""
    found = find_cell(text, output_dir)
    if found.remark:
        remark(found.remark)
    return found.path


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", type=Path, default=[DEFAULT_OUTPUT_DIR], metavar="PATH", help="folders, or CELLs"
    )
    parser.add_argument("--name", help="only the cells of sweeps with this name")
    parser.add_argument("--sweep", metavar="ID", help="only one sweep's cells: the start of its id, or latest")
    parser.add_argument("--source", help="only the imports of one format, such as peft, or lexp's own: lexp")


def selected_paths(options: argparse.Namespace) -> list[Path]:
    return [cell_path(str(path), DEFAULT_OUTPUT_DIR) for path in options.paths]


class NamedCells:
    """Replace a cell's short name in a command's settings by its folder. Each name is resolved once."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._paths: dict[tuple[str, Path], Path | None] = {}

    def resolve(self, request: Request) -> Request:
        spec, model = request.spec, request.spec.model
        named = {"continue_from": spec.continue_from, "model.adapter": model.adapter, "model.id": model.id}
        found = {}
        for key, text in named.items():
            if text and (path := self._path(key, text, user_path(spec.output_dir))):
                found[key] = short_path(path)
        if not found:
            return request
        named |= found
        is_named_by_id = "model.id" in found and model.name == Path(str(model.id)).name
        name = Path(found["model.id"]).name if is_named_by_id else model.name
        model = model.model_copy(update={"adapter": named["model.adapter"], "id": named["model.id"], "name": name})
        overrides = [
            f"{key}={to_text(found[key])}" if (key := override.partition("=")[0]) in found else override
            for override in request.overrides
        ]
        spec = spec.model_copy(update={"model": model, "continue_from": named["continue_from"]})
        return request.model_copy(update={"spec": spec, "overrides": overrides})

    def _path(self, key: str, text: str, output_dir: Path) -> Path | None:
        if (text, output_dir) not in self._paths:
            # A sweep that writes to a new folder may start from a cell in the usual one.
            where = output_dir if output_dir.is_dir() or not DEFAULT_OUTPUT_DIR.is_dir() else DEFAULT_OUTPUT_DIR
            is_on_hub = key != "continue_from" and is_hub_id(text, where)
            found = None if is_on_hub else find_cell(text, where, self._command)
            if found and found.remark:
                remark(found.remark)
            self._paths[text, output_dir] = found.path if found and found.remark else None
        return self._paths[text, output_dir]
