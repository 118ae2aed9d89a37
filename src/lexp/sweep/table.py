"""The table that ends a sweep."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.segment import Segments
from rich.table import Table
from rich.text import Text

from lexp.results import lines
from lexp.results.pace import speed_noise, uneven_pace
from lexp.results.units import show_bytes, show_count, show_figure
from lexp.sweep import ranking
from lexp.sweep.labels import distinguishing
from lexp.sweep.runner import Outcome

BEST = "*"

_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "eval_loss_before": ("loss\nbefore", "{:.4f}".format),
    "eval_loss": ("loss\nafter", "{:.4f}".format),
    "tokens_per_sec": ("tokens/s", show_figure),
    "memory_peak_bytes": ("peak\nmemory", show_bytes),
    "model_tflops": ("TFLOPs", show_figure),
    "mfu": ("MFU", "{:.1%}".format),
    "trainable_params": ("trainable\nparams", show_count),
}


@dataclass(frozen=True, eq=False)
class _Row:
    outcome: Outcome
    speed_noise: float
    uneven: bool

    @classmethod
    def of(cls, outcome: Outcome) -> "_Row":
        steps = lines.read(outcome.folder.steps_file) if outcome.result.status == "ok" else []
        return cls(outcome, speed_noise(steps), uneven_pace(steps) is not None)

    def __getitem__(self, metric: str) -> float:
        return self.outcome.result.metrics[metric] or 0.0

    def has(self, metric: str) -> bool:
        return self.outcome.result.status == "ok" and self.outcome.result.metrics[metric] is not None


def print_table(outcomes: Sequence[Outcome], console: Console) -> None:
    rows = [_Row.of(outcome) for outcome in outcomes]
    best, remarks = _best(rows)
    settings = distinguishing([outcome.cell.overrides for outcome in outcomes])
    if not settings[0]:
        settings = [{"method": outcome.cell.spec.method.name} for outcome in outcomes]

    table = Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False, show_edge=False)
    for heading in (*settings[0], "status"):
        table.add_column(Text(heading), no_wrap=True)
    for heading, _ in _COLUMNS.values():
        table.add_column(Text(heading), justify="right", no_wrap=True)
    footnotes: dict[str, int] = {}
    for row, values in zip(rows, settings, strict=True):
        result = row.outcome.result
        marks = ",".join(str(footnotes.setdefault(note, len(footnotes) + 1)) for note in _notes(row.outcome))
        status = Text(result.status + (f" [{marks}]" if marks else ""), "" if result.status == "ok" else "red")
        figures = [_figure(row, metric, row in best.get(metric, [])) for metric in _COLUMNS]
        table.add_row(*(Text(value or "-") for value in values.values()), status, *figures)

    # Wider than the terminal if need be, since a figure must never be cut short.
    width = console.measure(table, options=console.options.update_width(10_000)).maximum
    console.print()
    console.print(Segments(console.render(table, console.options.update_width(width))), crop=False)
    if any(best.values()):
        remarks.insert(
            0, f"{BEST} best, or tied for best, and clear of the rest beyond the noise. Losses are held-out."
        )
    for line in [*remarks, *(f"[{number}] {note}" for note, number in footnotes.items())]:
        console.print(Text(line), soft_wrap=True)


def _notes(outcome: Outcome) -> list[str]:
    result = outcome.result
    error = [result.error] if result.error else []
    if result.status == "failed":
        error = [f"{result.error} Log: {outcome.folder.log_file}"]
    return list(dict.fromkeys([*error, *outcome.cell.notes(), *result.notes]))


def _figure(row: _Row, metric: str, is_best: bool) -> Text:
    value = row.outcome.result.metrics[metric]
    shown = "-" if value is None else _COLUMNS[metric][1](value)
    return Text(BEST + shown, "bold green") if is_best else Text(shown)


def _best(rows: list[_Row]) -> tuple[dict[str, list[_Row]], list[str]]:
    def ranked(metric: str, among: list[_Row], sign: int = 1) -> list[_Row]:
        return sorted((row for row in among if row.has(metric)), key=lambda row: sign * row[metric])

    def fastest(metric: str) -> list[_Row]:
        top = ranking.leaders(
            ranked(metric, rows, -1),
            lambda a, b: ranking.speeds_differ((a[metric], a.speed_noise), (b[metric], b.speed_noise)),
        )
        # An uneven cell's mean hides how fast it can go, so nothing is sure to beat it.
        return [] if any(row.uneven for row in rows) else top

    def smallest(metric: str, gap: float) -> list[_Row]:
        return ranking.leaders(ranked(metric, rows), lambda a, b: ranking.relative_gap(a[metric], b[metric]) > gap)

    best = {metric: fastest(metric) for metric in ("tokens_per_sec", "model_tflops", "mfu")}
    best["memory_peak_bytes"] = smallest("memory_peak_bytes", ranking.MIN_MEMORY_GAP)
    best["trainable_params"] = smallest("trainable_params", 0)

    scored = ranked("eval_loss", [row for row in rows if not row.outcome.cell.batch_was_raised])
    if len({row.outcome.result.environment.get("held_out") for row in scored}) > 1:
        return best, ["These cells were scored on different tokens, so their losses are not comparable."]
    losses = {row: found for row in scored if (found := row.outcome.folder.held_out())}
    best["eval_loss"] = ranking.leaders(list(losses), lambda a, b: ranking.losses_differ(losses[a], losses[b]))
    return best, []
