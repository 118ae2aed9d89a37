"""Render the comparison as CSV, as Markdown or for a terminal, with users' text escaped."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from lexp.report.comparison import Comparison
from lexp.report.console import full_width, new_table, plain, print_whole
from lexp.report.costs import SCALING
from lexp.report.entries import Entry
from lexp.report.measures import LIMITED, MEMORY, is_foreign, measure_of
from lexp.report.side_tables import SideTable, side_tables
from lexp.report.statistics import Estimate
from lexp.report.table import BEST, OVER, TextTable, build_table, lr_caption, lr_rows
from lexp.results.metrics import METRICS, PREFERENCE_ERROR
from lexp.results.ranking import ranking_columns
from lexp.results.record import SEARCH_COLUMNS, search_columns
from lexp.utils.printable import escape_markdown, printable

_EVIDENCE = ("lr_untuned", "diverged_seeds", "more_examples", "more_seeds")
_EXPORTED_HEADINGS = {measure_of(LIMITED).title: "most memory held"}
_DISPENSABLE = ("model_tflops", "eval_loss_before", f"{PREFERENCE_ERROR}_before", "trainable_params", "mfu", MEMORY)
"""The columns that a narrow terminal does without, in the order that it gives them up."""
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)


def as_csv(comparison: Comparison) -> str:
    """Write every row at every learning rate, with all settings, unrounded metrics and interval bounds."""
    return "".join(csv_records(comparison))


def csv_records(comparison: Comparison) -> list[str]:
    """The CSV's header, then a record for each untrained model, and then one for each entry."""
    rows: list[dict[str, Any]] = [{"label": row.label} for row in comparison.untrained]
    for entry in comparison.entries:
        seeds = " ".join(str(run.settings.get("seed", "")) for run in entry.runs)
        about = {"label": entry.label, "status": entry.first.status, "verdict": comparison.verdicts.get(entry)}
        rows.append(about | entry.runs[0].settings | {"seed": seeds})
    leading = dict.fromkeys(["label", "status", "verdict", *(key for row in rows for key in row)])

    measured = [row.estimates for row in comparison.untrained] + [entry.estimates for entry in comparison.entries]
    for row, estimates in zip(rows, measured, strict=True):
        for metric, (value, low, high) in estimates.items():
            row[metric] = int(value) if value.is_integer() else value
            row |= {} if low is None else {f"{metric}_low": low, f"{metric}_high": high}
    last: dict[str, Any] = {}
    for row, entry in zip(rows[len(comparison.untrained) :], comparison.entries, strict=True):
        row |= _with_bounds("gap_to_best", comparison.gaps.get(entry))
        row |= (own := ranking_columns(entry.first) | _standing_columns(comparison, entry))
        last |= own
        more, lost = comparison.tests.more_evidence(entry), len(comparison.lost_seeds.get(entry, ()))
        evidence = comparison.setting_of[entry] in comparison.untuned, lost, *(more or (None, None))
        row |= search_columns(entry.first) | dict(zip(_EVIDENCE, evidence, strict=True))
        notes = [note for run in entry.runs for note in run.result.notes] + comparison.warnings
        row |= {"error": entry.first.error, "notes": " ".join(dict.fromkeys(notes))}

    present = {key for row in rows for key in row}
    others = [metric for estimates in measured for metric in estimates if not is_foreign(metric) and metric != SCALING]
    names = dict.fromkeys([*METRICS, *comparison.source_metrics, *others, SCALING, "gap_to_best"])
    metrics = [f"{name}{end}" for name in names for end in ("", "_low", "_high")]
    foreign = dict.fromkeys(metric for estimates in measured for metric in estimates if is_foreign(metric))
    columns = [*leading, *(name for name in metrics if name in present or name in METRICS), *foreign, "error", "notes"]
    columns += [*_EVIDENCE, *SEARCH_COLUMNS, *last]
    return [_csv_record(values) for values in (columns, *(map(row.get, columns) for row in rows))]


def _csv_record(values: Iterable[Any]) -> str:
    csv.writer(text := io.StringIO()).writerow(map(_escape_formula, values))
    return text.getvalue()


def _standing_columns(comparison: Comparison, entry: Entry) -> dict[str, Any]:
    """A row's paired tests on macro-F1 and on each named test set."""
    found: dict[str, Any] = {}
    for standing in (each for each in comparison.standings if entry in each.entries):
        metric, change = standing.metric, standing.changes.get(entry)
        found[f"{metric}_verdict"] = standing.tests.verdicts.get(entry)
        found |= _with_bounds(f"{metric}_gap_to_best", standing.tests.gaps.get(entry))
        found |= _with_bounds(f"{metric}_change", change.estimate if change else None)
    return found


def _with_bounds(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), estimate or (), strict=False))


def _escape_formula(value: Any) -> Any:
    """Stop a spreadsheet from running text as a formula. Some also split cells at semicolons and tabs."""
    if not isinstance(value, str) or _NUMBER.fullmatch(value):
        return value
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@]|^[\t\r])", r"\1'", printable(value, keep="\t\r\n"))


def as_markdown(comparison: Comparison) -> str:
    content = build_table(comparison, comparison.metrics)

    def line(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(escape_markdown, cells))} |"

    def drawn(table: TextTable | SideTable) -> str:
        rule = "|" + "---|" * len(table.text_headings) + "---:|" * len(table.number_headings)
        body = [line(row.texts + row.numbers) for row in table.rows]
        headings = [_EXPORTED_HEADINGS.get(heading, heading) for heading in table.number_headings]
        return "\n".join([line(table.text_headings + headings), rule, *body])

    remarks = [*content.legend, *content.footnotes, *(f"Warning: {warning}" for warning in comparison.warnings)]
    parts = [drawn(content), *map(escape_markdown, remarks)]
    for side in side_tables(comparison):
        parts += [escape_markdown(side.caption), drawn(side)]
    if lr_table := lr_rows(comparison):
        head = [line(["setting", *[""] * (len(lr_table[0]) - 1)]), "|---|---|" + "---:|" * (len(lr_table[0]) - 2)]
        parts += [escape_markdown(lr_caption(comparison)), "\n".join([*head, *map(line, lr_table)])]
    return "\n\n".join(parts) + "\n"


def print_table(comparison: Comparison, console: Console, limit: int | None = None) -> None:
    """Print the tables and the warnings. Rows that hold more than `limit` are marked."""
    content = build_table(comparison, limit=limit)
    left_out = _too_wide(comparison, content, console)
    print_whole(_main_table(comparison, content, left_out), console)
    titles = ", ".join(measure_of(metric).title for metric in content.metrics if metric in left_out)
    narrowed = [f"A wider terminal, or the report, also shows: {titles}."] if left_out else []
    for line in (*content.legend, *narrowed, *content.footnotes):
        console.print(plain(line), soft_wrap=True)
    for side in side_tables(comparison):
        table = new_table(side.text_headings, side.number_headings)
        for entry, texts, numbers in side.rows:
            table.add_row(*map(plain, texts), *map(_number, numbers), style="" if entry else "dim")
        print_whole(table, console)
        console.print(plain(side.caption), soft_wrap=True)
    if rows := lr_rows(comparison):
        lr_table = new_table(["", ""], [""] * (len(rows[0]) - 2))
        lr_table.show_header, lr_table.padding = False, (0, 0, 0, 2)
        for row in rows:
            lr_table.add_row(*map(_number, row))
        print_whole(lr_table, console)
        console.print(plain(lr_caption(comparison)), soft_wrap=True)
    for warning in comparison.warnings:
        console.print(plain(f"Warning: {warning}", "yellow"), soft_wrap=True)


def _main_table(comparison: Comparison, content: TextTable, left_out: Sequence[str]) -> Table:
    kept = [metric not in left_out for metric in content.metrics]
    table = new_table(content.text_headings, list(compress(content.number_headings, kept)))
    for entry, texts, numbers in content.rows:
        aside = entry is None or comparison.verdicts.get(entry) == "other rate"
        table.add_row(
            *map(plain, texts),
            *map(_number, compress(numbers, kept)),
            style="dim" if aside or (entry and entry.stop) else "red" if entry and not entry.ok else "",
        )
    return table


def _too_wide(comparison: Comparison, content: TextTable, console: Console) -> list[str]:
    """The metrics to leave out so that a terminal wraps no row. A file gets them all, as does a hopeless width."""
    spare = [m for m in _DISPENSABLE if m in content.metrics and (m != MEMORY or LIMITED in content.metrics)]
    for count in range(len(spare) + 1) if console.is_terminal else ():
        if full_width(_main_table(comparison, content, spare[:count]), console) <= console.width:
            return spare[:count]
    return []


def _number(text: str) -> Text:
    return plain(text, {BEST: "bold green", OVER: "yellow"}.get(text[:1], ""))
