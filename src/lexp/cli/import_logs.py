"""`lexp import`: read other tools' logs into results and MLflow."""

import argparse
import json
from contextlib import closing
from pathlib import Path

from rich.console import Console

from lexp.cli.output import deleted_experiments, remark
from lexp.interop.formats import FORMATS
from lexp.interop.importing import find_stored, identity, read_paths, store
from lexp.report.comparison import Comparison
from lexp.report.entries import Run
from lexp.report.render import print_table
from lexp.results.folder import cell_lock
from lexp.sweep.backlog import deliver_backlog
from lexp.tracking.forwarder import Forwarder
from lexp.utils.errors import InputError
from lexp.utils.locations import DEFAULT_OUTPUT_DIR


def main(arguments: list[str]) -> int:
    about = f"Read other tools' logs into results and MLflow. The formats are {', '.join(FORMATS)}."
    parser = argparse.ArgumentParser(prog="lexp import", description=about)
    parser.add_argument("paths", nargs="+", type=Path, metavar="FILE", help="files, or folders of them")
    parser.add_argument("--json", action="store_true", help="print the results as one JSON list")
    parser.add_argument("--name", default="lexp", help="the MLflow experiment (default: lexp)")
    parser.add_argument("--output-dir", type=Path, default=DEFAULT_OUTPUT_DIR, metavar="FOLDER")
    options = parser.parse_intermixed_args(arguments)
    if not options.name:
        raise InputError("--name should not be empty.")
    output_dir = options.output_dir.absolute()

    folders, new = {}, 0
    for run in read_paths(options.paths, remark):
        with cell_lock(output_dir, key := identity(run)):
            stored = find_stored(key, output_dir)
            folders[key] = stored or store(run, key, output_dir, options.name)
            new += stored is None
    with closing(Forwarder(remark)) as forwarder:
        if any(result.spec["name"] == options.name for each in folders.values() if (result := each.result())):
            forwarder.start_anew(options.name)
        for folder in folders.values():
            deliver_backlog(folder.path, forwarder, check_all=True)

    runs = [Run(folder, result) for folder in folders.values() if (result := folder.result())]
    if options.json:
        print(json.dumps([run.result.model_dump(mode="json") | {"folder": str(run.folder.path)} for run in runs]))
    else:
        print_table(Comparison(runs), Console())
    remark(f"Imported into {options.output_dir}: {new} new, {len(folders) - new} already there.")
    for line in deleted_experiments(forwarder):
        remark(line)
    if forwarder.undelivered:
        remark(f"MLflow at {forwarder.uri} lacks some, which lexp sync delivers later. {forwarder.problem}")
    return 0
