"""`lexp show CELL`: a cell's settings, metrics, notes and answers, and the command that repeats it."""

import argparse
import json
from typing import Any

from lexp.cli.output import invocation, say
from lexp.cli.selection import CELL_HELP, add_output_dir, cell_path
from lexp.report.measures import MEASURES, is_foreign, measure_of
from lexp.results import lines
from lexp.results.damage import damaged_files, refuse_damaged_result
from lexp.results.folder import CellFolder
from lexp.results.labels import short_path, title_of
from lexp.results.metrics import set_of, source_of
from lexp.results.ranking import criterion_of
from lexp.results.record import Result
from lexp.results.sweeps import read_sweeps
from lexp.results.units import iso_date, show_date, show_number
from lexp.spec import keys
from lexp.sweep.catalog import state_of
from lexp.utils.errors import InputError
from lexp.utils.printable import shell_command

_ALWAYS_SHOWN = ("lr", "batch", "global_batch", "seq_len", "schedule", "seed", "lora.rank")
_OF_THE_OPTION = ("task.", "method.", "optimizer.", "precision.", "strategy.")
_ANSWER_LENGTH = 300


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="lexp show", description="Show one cell.")
    parser.add_argument("cell", nargs="?", default="best", metavar="CELL", help=CELL_HELP)
    parser.add_argument("--answers", type=int, default=2, metavar="N", help="how many right and wrong ones to show")
    add_output_dir(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON list, with every setting and whole answers")
    options = parser.parse_args(arguments)
    if options.answers < 0:
        raise InputError("--answers should be 0 or more.")
    folder = CellFolder.holding(cell_path(options.cell, options.output_dir).resolve())
    refuse_damaged_result(folder)
    if (record := folder.record()) is None:
        raise InputError(f"{options.cell} is not a cell. Give {CELL_HELP}. lexp ls lists them.")
    about = _describe(folder, record, options.answers)
    if options.json:
        print(json.dumps([about], indent=2))
    else:
        say(*_heading(about, folder, record), *_sections(about, record))
    return 0


def _describe(folder: CellFolder, record: Result, count: int) -> dict[str, Any]:
    damaged = damaged_files(folder, record, lines.read(folder.steps_file))
    answers = lines.read(folder.predictions_file)
    answers = [answer for answer in answers if answer["split"] != "validation"] or answers
    has_config = folder.config_file.exists() and not record.source
    repeat = [short_path(folder.config_file), *["rerun=true"] * (record.status == "ok")]
    return {
        "id": record.cell,
        "label": title_of(record),
        "name": record.spec["name"],
        "status": state_of(folder, record),
        "error": record.error,
        "folder": str(folder.path),
        "sweeps": [sweep.id for sweep in read_sweeps(folder.path.parent) if record.cell in sweep.cells],
        "date": iso_date(record.started_at) if record.started_at else None,
        "overrides": record.overrides,
        "settings": keys.flat_settings(record.spec),
        "metrics": record.metrics,
        "notes": [*record.notes, *(f"{short_path(file)} is damaged." for file in damaged)],
        "right": [answer for answer in answers if answer["score"] >= 1][:count],
        "wrong": [answer for answer in answers if answer["score"] < 1][:count],
        "command": f"{invocation()} {shell_command(repeat)}" if has_config else None,
    }


def _heading(about: dict[str, Any], folder: CellFolder, record: Result) -> list[str]:
    stop, criterion, progress = record.stop, criterion_of(record), folder.progress()
    status = about["status"]
    if stop:
        status += (
            f" at step {stop.step} of {stop.steps}, with a {criterion.title} of {criterion.show(criterion.at(stop))}"
        )
    elif status == "running" and progress:
        status += f": {progress.description}"
    facts = {
        "status": status,
        "why": record.error,
        "folder": short_path(folder.path),
        "name": about["name"],
        "sweeps": ", ".join(about["sweeps"]),
        "imported from": record.source,
        "started": record.started_at and show_date(record.started_at),
        "device": record.environment.get("device"),
        "overrides": shell_command(record.overrides),
        "log": record.status == "failed" and folder.log_file.exists() and short_path(folder.log_file),
        "MLflow run": record.mlflow_run_id,
    }
    return [about["label"], *_aligned({name: str(fact) for name, fact in facts.items() if fact})]


def _sections(about: dict[str, Any], record: Result) -> list[str]:
    measured = {name: value for name, value in about["metrics"].items() if value is not None}
    sections = {
        "Settings": _aligned(_notable(about["settings"], record)),
        "Metrics": _aligned({name: _show_metric(name, value) for name, value in measured.items()}),
        "Notes": [f"  {note}" for note in about["notes"]],
        "Right answers": [line for answer in about["right"] for line in _answer(answer)][1:],
        "Wrong answers": [line for answer in about["wrong"] for line in _answer(answer)][1:],
        "To repeat it": [f"  {about['command']}"] if about["command"] else [],
    }
    return [line for title, body in sections.items() if body for line in ("", title, *body)]


def _notable(settings: dict[str, Any], record: Result) -> dict[str, str]:
    """The groups' options, the usual keys, and whatever was typed or differs from its default."""
    defaults, typed = keys.flatten(keys.defaults()), {override.partition("=")[0] for override in record.overrides}
    return {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in settings.items()
        if key in (*keys.GROUPS, *_ALWAYS_SHOWN, *typed)
        or record.source
        or (not key.startswith(_OF_THE_OPTION) and value != defaults.get(key))
    }


def _show_metric(name: str, value: float) -> str:
    """Format a metric as the tables do. One that they lack goes by its kin, or its unit."""
    kin = name.removesuffix("_before").removesuffix("_reference")
    if kin in MEASURES or source_of(name) or set_of(name) or is_foreign(name):
        return measure_of(kin if kin in MEASURES else name).show(value)
    by_unit = {"bytes": "memory_peak_bytes", "sec": "total_time_sec"}.get(name.rpartition("_")[2])
    return MEASURES[by_unit].show(value) if by_unit else show_number(value)


def _answer(answer: lines.Line) -> list[str]:
    def both_ends(text: str) -> str:
        return text if len(text) <= _ANSWER_LENGTH else f"{text[: _ANSWER_LENGTH // 2]}…{text[-_ANSWER_LENGTH // 2 :]}"

    texts = {"prompt": answer["prompt"], "expected": answer["reference"], "answered": answer["prediction"]}
    return ["", *_aligned({"set": answer["split"]} | {name: both_ends(str(text)) for name, text in texts.items()})]


def _aligned(values: dict[str, str]) -> list[str]:
    width = max(map(len, values), default=0)
    return [f"  {name:<{width}}  {text}" for name, text in values.items()]
