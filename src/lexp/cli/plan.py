"""`lexp plan`: predict each cell's memory, FLOPs and time, with no weights and no GPU."""

import argparse
import json
from contextlib import nullcontext

from rich.console import Console

from lexp.cli.compose import add_config_flags, composing
from lexp.display.display import Display
from lexp.plan.planner import Planner, print_plan
from lexp.runtime.workers import Workers


def main(arguments: list[str], workers: Workers | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lexp plan", description="Predict a run or a sweep, and train nothing.")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings, after any FILE.yaml")
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    parser.add_argument("--json", action="store_true", help="print a JSON list in place of the table")
    add_config_flags(parser)
    options = parser.parse_intermixed_args(arguments)
    with composing(options.overrides, options.config_dir, options.config_name) as composer:
        composer.require_multirun(options.multirun)
        requests = composer.listed_requests()
    with nullcontext(workers) if workers else Workers() as running, Display(Console(stderr=True)) as display:
        rows = Planner(running, display).rows(requests)
    if options.json:
        print(json.dumps([row.as_json() for row in rows], indent=2))
    else:
        print_plan(rows, Console())
    return 0
