"""What a reader of a ranking by preference error must be told."""

import math
from collections.abc import Sequence

from lexp.report.entries import Entry
from lexp.report.lr_tuning import abridged
from lexp.results.ranking import PREFERENCE

RANKING_LINE = (
    "{}: the chance of the rejected answer, given one of a held-out pair's two. "
    "It goes by whole answers, so it favours shorter ones."
)
# Each token is then 22% less likely, and an answer of 20 tokens 150 times.
_NOTABLE_FALL = 0.25
_LEAST_GAIN, _NOTABLE_ACCURACY_GAP = 0.01, 0.1


def chosen_change(entry: Entry) -> float | None:
    """How much the chosen answers' log-probability for each token has risen above the reference's."""
    if not (entry.has("chosen_loss") and entry.has("chosen_loss_reference")):
        return None
    return entry.value("chosen_loss_reference") - entry.value("chosen_loss")


def length_warnings(ranking: Sequence[Entry]) -> list[str]:
    """Warn where the answers' lengths, and not training, may have decided the ranking."""
    needed = PREFERENCE.metric, f"{PREFERENCE.metric}_before", "preference_accuracy"
    if not (rows := [entry for entry in ranking if all(map(entry.has, needed))]):
        return []
    warnings = []
    error, before, accuracy = map(rows[0].value, needed)
    if error > max(before - _LEAST_GAIN, PREFERENCE.floor) and len(rows) > 1:
        warnings.append(
            "The best preference error is hardly below the one before training. Either too little was learned, or the "
            "answers' lengths decide it, and then per-token accuracy says more."
        )
    if ahead := [row.label for row in rows if row.value("preference_accuracy") > accuracy + _NOTABLE_ACCURACY_GAP]:
        warnings.append(
            f"In per-token accuracy, which takes length out, the top row is over 10 points behind {abridged(ahead)}."
        )
    return warnings


def preference_warnings(leaders: Sequence[Entry]) -> list[str]:
    warnings = []
    fallen = [
        f"{entry.label} (each token by {-math.expm1(change):.0%})"
        for entry in leaders
        if (change := chosen_change(entry)) is not None and change < -_NOTABLE_FALL
    ]
    if fallen:
        warnings.append(
            f"The chosen answers have become much less likely in {abridged(fallen)}. Preference error only sets them "
            "against the rejected ones, so read what the model writes, or try a lower lr."
        )
    errors = [entry.value(PREFERENCE.metric) for entry in leaders if entry.has(PREFERENCE.metric)]
    if errors and min(errors) <= PREFERENCE.floor:
        warnings.append(
            f"Preference errors under {PREFERENCE.floor:.0%} count as equal, and of such learning rates the one whose "
            "chosen answers are likeliest wins. Harder held-out pairs would tell more."
        )
    return warnings
