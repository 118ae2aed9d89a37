"""Intervals and paired tests, over scores of shape (seeds, examples).

Seeds and examples are both samples, and every seed is scored on the same examples. A mean's variance is then the sum
of two components, one for each.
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
_SMALLEST_P = 1e-30

Scores = NDArray[np.float64]


class Estimate(NamedTuple):
    """A value with its 95% interval, if it has one."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def margin(self) -> float | None:
        return None if self.low is None or self.high is None else (self.high - self.low) / 2


class _Variance(NamedTuple):
    amount: float
    dof: float


class SeedSpread(NamedTuple):
    """The variance of a row's mean score between seeds."""

    variance: float
    residual: float
    """The part of `variance` that more examples would average out."""
    dof: float


class Noise(NamedTuple):
    """The variance of the gap between two rows, as two independently estimated components."""

    examples: _Variance
    """From the rows suiting different examples, whatever the seed."""
    seeds: _Variance
    per_seed: SeedSpread
    """The seeds' component if each row had one seed."""

    def half_width(self, level: float) -> float:
        """The gap that noise exceeds, in either direction, with probability `level`.

        Each component gets its own quantile (Banerjee's bound), since a blended one fails far out in the tails.
        """
        components = (self.examples, self.seeds)
        return math.sqrt(sum(v.amount * special.stdtrit(v.dof, level / 2) ** 2 for v in components if v.amount))

    def p_value(self, gap: float) -> float:
        """Find by bisection the level at which `half_width` equals the gap."""
        if not (components := [component for component in (self.examples, self.seeds) if component.amount]):
            return float(gap == 0)
        t = -abs(gap) / math.sqrt(sum(component.amount for component in components))
        bounds = [max(2 * float(special.stdtr(component.dof, t)), _SMALLEST_P) for component in components]
        low, high = min(bounds), max(bounds)
        while high > 1.01 * low:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self.half_width(middle) > abs(gap) else (low, middle)
        return high

    def with_more(self, example_factor: float, seeds: int | None = None) -> "Noise":
        """Predict the noise with `example_factor` times the examples and, if given, `seeds` seeds in both rows."""
        variance, residual, _ = self.per_seed
        left = 1 - residual / variance * (1 - 1 / example_factor) if variance else 1
        amount, dof = (variance / seeds, max(self.seeds.dof, seeds - 1)) if seeds else self.seeds
        examples = _Variance(self.examples.amount / example_factor, self.examples.dof * example_factor)
        return self._replace(examples=examples, seeds=_Variance(amount * left, dof))


class Difference(NamedTuple):
    estimate: Estimate
    p_value: float
    noise: Noise | None = None


def t_interval(values: Sequence[float]) -> Estimate:
    """The mean with Student's t interval. A single value has no interval."""
    mean, count = math.fsum(values) / len(values), len(values)
    if count < 2:
        return Estimate(mean)
    variance = math.fsum((value - mean) ** 2 for value in values) / (count - 1)
    return _t_estimate(mean, _Variance(variance / count, count - 1))


def wilson_interval(scores: Scores, examples: int | None = None) -> Estimate:
    """The accuracy with Wilson's interval, at the effective sample size that gives the observed variance.

    `examples` is their number, if the scores are a bootstrap's terms.
    """
    mean, size = float(scores.mean()), float(examples or scores.shape[1])
    z = special.ndtri(_UPPER)
    if size > 1 and not (len(scores) == 1 and _is_binary(scores)):
        variance = _combined(_example_term(scores.mean(0), examples), _seed_term(scores))
        if variance.amount > 0 and 0 < mean < 1:
            size = mean * (1 - mean) / variance.amount * (z / special.stdtrit(variance.dof, _UPPER)) ** 2
    centre = (mean * size + z * z / 2) / (size + z * z)
    margin = z * math.sqrt(size * mean * (1 - mean) + z * z / 4) / (size + z * z)
    return Estimate(mean, max(0.0, min(mean, centre - margin)), min(1.0, max(mean, centre + margin)))


def seed_spread(scores: Scores) -> SeedSpread | None:
    """Estimate the variance between seeds. It needs two seeds and two examples."""
    seeds, examples = scores.shape
    if seeds < 2 or examples < 2:
        return None
    residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    residual = float((residuals**2).sum()) / ((seeds - 1) * (examples - 1) * examples)
    return SeedSpread(max(residual, float(scores.mean(1).var(ddof=1))), residual, seeds - 1)


def paired_test(
    first: Scores, second: Scores, others: Sequence[SeedSpread] = (), examples: int | None = None
) -> Difference:
    """Test first minus second on the same examples: by McNemar's exact test if scores are binary, else a t-test.

    `others` are the spreads of similar rows, which help to judge the noise between seeds. `examples` is as in
    `wilson_interval`.
    """
    gaps = first.mean(0) - second.mean(0)
    gap = float(gaps.mean())
    if (examples or len(gaps)) < 2:
        return Difference(Estimate(gap), 1.0)
    of_examples = _example_term(gaps, examples)
    noise = _noise(of_examples, [(len(scores), seed_spread(scores)) for scores in (first, second)], others)
    if _is_binary(first.mean(0)) and _is_binary(second.mean(0)):
        wins, losses = (int(each[:examples].sum()) for each in (gaps > 0, gaps < 0))
        p_value = min(1.0, 2 * special.bdtr(min(wins, losses), wins + losses, 0.5)) if wins + losses else 1.0
    else:
        p_value = noise.p_value(gap)
    # The test must hold far out in the tails. An interval at 95% can trust the examples for the seeds' residual.
    seed_term = noise.seeds._replace(amount=max(0.0, noise.examples.amount + noise.seeds.amount - of_examples.amount))
    return Difference(_t_estimate(gap, _combined(of_examples, seed_term)), float(p_value), noise)


def sign_test(first: Scores, second: Scores) -> float:
    """McNemar's p-value, for scores that are nearly binary. A t-test would trust a few changed examples too far.

    The gaps count as that number of equal ones which has their sum of sizes and their sum of squares.
    """
    gaps = first.mean(0) - second.mean(0)
    if not (squares := float((gaps**2).sum())):
        return 1.0
    size = squares / np.abs(gaps).sum()
    fewer, more = sorted([gaps[gaps > 0].sum() / size, -gaps[gaps < 0].sum() / size])
    return min(1.0, 2 * float(special.betainc(more, fewer + 1, 0.5)))


def loss_scores(runs: Sequence[HeldOutLosses]) -> Scores:
    """Linearise each run's loss, a ratio of two sums, into per-example terms whose mean is that loss."""
    losses, tokens = np.array([run.losses for run in runs]), np.array([run.tokens for run in runs])
    means = losses.sum(1, keepdims=True) / tokens.sum(1, keepdims=True)
    terms: Scores = means + (losses - means * tokens) / tokens.mean(1, keepdims=True)
    return terms


def holm(p_values: Sequence[float]) -> list[bool]:
    """Holm's step-down method: which tests are significant at a family-wise error rate of 5%."""
    found = [False] * len(p_values)
    for rank, position in enumerate(np.argsort(p_values)):
        if p_values[position] > (1 - CONFIDENCE) / (len(p_values) - rank):
            break
        found[position] = True
    return found


def behind_the_best(p_values: Sequence[float]) -> list[bool]:
    """Decide which rows are behind the top one from their two-sided p-values, at a family-wise error rate of 5%.

    Any row might have come out on top. So each is charged for a one-sided test against every other row, and Holm's
    method then runs over all the rows, the top one included.
    """
    return holm([*(p_value / 2 * len(p_values) for p_value in p_values), 1])[:-1]


def next_level(rows: int, behind: int) -> float:
    """The p-value that one more row would need to be significant in `behind_the_best`."""
    return 2 * (1 - CONFIDENCE) / (rows - 1) / (rows - behind)


def _is_binary(scores: Scores) -> bool:
    return bool(((scores == 0) | (scores == 1)).all())


def _example_term(means: Scores, examples: int | None = None) -> _Variance:
    return _Variance(float(means.var(ddof=1)) / len(means), (examples or len(means)) - 1)


def _seed_term(scores: Scores) -> _Variance:
    """The variance that seeds add, beyond the residual that the examples' term already holds."""
    spread = seed_spread(scores)
    return _Variance((spread.variance - spread.residual) / len(scores), spread.dof) if spread else _Variance(0, 1)


def _noise(examples: _Variance, rows: Sequence[tuple[int, SeedSpread | None]], others: Sequence[SeedSpread]) -> Noise:
    """Estimate the variance components of a gap, given the (number of seeds, spread) of both `rows`.

    A few seeds often agree by luck. So the pair is taken to vary at least as much as all the rows do on average,
    and a row with one seed just as much as that.
    """
    known = [spread for spread in (*(own for _, own in rows), *others) if spread]
    if not (total := sum(spread.dof * spread.variance for spread in known)):
        return Noise(examples, _Variance(0, 1), SeedSpread(0, 0, 1))
    weight = sum(spread.dof for spread in known)
    # Satterthwaite's degrees of freedom, which fall if one row's noise dominates.
    dof = total**2 / sum(spread.dof * spread.variance**2 for spread in known)
    pool = SeedSpread(total / weight, sum(spread.dof * spread.residual for spread in known) / weight, dof)
    both = [(seeds, own or pool) for seeds, own in rows]
    amount = max(sum(own.variance / seeds for seeds, own in both), sum(pool.variance / seeds for seeds, _ in both))
    counted_twice = min(examples.amount, sum(own.residual / seeds for seeds, own in both))
    per_seed = max(sum(own.variance for _, own in both), 2 * pool.variance), sum(own.residual for _, own in both)
    rest = examples._replace(amount=examples.amount - counted_twice)
    return Noise(rest, _Variance(amount, dof), SeedSpread(*per_seed, dof))


def _combined(examples: _Variance, seeds: _Variance) -> _Variance:
    """Add the components, with Cochran and Cox's degrees of freedom. Welch's would trust a few seeds too far."""
    weighted = examples.amount / examples.dof + seeds.amount / seeds.dof
    amount = examples.amount + seeds.amount
    return _Variance(amount, amount / weighted if weighted else 1)


def _t_estimate(value: float, variance: _Variance) -> Estimate:
    margin = float(special.stdtrit(variance.dof, _UPPER)) * math.sqrt(variance.amount)
    return Estimate(value, value - margin, value + margin)
