"""`lexp clean`: show the disk space that could be freed, and free it when told. Results always stay."""

import argparse
import json
from pathlib import Path

from rich.console import Console

from lexp.cli.output import invocation, say
from lexp.cli.selection import add_selection, selected_paths
from lexp.report.console import new_table, plain, print_whole
from lexp.results.finding import find_cells
from lexp.results.labels import short_path
from lexp.results.units import show_bytes
from lexp.sweep.catalog import select_sweeps
from lexp.sweep.cleaning import KINDS, Spare, delete, find_spare, freed_bytes
from lexp.utils.errors import InputError, suggestion
from lexp.utils.locations import DEFAULT_OUTPUT_DIR
from lexp.utils.printable import shell_command


def main(arguments: list[str]) -> int:
    about = "Show the disk space that could be freed. Nothing is deleted without --delete, and results always stay."
    parser = argparse.ArgumentParser(prog="lexp clean", description=about)
    add_selection(parser)
    parser.add_argument("--delete", metavar="KIND,...", help=f"delete these: {', '.join(KINDS)}")
    parser.add_argument("--json", action="store_true", help="print a JSON list of every path")
    options = parser.parse_intermixed_args(arguments)
    kinds = [] if options.delete is None else options.delete.split(",")
    for kind in kinds:
        if kind not in KINDS:
            raise InputError(f"--delete takes {', '.join(KINDS)}, and not '{kind}'.{suggestion(kind, KINDS)}")

    found = [spare for spare in _find(options) if spare.kind in (kinds or KINDS)]
    if options.json:
        rows = [{"kind": each.kind, "path": str(each.path), "bytes": freed_bytes([each.path])} for each in found]
        rows = [row | {"deleted": bool(kinds) and delete(spare)} for row, spare in zip(rows, found, strict=True)]
        print(json.dumps(rows, indent=2))
        return 0
    sizes = {kind: freed_bytes(each.path for each in found if each.kind == kind) for kind in kinds or KINDS}
    if kinds:
        left = [spare.path for spare in found if not delete(spare)]
        say(f"Freed {show_bytes(sum(sizes.values()) - freed_bytes(left))}. Every result is still there.")
        for path in left:
            say(f"Left {short_path(path)}, since a sweep is using its cell.")
    else:
        _print_offer(found, sizes, arguments)
    return 0


def _find(options: argparse.Namespace) -> list[Spare]:
    paths = [path.resolve() for path in selected_paths(options)]
    if missing := [path for path in paths if not path.is_dir()]:
        raise InputError(f"{short_path(missing[0])}: no such folder. Name the folder that holds the results.")
    filters = options.name, options.sweep, options.source
    if is_filtered := any(each is not None for each in filters):
        cells = [folder for sweep in select_sweeps(paths, *filters) for folder in sweep.folders.values()]
    else:
        cells = [cell for path in paths for cell in find_cells(path)]
    # Other sweeps may have a selected cell as their winner, or start from it.
    projects = {*(cell.path.parent for cell in cells), *filter(Path.is_dir, [DEFAULT_OUTPUT_DIR.resolve()])}
    is_whole = not is_filtered and not any(cell.path in paths for cell in cells)
    return find_spare(list(dict.fromkeys(cells)), sorted(projects), is_whole)


def _print_offer(found: list[Spare], sizes: dict[str, int], arguments: list[str]) -> None:
    if not (present := [kind for kind in KINDS if any(spare.kind == kind for spare in found)]):
        say("There is nothing to free.")
        return
    table = new_table(["kind", "what"], ["cells", "size"])
    for kind in present:
        cells = len({spare.cell for spare in found if spare.kind == kind and spare.cell})
        table.add_row(*map(plain, (kind, KINDS[kind], str(cells or "-"), show_bytes(sizes[kind]))))
    print_whole(table, Console())
    harmless = [kind for kind in present if kind in ("checkpoints", "reports")]
    command = shell_command(["clean", *arguments, "--delete", ",".join(harmless) or "KIND"])
    say("", "Nothing was deleted. --json lists every path. To delete, name the kinds:", f"  {invocation()} {command}")
