"""Intervals and paired tests, over scores laid out with a row for each seed and a column for each example.

Seeds and examples are both samples, and every seed meets the same examples. A mean's variance is then the
examples' share plus the seeds' share.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from lexp.results.record import HeldOutLosses

CONFIDENCE = 0.95
_UPPER = (1 + CONFIDENCE) / 2

Scores = NDArray[np.float64]


class Estimate(NamedTuple):
    """A value with its 95% interval, if it has one."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def margin(self) -> float | None:
        return None if self.low is None or self.high is None else (self.high - self.low) / 2


class Difference(NamedTuple):
    estimate: Estimate
    p_value: float


class _Variance(NamedTuple):
    amount: float
    freedom: float


def over_seeds(values: Sequence[float]) -> Estimate:
    """Student's interval. One seed has none."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return Estimate(mean)
    return _around(mean, _Variance(float(np.var(values, ddof=1)) / len(values), len(values) - 1))


def accuracy(scores: Scores) -> Estimate:
    """Wilson's interval, for as many independent questions as would give this variance."""
    mean, size = float(scores.mean()), float(scores.shape[1])
    z = special.ndtri(_UPPER)
    if size > 1 and not (len(scores) == 1 and _is_binary(scores)):
        variance = _combined(_of_examples(scores.mean(0)), _of_seeds(scores))
        if variance.amount > 0 and 0 < mean < 1:
            size = mean * (1 - mean) / variance.amount * (z / special.stdtrit(variance.freedom, _UPPER)) ** 2
    centre = (mean * size + z * z / 2) / (size + z * z)
    margin = z * math.sqrt(size * mean * (1 - mean) + z * z / 4) / (size + z * z)
    return Estimate(mean, max(0.0, min(mean, centre - margin)), min(1.0, max(mean, centre + margin)))


def paired(first: Scores, second: Scores) -> Difference:
    """First minus second, on the same examples. One seed of right or wrong answers gets McNemar's exact test."""
    gaps = first.mean(0) - second.mean(0)
    gap = float(gaps.mean())
    if len(gaps) < 2:
        return Difference(Estimate(gap), 1.0)
    variance = _combined(_of_examples(gaps), _of_seeds(first), _of_seeds(second))
    if _is_binary(first.mean(0)) and _is_binary(second.mean(0)):
        wins, losses = int((gaps > 0).sum()), int((gaps < 0).sum())
        p_value = min(1.0, 2 * special.bdtr(min(wins, losses), wins + losses, 0.5)) if wins + losses else 1.0
    elif variance.amount > 0:
        p_value = 2 * special.stdtr(variance.freedom, -abs(gap) / math.sqrt(variance.amount))
    else:
        p_value = float(gap == 0)
    return Difference(_around(gap, variance), float(p_value))


def loss_scores(runs: Sequence[HeldOutLosses]) -> Scores:
    """A loss is a ratio of two sums. These are its linear terms, whose mean is that loss."""
    losses, tokens = np.array([run.losses for run in runs]), np.array([run.tokens for run in runs])
    means = losses.sum(1, keepdims=True) / tokens.sum(1, keepdims=True)
    terms: Scores = means + (losses - means * tokens) / tokens.mean(1, keepdims=True)
    return terms


def significant(p_values: Sequence[float]) -> list[bool]:
    """Holm's method: among many comparisons, the chance of any false one stays at 5%."""
    found = [False] * len(p_values)
    for rank, position in enumerate(np.argsort(p_values)):
        if p_values[position] > (1 - CONFIDENCE) / (len(p_values) - rank):
            break
        found[position] = True
    return found


def _is_binary(scores: Scores) -> bool:
    return bool(((scores == 0) | (scores == 1)).all())


def _of_examples(means: Scores) -> _Variance:
    return _Variance(float(means.var(ddof=1)) / len(means), len(means) - 1)


def _of_seeds(scores: Scores) -> _Variance:
    """What whole seeds add, beyond the scatter that the examples' share already holds."""
    seeds, examples = scores.shape
    if seeds < 2:
        return _Variance(0, 1)
    between = float(scores.mean(1).var(ddof=1)) / seeds
    residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    scatter = float((residuals**2).sum()) / ((seeds - 1) * (examples - 1) * seeds * examples)
    return _Variance(max(0.0, between - scatter), seeds - 1)


def _combined(examples: _Variance, *seeds: _Variance) -> _Variance:
    """Welch's rule joins the seeds' shares.

    Beside many examples it would trust a few seeds too far, so there the weights are Cochran and Cox's.
    """
    of_seeds = sum(part.amount for part in seeds)
    doubt = sum(part.amount**2 / part.freedom for part in seeds) / of_seeds if of_seeds else 0
    doubt += examples.amount / examples.freedom
    amount = examples.amount + of_seeds
    return _Variance(amount, amount / doubt if doubt else 1)


def _around(value: float, variance: _Variance) -> Estimate:
    margin = float(special.stdtrit(variance.freedom, _UPPER)) * math.sqrt(variance.amount)
    return Estimate(value, value - margin, value + margin)
