"""`lexp ui`: serve MLflow's UI for this folder's runs, on loopback."""

import argparse
import os
from pathlib import Path

from lexp.cli.output import say
from lexp.cli.selection import add_output_dir
from lexp.results.sweeps import SweepRecord, read_sweeps
from lexp.sweep.catalog import find_sweep, list_sweeps
from lexp.tracking.store import DATABASE, connect, explaining, is_databricks, is_server, tracking_uri
from lexp.tracking.tags import sweep_filter
from lexp.tracking.ui import runs_page, saved_sweep_page, ui_command, with_runs
from lexp.utils.errors import InputError
from lexp.utils.printable import shell_command

_SWEEPS_SHOWN = 3


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="lexp ui", description="Open MLflow's UI on this folder's runs.")
    parser.add_argument("--port", type=int, default=5000)
    parser.add_argument("--sweep", metavar="ID", help="link to one sweep's runs: the start of its id, or latest")
    add_output_dir(parser)
    options, uri = parser.parse_args(arguments), tracking_uri()
    if not 0 < options.port < 2**16:
        raise InputError(f"--port {options.port} is no port. Give one from 1 to 65535.")
    sweeps = _chosen_sweep(options.sweep, options.output_dir) if options.sweep else _latest_sweeps(options.output_dir)
    if is_server(uri) or is_databricks(uri):
        say(f"The runs are on the server that MLFLOW_TRACKING_URI names: {uri}")
        for sweep in sweeps:
            say(f"  {_title(sweep)}", f"    search for {sweep_filter(sweep.id)}")
        return 0
    if not os.environ.get("MLFLOW_TRACKING_URI") and not Path(DATABASE).exists():
        raise InputError(f"There is no {DATABASE} in this folder. Run a sweep here first, or lexp sync.")
    address = f"http://127.0.0.1:{options.port}"
    with explaining(uri):
        client = connect(uri)
        links = [] if options.sweep else [f"  {each.name}: {address}{runs_page(each)}" for each in with_runs(client)]
        for sweep in sweeps:
            pages = [f"    {address}{saved_sweep_page(client, each, sweep.id)}" for each in with_runs(client, sweep.id)]
            links += [f"  {_title(sweep)}", *pages] if pages else []
    if options.sweep and not links:
        raise InputError(f"MLflow has no run of sweep {sweeps[0].id}. lexp sync delivers any that it lacks.")
    say(f"MLflow is starting at {address}. Ctrl-C stops it.", *links)
    # Its job runners are nine more processes, and viewing runs needs none of them.
    os.environ.setdefault("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    command = ui_command(uri, options.port)
    return os.execv(command[0], command)


def _latest_sweeps(output_dir: Path) -> list[SweepRecord]:
    return sorted(read_sweeps(output_dir), key=lambda sweep: -sweep.last_run_at)[:_SWEEPS_SHOWN]


def _chosen_sweep(wanted: str, output_dir: Path) -> list[SweepRecord]:
    sweep = find_sweep(list_sweeps([output_dir]), wanted).record
    if sweep.id not in {each.id for each in read_sweeps(output_dir)}:
        raise InputError(
            f"The cells of {sweep.id} were imported or are from an earlier release, so their runs name no sweep. "
            f"Leave out --sweep, and open the experiment '{sweep.names[0]}'."
        )
    return [sweep]


def _title(sweep: SweepRecord) -> str:
    return f"Sweep {sweep.id} alone ({shell_command(sweep.arguments) or 'the defaults'}):"
