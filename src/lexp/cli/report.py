"""`lexp report`: write one HTML page that compares results."""

import argparse
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from rich.console import Console

from lexp.cli.output import invocation, say, write_output
from lexp.cli.selection import add_selection, selected_paths
from lexp.report.answer import answer, further_warnings, recommendation
from lexp.report.commands import Invocation
from lexp.report.page import render_page
from lexp.report.render import print_table
from lexp.spec.groups import Bytes
from lexp.sweep.stored_runs import load_comparison
from lexp.utils.errors import InputError


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="lexp report", description="Write one HTML page that compares results.")
    add_selection(parser)
    parser.add_argument("--out", type=Path, default=Path("report.html"), metavar="FILE")
    parser.add_argument("--memory-limit", metavar="SIZE", help="answer for the cells that fit in this, such as 12GiB")
    options = parser.parse_intermixed_args(arguments)
    try:
        limit = TypeAdapter[int | None](Bytes | None).validate_python(options.memory_limit)
    except ValidationError:
        raise InputError(f"--memory-limit {options.memory_limit} should be a size, such as 12GiB.") from None

    comparison = load_comparison(selected_paths(options), options.name, options.sweep, options.source)
    started = Invocation(invocation(), selection=_selection(options, parser.get_default("paths")))
    write_output(options.out, render_page(comparison, limit, started, options.out.parent))
    warnings = [f"Warning: {warning}" for warning in further_warnings(comparison)]
    if limit or not any(entry.ok for entry in comparison.entries):  # The answer refers to the table.
        print_table(comparison, Console(), limit)
        say("")
        warnings = []
    lines = [*answer(comparison, started, limit), *warnings, *recommendation(comparison, started, limit)]
    say(*lines, f"Wrote {options.out}")
    return 0


def _selection(options: argparse.Namespace, default_paths: list[Path]) -> list[str]:
    """The arguments that chose the results, but for `--source`."""
    paths = [] if options.paths == default_paths else list(map(str, options.paths))
    return paths + [f"--{name}={value}" for name in ("name", "sweep") if (value := getattr(options, name))]
