"""Describe the page's rows: their figures, what the filter matches, and where their cells are."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lexp.report.commands import Invocation, config_command, show_command, training_command
from lexp.report.comparison import Comparison
from lexp.report.entries import Entry, Run
from lexp.report.failures import failures
from lexp.report.measures import LIMITED, MEASURES, SPEED, is_foreign, is_share, measure_of, show, show_gap
from lexp.report.page_plots import comparable_measures, curves, default_axes, lr_curve, memory_split, plotted, rounded
from lexp.report.recommendation import choices
from lexp.report.render import csv_records
from lexp.report.side_tables import SideTable, class_tables, side_tables
from lexp.report.statistics import Estimate
from lexp.report.table import F1_VERDICT, TableRow, build_table, lr_caption
from lexp.results.labels import short_path
from lexp.results.metrics import EVAL_LOSS_SERIES, set_of, source_of
from lexp.spec.groups import DataSpec
from lexp.utils.printable import printable

_MAX_CURVE_POINTS, _MAX_TOTAL_POINTS = 200, 40_000


def _kind(run: Run) -> tuple[object, ...]:
    """All that a command takes from another run. One of each kind will do, where all would take quadratic time."""
    return run.result.lr_auto and run.setting_key, run.typed.get("experiment"), *run.typed


def page_data(comparison: Comparison, invocation: Invocation, page_dir: Path | None) -> dict[str, Any]:
    """All that the page shows below its headline."""
    table, (header, *records) = build_table(comparison, every_lr=True), csv_records(comparison)
    untrained = zip(comparison.untrained, records, strict=False)
    numbers = {entry: number for number, entry in enumerate(comparison.entries)}
    points = min(_MAX_CURVE_POINTS, max(20, _MAX_TOTAL_POINTS // len(comparison.entries)))
    ways = {choice.row: choice for choice in choices(comparison)}
    places = {entry: place for place, entry in enumerate(ways)}
    swept = [setting for setting in comparison.settings if setting.is_searched or len(setting.points) > 1]
    charted = {entry: number for number, setting in enumerate(swept) for entry in setting.entries}
    failed = set(failures(comparison))
    siblings = list({_kind(run): run for run in comparison.runs}.values())

    def cell(run: Run, entry: Entry) -> dict[str, Any]:
        command = None
        if not run.result.source:
            trained = ways[entry].trained.runs[0] if entry.only_timed and entry in ways else run
            command = training_command(run, trained, siblings, invocation) or config_command(run, invocation)
        return {
            "id": run.result.cell,
            "seed": run.seed,
            "folder": printable(short_path(run.folder.path)),
            "link": _link(run.folder.path, page_dir),
            "show": show_command(run, invocation),
            "command": command,
        }

    def described(row: TableRow) -> dict[str, Any]:
        texts = {"texts": row.texts, "numbers": row.numbers}
        if (entry := row.entry) is None:
            baseline, record = next(untrained)
            return texts | {
                "label": baseline.label,
                "untrained": True,
                "fields": {"label": [baseline.label]},
                "values": _values(baseline.estimates, comparison.quality),
                "csv": record,
            }
        return texts | {
            "entry": numbers[entry],
            "label": entry.label,
            "ok": entry.ok,
            "failed": entry in failed,
            "status": entry.status,
            "source": entry.source,
            "setting": charted.get(entry),
            "stop": entry.stop and [entry.stop.step, plotted(entry, entry.criterion.at(entry.stop))],
            "meanings": {"loss": entry.runs[0].task_key, EVAL_LOSS_SERIES: entry.loss_key},
            "settings": entry.settings,
            "fields": _fields(comparison, entry),
            "method": entry.method,
            "verdict": comparison.verdicts.get(entry),
            "gaps": _gaps(comparison, entry),
            "place": places.get(entry),
            "held": entry.held,
            "notes": entry.notes,
            "cells": [cell(run, entry) for run in entry.runs],
            "values": _values(entry.estimates, comparison.quality),
            "curves": curves(entry, points),
            "split": memory_split(entry),
            "csv": records[len(comparison.untrained) + numbers[entry]],
        }

    def side(table: SideTable) -> dict[str, Any]:
        rows = [{"row": row_of.get(row.entry), "texts": row.texts, "numbers": row.numbers} for row in table.rows]
        headings = {"texts": table.text_headings, "numbers": table.number_headings}
        return {"title": table.title, "headings": headings, "rows": rows, "caption": table.caption}

    row_of: dict[Entry | None, int] = {row.entry: number for number, row in enumerate(table.rows) if row.entry}
    measures = comparable_measures(comparison)
    return {
        "measures": {name: {"title": m.title, "better": m.better, "unit": m.unit} for name, m in measures.items()},
        "heldMetric": LIMITED,
        "axes": default_axes(comparison, measures),
        "columns": {
            "texts": table.text_headings,
            "numbers": table.number_headings,
            "metrics": table.metrics,
            "settings": list(comparison.entries[0].settings),
            "leading": [comparison.quality, SPEED, LIMITED],
        },
        "rows": [described(row) for row in table.rows],
        "rates": {"settings": list(map(lr_curve, swept)), "caption": lr_caption(comparison)},
        "sides": [*map(side, [*side_tables(comparison), *class_tables(comparison)])],
        "legend": table.legend,
        "setup": _setup(comparison.runs),
        "csvHeader": header,
    }


def _link(folder: Path, page_dir: Path | None) -> str:
    """The folder's URL, relative to the page. A sweep's own page lies in a folder beside its cells."""
    path = os.path.relpath(folder.resolve(), page_dir.resolve()) if page_dir else f"../{folder.name}"
    return quote(os.fsencode(path)) + "/"


def _fields(comparison: Comparison, entry: Entry) -> dict[str, list[str]]:
    """Map each key that the filter knows to the row's values of it."""
    run = entry.runs[0]
    own = {key: value for key, value in (run.typed | entry.settings).items() if value}
    own |= {"method": entry.method, "source": entry.source, "name": run.result.spec["name"]}
    found = {key: [value] for key, value in own.items()}
    if entry.lr:  # The table shows it with `lr_scale` applied, and a label as it was typed.
        found["lr"] = list(dict.fromkeys([f"{entry.lr:g}", *found.get("lr", ())]))
    if verdict := comparison.verdicts.get(entry):
        found["verdict"] = [verdict]
    return found | {
        "status": list(dict.fromkeys([entry.first.status, entry.status])),
        "seed": [str(each.settings["seed"]) for each in entry.runs if "seed" in each.settings],
        "id": [each.result.cell for each in entry.runs],
    }


def _values(estimates: dict[str, Estimate], ranked_by: str) -> dict[str, list[Any]]:
    """Map each metric to [value, low, high, text]."""
    return {
        name: [
            *(None if end is None else rounded(end * measure_of(name).scale) for end in estimate),
            show(name, estimate),
        ]
        for name, estimate in estimates.items()
        if name in MEASURES or is_foreign(name) or source_of(name) or set_of(name) or name == ranked_by
    }


def _gaps(comparison: Comparison, entry: Entry) -> dict[str, str]:
    """Map the heading of each column of verdicts to the row's gap to the best."""
    found = {"verdict": (comparison.quality, comparison.gaps.get(entry))}
    if standing := comparison.by_macro_f1:
        found[F1_VERDICT] = standing.metric, standing.tests.gaps.get(entry)
    return {
        heading: f"{show_gap(gap)} points" if is_share(metric) else f"{gap.value:+.4f} ±{gap.margin:.4f}"
        for heading, (metric, gap) in found.items()
        if gap and gap.margin is not None
    }


def _data_title(settings: dict[str, Any]) -> str | None:
    path = settings.get("data.path") or settings.get("data")
    return " + ".join(DataSpec(path=path).paths) if isinstance(path, list) else path


def _layout(settings: dict[str, Any]) -> str | None:
    if settings.get("strategy.engine", "auto") == "auto":
        return None
    return "{strategy} on {nodes} × {devices} devices, tp {tp}, pp {pp}".format_map(settings)


def _setup(runs: Sequence[Run]) -> dict[str, list[str]]:
    """List the models, data, devices and versions used, with counts where the cells differ."""
    found: dict[str, Counter[str]] = {}
    for run in runs:
        settings, environment = run.settings, run.result.environment
        revision, budget, threads = (environment.get(key) for key in ("model_revision", "budget", "threads"))
        model, device = settings.get("model.id") or settings.get("model"), environment.get("device")
        facts = {
            "Imported from": run.result.source,
            "Task": settings.get("task") != "sft" and settings.get("task"),
            "Model": f"{model} at {revision[:12]}" if revision else model,
            "Data": _data_title(settings),
            "Training": budget
            and not run.result.timed_for
            and f"{budget:,} examples, {settings['global_batch']} to a step, {settings['schedule']} schedule",
            "Scorer": environment.get("scorer"),
            "Layout": _layout(settings),
            "Optimizer": settings.get("optimizer"),
            "Precision": settings.get("precision"),
            "Device": f"{device}, {threads} threads" if threads else device,
            "Versions": ", ".join(f"{name} {version}" for name, version in environment.get("versions", {}).items()),
        }
        for name, fact in facts.items():
            if fact:
                found.setdefault(name, Counter())[str(fact)] += 1
    return {
        name: [fact if count == len(runs) else f"{fact} ({count} of {len(runs)} cells)" for fact, count in seen.items()]
        for name, seen in found.items()
    }
