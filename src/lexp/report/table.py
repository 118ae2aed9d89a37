"""Lay a comparison out as rows of text, for the terminal, Markdown and the page to draw."""

from typing import NamedTuple

from lexp.report.comparison import Comparison
from lexp.report.costs import SCALING
from lexp.report.entries import Entry
from lexp.report.lr_tuning import TRIED_STATUSES, LrPoint, Setting
from lexp.report.measures import LIMITED, MEMORY, TABLE_METRICS, depends_on_loss, is_foreign, measure_of, show, title_of
from lexp.report.preferences import RANKING_LINE
from lexp.report.statistics import Estimate
from lexp.report.verdicts import show_margin
from lexp.results.ranking import LOSS, PREFERENCE
from lexp.results.units import show_bytes

BEST, OVER = "*", "!"
F1_VERDICT = "by F1"


class TableRow(NamedTuple):
    entry: Entry | None
    """None for the untrained model."""
    texts: list[str]
    numbers: list[str]


class TextTable(NamedTuple):
    text_headings: list[str]
    metrics: list[str]
    rows: list[TableRow]
    legend: list[str]
    footnotes: list[str]
    is_of_training: bool

    @property
    def number_headings(self) -> list[str]:
        titles = [measure_of(metric).title for metric in self.metrics]
        return titles if self.is_of_training else [title.removesuffix(" after") for title in titles]


def shown_metrics(comparison: Comparison) -> list[str]:
    """The metric columns of the terminal and the page, where the memory that a limit caps stands beside the peak."""
    metrics = comparison.metrics
    if not any(entry.held for entry in comparison.entries):
        return metrics
    later = TABLE_METRICS[TABLE_METRICS.index(MEMORY) + 1 :]
    place = next((n for n, metric in enumerate(metrics) if metric in (*later, LIMITED)), len(metrics))
    return list(dict.fromkeys([*metrics[:place], LIMITED, *metrics[place:]]))


def build_table(
    comparison: Comparison, metrics: list[str] | None = None, *, every_lr: bool = False, limit: int | None = None
) -> TextTable:
    """Build the main table, with one row per searched setting. `every_lr` appends its other learning rates."""
    shown = visible_rows(comparison)
    if every_lr:
        shown = {entry: entry.notes for entry in (*shown, *comparison.entries)}
    footnote_numbers: dict[str, int] = {}
    described = []
    for entry, notes in shown.items():
        references = ",".join(str(footnote_numbers.setdefault(note, len(footnote_numbers) + 1)) for note in notes)
        described.append(_text_columns(comparison, entry, f" [{references}]" if references else ""))
    headings = [heading for heading in described[0] if any(texts[heading] for texts in described)]
    blank = {heading: "" if heading in ("verdict", "to settle", F1_VERDICT) else "-" for heading in headings}

    metrics, rows = shown_metrics(comparison) if metrics is None else metrics, []
    for untrained in comparison.untrained:
        numbers = [show(metric, untrained.estimates.get(metric)) for metric in metrics]
        rows.append(TableRow(None, [untrained.label, *[""] * (len(headings) - 1)], numbers))
    for entry, texts in zip(shown, described, strict=True):
        estimates = in_table(entry)
        marks = {m: BEST for m in metrics if entry in comparison.best.get(m, ())} | {
            LIMITED: OVER * entry.exceeds(limit)
        }
        numbers = [marks.get(m, "") + show(m, estimates.get(m)) for m in metrics]
        rows.append(TableRow(entry, [texts[heading] or blank[heading] for heading in headings], numbers))
    footnotes = [f"[{number}] {note}" for note, number in footnote_numbers.items()]
    legend = _legend(comparison, metrics)
    if limit and any(entry.exceeds(limit) for entry in shown):
        legend.insert(0, f"{OVER} holds more memory than the limit of {show_bytes(limit)}.")
    return TextTable(headings, metrics, rows, legend, footnotes, comparison.is_of_training)


def in_table(entry: Entry) -> dict[str, Estimate]:
    """A row's estimates, but for a preference task's own loss, which shares a column with nothing."""
    return {m: found for m, found in entry.estimates.items() if entry.criterion != PREFERENCE or not depends_on_loss(m)}


def lr_caption(comparison: Comparison) -> str:
    words = dict.fromkeys(point_heading(setting) for setting in comparison.settings)
    return (
        f"{_criteria(comparison).capitalize()} at each learning rate, on the seeds that the rates share. {BEST} is the "
        f"chosen rate, and @ gives the step at which a cell was stopped, with its {' or '.join(words)} there."
    )


def point_heading(setting: Setting) -> str:
    return {LOSS: "loss", PREFERENCE: "error"}.get(setting.criterion, setting.criterion.title)


def _criteria(comparison: Comparison) -> str:
    return " or ".join(dict.fromkeys(setting.criterion.title for setting in comparison.settings))


def lr_rows(comparison: Comparison) -> list[list[str]]:
    """Build two rows for each searched setting, padded to one length: its learning rates, and the loss at each."""
    settings = [setting for setting in comparison.settings if setting.is_searched and setting.points]
    width, rows = max((len(setting.points) for setting in settings), default=0), []
    for setting in settings:
        padding = [""] * (width - len(setting.points))
        rows.append([setting.label, "lr", *(f"{point.lr:g}" for point in setting.points), *padding])
        rows.append(["", point_heading(setting), *(show_point(setting, point) for point in setting.points), *padding])
    return rows


def show_point(setting: Setting, point: LrPoint) -> str:
    if point.loss is None:
        return point.entry.status
    text = f"{BEST * (point.entry is setting.chosen)}{setting.criterion.show(point.loss)}"
    if stop := point.entry.stop:
        text += f" @{stop.step}" + " paused" * point.entry.first.undecided
    return text + f", {point.diverged} diverged" * bool(point.diverged)


def visible_rows(comparison: Comparison) -> dict[Entry, list[str]]:
    """Map the rows to show to their notes. A hidden cell that failed adds its reason to its setting's row."""
    shown = {}
    for entry in comparison.entries:
        setting = comparison.setting_of[entry]
        if not setting.is_searched:
            shown[entry] = entry.notes
        elif entry is setting.entries[0]:
            usual = (*TRIED_STATUSES, setting.shown.first.status)
            broken = {other.first.status: other for other in setting.entries if other.first.status not in usual}
            reasons = [f"{other.label}: {other.status}. {' '.join(other.notes[:1])}" for other in broken.values()]
            shown[setting.shown] = setting.shown.notes + reasons
    return {entry: shown[entry] for entry in _timed_under_trained(list(shown), comparison)}


def _timed_under_trained(rows: list[Entry], comparison: Comparison) -> list[Entry]:
    """Move each row that was only timed below the row that trained in its place."""
    position = {entry: n for n, entry in enumerate(rows)}
    for row in rows:
        if row.only_timed and (named := comparison.named_by(row)):
            position[row] = position[comparison.setting_of[named].shown]
    return sorted(rows, key=lambda row: (position[row], row.only_timed))


def _text_columns(comparison: Comparison, entry: Entry, references: str) -> dict[str, str]:
    """Map each text column's heading to this row's text."""
    texts = dict(entry.settings)
    texts.pop("lr", None)  # As typed, it lacks `lr_scale`.
    is_untuned = comparison.setting_of[entry] in comparison.untuned
    texts["lr"] = f"{entry.lr:g}" + " untuned" * is_untuned if entry.lr else ""
    seeds, lost = len(entry.runs), len(comparison.lost_seeds.get(entry, ()))
    seeds_text = f"{seeds} of {seeds + lost}" if lost else str(seeds)
    more = comparison.tests.more_evidence(entry)
    units = "questions" if comparison.quality == "accuracy" else "examples", "seeds"
    return texts | {
        "seeds": seeds_text if comparison.has_seeds and not entry.only_timed else "",
        "status": entry.status + references,
        "verdict": comparison.verdicts.get(entry, ""),
        "to settle": " ".join(f"+{count:,} {what}" for count, what in zip(more or (), units, strict=False) if count),
        F1_VERDICT: standing.tests.verdicts.get(entry, "") if (standing := comparison.by_macro_f1) else "",
    }


def _legend(comparison: Comparison, metrics: list[str]) -> list[str]:
    found = []
    verdicts, entries = set(comparison.verdicts.values()), comparison.entries
    if any(comparison.best.values()):
        found.append(
            f"{BEST} best, or not clearly behind the best." + " Losses are held-out." * ("eval_loss" in metrics)
        )
    if MEMORY in metrics and LIMITED in metrics:
        found.append("Peak memory counts live tensors. Memory held is all that a cell took, and decides if it fits.")
    if PREFERENCE.metric in metrics:
        ranked = "" if comparison.quality == "accuracy" else ", and preference tasks ranked,"
        tuned = f"Rates are tuned{ranked} by preference error"
        found.append(RANKING_LINE.format(tuned if comparison.is_of_training else "Preference error"))
    if len({entry.loss_key for entry in entries if entry.ok and entry.criterion != PREFERENCE}) > 1:
        found.append("Each loss is that of its row's task, and says nothing beside another task's.")
    if comparison.untuned:
        found.append("An untuned row ran at one learning rate, which may suit it less than others. lr=auto tunes it.")
    if comparison.gaps:
        what = title_of(comparison.quality)
        found.append(f"Verdicts test {what} against the best, paired on the same examples, at 95% over all rows.")
        if comparison.is_of_training and not all(len(entry.runs) > 1 for entry in comparison.leaders):
            found[-1] += " One seed cannot show the noise between seeds; seed=0,1,2 does."
    if (standing := comparison.by_macro_f1) and standing.tests.gaps:
        found.append(
            f"“{F1_VERDICT}” is the same test on macro-F1, against its best, by a bootstrap over the examples."
        )
        verdicts |= set(standing.tests.verdicts.values())
    meanings = {
        "tied": f"the same within {show_margin(comparison.quality)}",
        "inconclusive": "too little evidence to say tied or worse",
        "unstable": "a seed diverged",
    }
    if used := [f"{verdict}: {meaning}." for verdict, meaning in meanings.items() if verdict in verdicts]:
        found.append(" ".join(used))
    intervals = ["± is over seeds"] * any(len(entry.runs) > 1 for entry in entries)
    if "accuracy" in metrics and not all(entry.first.source for entry in entries):
        intervals.append("[ ] is over questions and seeds")
    if intervals:
        found.append(f"Intervals are 95%: {', and '.join(intervals)}.")
    if comparison.source_metrics and "eval_loss" in metrics:
        found.append("The overall loss is a mean over the held-out tokens of all the sources, whatever their weights.")
    if any(map(is_foreign, metrics)):
        found.append("A figure named after its source has that tool's definition, and is not ranked.")
    if SCALING in metrics:
        found.append("Scaling efficiency is the speed on each device, over that on the fewest devices tried.")
    if "other rate" in verdicts:
        found.append(f"Each setting competes with the learning rate that gave it the lowest {_criteria(comparison)}.")
    return found
