"""`lexp export`: write results in another tool's format, or the comparison table as CSV or Markdown."""

import argparse
from pathlib import Path

from lexp.cli.output import remark, write_output
from lexp.cli.selection import add_selection, selected_paths
from lexp.interop.base import FinishedCell
from lexp.interop.exporting import export_files
from lexp.interop.formats import FORMATS
from lexp.report.comparison import Comparison, damage_warnings
from lexp.report.entries import Run
from lexp.report.render import as_csv, as_markdown
from lexp.results.labels import short_path
from lexp.sweep.stored_runs import load_runs
from lexp.utils.errors import InputError

_TABLES = {"csv": as_csv, "markdown": as_markdown}


def main(arguments: list[str]) -> int:
    about = "Write results in another tool's format, or their table as CSV or Markdown."
    parser = argparse.ArgumentParser(prog="lexp export", description=about)
    add_selection(parser)
    parser.add_argument("--format", choices=[*_TABLES, *FORMATS], required=True)
    parser.add_argument("--out", metavar="PATH", help="a file, or a folder for several; by default, standard output")
    options = parser.parse_intermixed_args(arguments)
    runs, unreadable = load_runs(selected_paths(options), options.name, options.sweep, options.source)
    damage = damage_warnings(runs, unreadable)
    for warning in damage:
        remark(f"Warning: {warning}")
    if options.format in _TABLES:
        _write(_TABLES[options.format](Comparison(runs, damage, unreadable)), options.out)
        return 0
    files = export_files(FORMATS[options.format], _undamaged(runs), remark)
    names_a_folder = options.out and (options.out.endswith("/") or Path(options.out).is_dir())
    if len(files) == 1 and not names_a_folder:
        _write(files.popitem()[1], options.out)
        return 0
    if not options.out or Path(options.out).is_file():
        raise InputError(f"{options.format} has a file for each of these {len(files)} cells. Name a folder with --out.")
    for name, text in files.items():
        write_output(Path(options.out, name), text)
        remark(f"Wrote {Path(options.out, name)}")
    return 0


def _undamaged(runs: list[Run]) -> list[FinishedCell]:
    """Leave out damaged cells: other tools' formats hold totals over the steps, and have no place for a warning."""
    for run in runs:
        if run.damaged_files:
            remark(f"Left out {short_path(run.folder.path)}: it has a damaged file.")
    return [FinishedCell(run.folder, run.result) for run in runs if not run.damaged_files]


def _write(text: str, out: str | None) -> None:
    if out:
        write_output(Path(out), text)
    else:
        print(text, end="")
