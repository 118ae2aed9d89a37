"""`lexp report`: write one HTML page that compares results."""

import argparse
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from lexp.cli.output import invocation, say, write_output
from lexp.cli.selection import add_selection, selected_runs
from lexp.report.answer import answer, best_within, recommendation
from lexp.report.commands import Invocation
from lexp.report.comparison import Comparison, damage_warnings
from lexp.report.page import render_page
from lexp.spec.groups import Bytes
from lexp.utils.errors import InputError


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="lexp report", description="Write one HTML page that compares results.")
    add_selection(parser)
    parser.add_argument("--out", type=Path, default=Path("report.html"), metavar="FILE")
    parser.add_argument("--memory-limit", metavar="SIZE", help="recommend a cell within this, such as 12GiB")
    options = parser.parse_intermixed_args(arguments)
    try:
        limit = TypeAdapter[int | None](Bytes | None).validate_python(options.memory_limit)
    except ValidationError:
        raise InputError(f"--memory-limit {options.memory_limit} should be a size, such as 12GiB.") from None

    runs, unreadable = selected_runs(options)
    comparison, started = Comparison(runs, damage_warnings(runs, unreadable), unreadable), Invocation(invocation())
    write_output(options.out, render_page(comparison, limit, started))
    within = [best_within(comparison, limit)] if limit else []
    warnings = [f"Warning: {warning}" for warning in comparison.warnings]
    lines = [*answer(comparison, started), *within, *warnings, *recommendation(comparison, started, limit)]
    say(*lines, f"Wrote {options.out}")
    return 0
