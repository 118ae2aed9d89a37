"""`lexp export`: the comparison table in another format."""

import argparse
from pathlib import Path

from lexp.cli.output import write_output
from lexp.report.comparison import Comparison
from lexp.report.entries import load_runs
from lexp.report.export import as_csv, as_markdown

_FORMATS = {"csv": as_csv, "markdown": as_markdown}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="lexp export", description="Write the comparison table in another format.")
    parser.add_argument("paths", nargs="*", type=Path, default=[Path("multirun")], metavar="PATH")
    parser.add_argument("--format", choices=_FORMATS, required=True)
    parser.add_argument("--out", type=Path, metavar="FILE", help="by default, standard output")
    options = parser.parse_intermixed_args(arguments)
    text = _FORMATS[options.format](Comparison(load_runs(options.paths)))
    if options.out:
        write_output(options.out, text)
    else:
        print(text, end="")
    return 0
