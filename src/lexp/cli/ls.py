"""`lexp ls`: list the sweeps, or one sweep's cells."""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

from rich.console import Console

from lexp.cli.output import invocation, say
from lexp.cli.selection import add_output_dir
from lexp.report.console import new_table, plain, print_whole
from lexp.report.measures import MEMORY, SPEED, measure_of
from lexp.results.labels import distinguishing, label, short_path, title_of, typed_settings
from lexp.results.ranking import criterion_of, metrics_at
from lexp.results.record import Result
from lexp.results.units import iso_date, show_date
from lexp.spec.keys import is_housekeeping
from lexp.sweep.catalog import StoredSweep, find_sweep, list_sweeps, select_sweeps, state_of
from lexp.sweep.lookup import comparison_of
from lexp.utils.printable import shell_command

_Row = dict[str, Any]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="lexp ls", description="List the sweeps, or one sweep's cells.")
    parser.add_argument("sweep", nargs="?", metavar="SWEEP", help="the start of a sweep's id, its name, or latest")
    parser.add_argument("--name", help="only the sweeps with this name")
    add_output_dir(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON list in place of the table")
    options = parser.parse_args(arguments)
    root, wanted = options.output_dir, options.sweep
    if wanted and Path(wanted).is_dir() and list_sweeps([Path(wanted)]):
        root, wanted = Path(wanted), None
    is_new = root == parser.get_default("output_dir") and not root.exists()
    sweeps = select_sweeps([] if is_new else [root], options.name)
    chosen = find_sweep(sweeps, wanted) if wanted is not None else None
    rows = _cell_rows(chosen) if chosen else list(map(_sweep_row, sweeps))
    if options.json:
        print(json.dumps(rows, indent=2))
    elif chosen:
        _print_cells(chosen, rows)
    elif rows:
        _print_sweeps(sweeps, rows)
    else:
        say(f"There are no sweeps in {root}.")
    return 0


def _records(sweep: StoredSweep) -> dict[str, Result | None]:
    """Each cell's result, or the draft of one that has not finished."""
    folders = sweep.folders
    found = {cell: sweep.results.get(folder) or folder.record() for cell, folder in folders.items()}
    return {cell: found.get(cell) for cell in sweep.record.cells}


def _sweep_row(sweep: StoredSweep) -> _Row:
    record, comparison = sweep.record, comparison_of(sweep)
    top = comparison.ranking[0] if comparison and comparison.ranking else None
    return {
        "id": record.id,
        "name": ", ".join(record.names),
        "date": iso_date(record.last_run_at),
        "has_ended": record.has_ended,
        "cells": Counter(state_of(sweep.folders.get(cell), each) for cell, each in _records(sweep).items()),
        "best": top.label if top else None,
        "best_folder": str(top.runs[0].folder.path) if top else None,
        "metric": comparison.quality if comparison and top else None,
        "value": top.value(comparison.quality) if comparison and top else None,
        "arguments": record.arguments,
        "source": sweep.source,
    }


def _print_sweeps(sweeps: list[StoredSweep], rows: list[_Row]) -> None:
    table = new_table(["sweep", "name", "last run", "cells", "best", "quality"], [])
    for sweep, row in zip(sweeps, rows, strict=True):
        counts = [f"{count} {state}" for state, count in row["cells"].items()]
        measure = measure_of(row["metric"]) if row["metric"] else None
        quality = f"{measure.title.removesuffix(' after')} {measure.show(row['value'])}" if measure else "-"
        best = (row["best"] or "-") + " (so far)" * bool(row["best"] and not row["has_ended"])
        texts = row["id"], row["name"], show_date(sweep.record.last_run_at), ", ".join(counts), best, quality
        table.add_row(*map(plain, texts))
    print_whole(table, Console())
    say("", f"The latest is last. For one sweep's cells and its command: {invocation()} ls {rows[-1]['id']}")


def _cell_rows(sweep: StoredSweep) -> list[_Row]:
    """The ranked cells, best first, and then the rest in the sweep's order."""
    comparison, members = comparison_of(sweep), sweep.record.cells
    verdicts = {run.folder: v for entry, v in comparison.verdicts.items() for run in entry.runs} if comparison else {}
    ranked = [run.folder for entry in comparison.ranking for run in entry.runs] if comparison else []
    best = ranked[0] if ranked else None
    records = _records(sweep)
    typed = []
    for cell, member in members.items():
        shown = [each for each in member.overrides if not is_housekeeping(each)]
        settings = (record.spec if (record := records[cell]) else {}) | member.settings
        typed.append(typed_settings(shown, settings.get("label")))
    rows = []
    for (cell, record), own in zip(records.items(), distinguishing(typed), strict=True):
        folder = sweep.folders.get(cell)
        rows.append(
            {
                "id": record.cell if record else cell,
                "label": label(own) or (title_of(record) if record and record.spec else ""),
                "status": state_of(folder, record),
                "verdict": verdicts.get(folder) if folder else None,
                "is_best": folder is not None and folder == best,
                "stopped_at_step": record.stop.step if record and record.stop else None,
                "metrics": _headline_metrics(record) if record and record.spec else {},
                "folder": str(folder.path) if folder else None,
            }
        )
    places = {str(folder.path): place for place, folder in enumerate(ranked)}
    return sorted(rows, key=lambda row: places.get(row["folder"], len(places)))


def _headline_metrics(record: Result) -> dict[str, float | None]:
    """For a cell that a search stopped, they are those at its last step."""
    measured = record.metrics | (metrics_at(record.stop) | record.stop.model_dump() if record.stop else {})
    names = criterion_of(record).metric, "accuracy", SPEED, MEMORY
    return {name: measured.get(name) for name in names} if record.status in ("ok", "pruned") else {}


def _print_cells(sweep: StoredSweep, rows: list[_Row]) -> None:
    record = sweep.record
    say(f"Sweep {record.id} ({', '.join(record.names)}), last run {show_date(record.last_run_at)}")
    if record.arguments:
        several = ["-m"] * (len(rows) > 1)
        say(f"  {invocation()} {shell_command([*several, *record.arguments])}")
    measured = dict.fromkeys(name for row in rows for name, value in row["metrics"].items() if value is not None)
    names = sorted(measured, key=(SPEED, MEMORY).__contains__)
    table = new_table(["", "id", "cell", "status", "verdict"], [measure_of(name).title for name in names])
    for row in rows:
        status = row["status"] + (f" at step {row['stopped_at_step']}" if row["stopped_at_step"] else "")
        values = [
            "-" if (value := row["metrics"].get(name)) is None else measure_of(name).show(value) for name in names
        ]
        texts = "*" * row["is_best"], row["id"][:8], row["label"], status, row["verdict"] or ""
        table.add_row(*map(plain, (*texts, *values)), style="bold" if row["is_best"] else "")
    print_whole(table, Console())
    where = short_path(next(iter(sweep.folders.values())).path.parent)
    star = f"* is {record.id}/best. " * any(row["is_best"] for row in rows)
    say("", f"{star}The cells are in {where}. For more on one: {invocation()} show ID")
