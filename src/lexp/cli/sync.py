"""`lexp sync`: deliver to MLflow whatever results it lacks."""

import argparse
from contextlib import closing
from pathlib import Path

from lexp.cli.output import deleted_experiments, remark, say
from lexp.results.damage import left_out
from lexp.results.finding import scan_cells
from lexp.sweep.backlog import deliver_backlog
from lexp.tracking.forwarder import Forwarder
from lexp.utils.errors import InputError
from lexp.utils.locations import DEFAULT_OUTPUT_DIR


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="lexp sync", description="Deliver to MLflow whatever results it lacks.")
    parser.add_argument("paths", nargs="*", type=Path, default=[DEFAULT_OUTPUT_DIR], metavar="PATH")
    paths = parser.parse_args(arguments).paths
    for path in paths:
        if not path.is_dir():
            raise InputError(f"{path}: no such folder. Name the folder that holds the results.")
    with closing(Forwarder(remark)) as forwarder:
        delivered = sum(deliver_backlog(path.absolute(), forwarder, check_all=True) for path in paths)
    say(f"MLflow at {forwarder.uri} has {delivered} of {delivered + len(forwarder.undelivered)} results.")
    for line in deleted_experiments(forwarder):
        say(line)
    if forwarder.undelivered:
        say(f"The rest stay in their folders. {forwarder.problem}")
    _, damaged = scan_cells(paths)
    for folder in damaged:
        say(f"Warning: {left_out(folder)}")
    return 1 if forwarder.undelivered else 0
