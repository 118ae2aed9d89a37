"""`lexp sync`: deliver to MLflow whatever results it lacks."""

import argparse
from contextlib import closing
from pathlib import Path

from lexp.spec.errors import InputError
from lexp.spec.secrets import redact
from lexp.sweep.backlog import deliver_backlog
from lexp.tracking.forwarder import Forwarder


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="lexp sync", description="Deliver to MLflow whatever results it lacks.")
    parser.add_argument("paths", nargs="*", type=Path, default=[Path("multirun")], metavar="PATH")
    paths = parser.parse_args(arguments).paths
    for path in paths:
        if not path.is_dir():
            raise InputError(f"{path}: no such folder. Name the folder that holds the results.")
    with closing(Forwarder()) as forwarder:
        delivered = sum(deliver_backlog(path.absolute(), forwarder, check_all=True) for path in paths)
    print(f"MLflow at {redact(forwarder.uri)} has {delivered} of {delivered + len(forwarder.undelivered)} results.")
    if forwarder.undelivered:
        print(f"The rest stay in their folders. {forwarder.problem}")
    return 1 if forwarder.undelivered else 0
