"""Choose the setting to recommend, and find cheaper alternatives to it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lexp.report.comparison import Comparison
from lexp.report.costs import MIN_MEMORY_GAP, MIN_SPEED_GAP, relative_gap, speed_error, speeds_differ
from lexp.report.entries import LR_KEYS, Entry
from lexp.report.measures import MEMORY, SPEED
from lexp.results.labels import label
from lexp.results.ranking import meaning_of, metrics_at
from lexp.results.record import Pause


class Choice(NamedTuple):
    """A candidate with the costs of `row` and the quality of `trained`. They differ only if `row` was only timed."""

    row: Entry
    trained: Entry

    @property
    def label(self) -> str:
        return label(
            self.row.settings | {key: self.trained.settings[key] for key in LR_KEYS & self.row.settings.keys()}
        )


class Recommendation(NamedTuple):
    choice: Choice
    best: Choice
    """The candidate of the best quality that fits."""
    equals: list[Choice]
    """The candidates that fit and tie with `best` in quality, with `best` first."""


def own_limit(comparison: Comparison) -> int | None:
    """Return the cells' `memory_limit`, if they agree on one."""
    limits = {entry.first.spec.get("memory_limit") for entry in comparison.entries if not entry.first.source}
    return limits.pop() if len(limits) == 1 else None


def choices(comparison: Comparison, limit: int | None = None) -> list[Choice]:
    """List the candidates that fit, best quality first. A row that was only timed follows the one that trained."""
    timed = comparison.timed_rows
    return [Choice(row, e) for e in comparison.ranking for row in (e, *timed.get(e, ())) if row.fits(limit)]


def recommend(comparison: Comparison, limit: int | None = None) -> Recommendation | None:
    """Among the best candidate that fits and its ties, pick the fastest, and then the smallest."""
    if not (fitting := choices(comparison, limit)):
        return None
    best = fitting[0]

    def is_equal(entry: Entry) -> bool:
        return entry is best.trained or (
            entry not in comparison.lost_seeds and comparison.tests.is_tied(entry, best.trained)
        )

    equals = [choice for choice in fitting if is_equal(choice.trained)]
    cheapest = _near_best(_near_best(equals, SPEED, max, MIN_SPEED_GAP), MEMORY, min, MIN_MEMORY_GAP)
    return Recommendation(cheapest[0], best, equals)


def trade_offs(comparison: Comparison, metric: str, limit: int | None = None) -> list[Choice]:
    """List the settings that are faster (or smaller) than every better one, each in its cheapest variant."""
    forms: dict[str, list[Choice]] = {}
    for choice in choices(comparison, limit):
        if choice.row.has(metric) and choice.trained not in comparison.lost_seeds:
            forms.setdefault(choice.trained.training_key, []).append(choice)
    found: list[Choice] = []
    record: Entry | None = None
    sign = -1 if metric == SPEED else 1
    for same in forms.values():
        choice = min(same, key=lambda each: sign * each.row.value(metric))
        if record is None or sign * choice.row.value(metric) < sign * record.value(metric):
            found += [choice] if record and _differ(choice.row, record, metric) else []
            record = choice.row
    return found


def leader_so_far(comparison: Comparison, limit: int | None = None) -> tuple[Entry, Pause] | None:
    """Find the undecided cell with the best score at the latest pause that all of them reached."""
    paused = [entry for entry in comparison.entries if entry.first.pauses and entry.first.undecided]
    paused = [entry for entry in paused if not entry.exceeds(limit)]
    if len({(entry.first.environment.get("held_out"), meaning_of(entry.first)) for entry in paused}) != 1:
        return None
    shared = min(len(entry.first.pauses) for entry in paused) - 1
    leader = min(paused, key=lambda entry: entry.criterion.score(metrics_at(entry.first.pauses[shared])))
    return leader, leader.first.pauses[shared]


def _near_best(
    among: Sequence[Choice], metric: str, best_of: Callable[[list[float]], float], gap: float
) -> Sequence[Choice]:
    if not (measured := [choice for choice in among if choice.row.has(metric)]):
        return among
    best = best_of([choice.row.value(metric) for choice in measured])
    return [choice for choice in measured if relative_gap(choice.row.value(metric), best) <= gap]


def _differ(first: Entry, second: Entry, metric: str) -> bool:
    if metric == SPEED:
        return speeds_differ(*((entry.value(SPEED), speed_error(entry)) for entry in (first, second)))
    return relative_gap(first.value(metric), second.value(metric)) > MIN_MEMORY_GAP
