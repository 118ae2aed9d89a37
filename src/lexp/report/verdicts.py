"""Test each row against the top one: worse, equivalent within a margin, or inconclusive."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import product
from typing import Literal, NamedTuple

from lexp.report import statistics
from lexp.report.costs import relative_gap
from lexp.report.entries import Entry
from lexp.report.measures import is_share
from lexp.report.questions import is_on_questions
from lexp.report.statistics import Difference, Estimate, Noise, SeedSpread
from lexp.results.ranking import PREFERENCE

Verdict = Literal["best", "tied", "inconclusive", "worse", "unstable", "other rate"]

LOSS_MARGIN = 0.01
"""Held-out losses within this fraction of the better one are equivalent."""
ACCURACY_MARGIN = 0.02

# Two one-sided tests at 5% are a 90% interval that lies inside the margin.
_EQUIVALENCE_LEVEL = 2 * (1 - statistics.CONFIDENCE)
# With one seed, this fraction of the loss stands in for the seeds' noise.
_MIN_GAP_OF_ONE_SEED = 5e-3
# Agreeing on a few questions proves little, so the equivalence test adds this many imagined disagreements.
_PSEUDO_DISAGREEMENTS = 4
_EXAMPLE_FACTORS = (1, 1.25, 1.5, 2, 3, 4, 6, 8, 12, 16, 25, 40, 60, 100, 200, 500, 1000)
_SEED_COUNTS = (3, 5, 7, 10, 15, 20, 30, 50, 100)


class MoreEvidence(NamedTuple):
    """The extra examples and seeds that would roughly settle an inconclusive verdict, if the gap held."""

    examples: int
    seeds: int


class SignificanceTests:
    """Significance and equivalence tests on one metric, for rows ranked best first."""

    def __init__(self, ranking: Sequence[Entry], quality: str) -> None:
        self._quality, self._ranking = quality, ranking
        self._difference = cache(self._paired_test)
        self._spreads = self._distinct_spreads() if len(ranking) > 1 else []
        self.verdicts: dict[Entry, Verdict] = {}
        self.gaps: dict[Entry, Estimate] = {}
        """Each row's quality minus the top one's."""
        if len(ranking) > 1:
            self._judge(ranking[0], ranking[1:])

    def is_tied(self, entry: Entry, best: Entry) -> bool:
        """Whether the two rows are shown to be equivalent within the margin."""
        if not (entry.has(best.criterion.metric) and best.has(best.criterion.metric)) or entry.first.source:
            return False
        # Rows that compute the same thing need no test, as long as their losses bear that out.
        is_worse = self.verdicts.get(entry) == "worse" and best is self._ranking[0]
        if entry.training_key == best.training_key and not is_worse and _criterion_gap(entry, best) <= LOSS_MARGIN:
            return True
        # The page asks this of every pair that some memory limit brings up, so a wide gap is spared the test.
        if abs(entry.value(self._quality) - best.value(self._quality)) > 2 * self._margin(best):
            return False
        found = self._difference(entry, best)
        return bool(found and found.noise and self._is_equivalent(best, found, found.noise))

    def more_evidence(self, entry: Entry) -> MoreEvidence | None:
        """Find the smallest larger experiment that would make an inconclusive row `worse` or `tied`."""
        if self.verdicts.get(entry) != "inconclusive" or entry is (best := self._ranking[0]):
            return None
        if (found := self._difference(entry, best)) is None or found.noise is None:
            return None
        level = statistics.next_level(len(self._ranking), list(self.verdicts.values()).count("worse"))
        examples, seeds = found.noise.examples.dof + 1, min(len(entry.runs), len(best.runs))
        more_seeds = [count for count in _SEED_COUNTS if count > seeds and found.noise.per_seed.variance]
        # Scoring more examples is cheaper than training more seeds.
        plans = sorted(product(_EXAMPLE_FACTORS, [seeds, *more_seeds]), key=lambda p: math.sqrt(p[0]) * p[1])
        for times, count in plans[1:]:
            noise = found.noise.with_more(times, count if count > seeds else None)
            is_worse = abs(found.estimate.value) > noise.half_width(level) and self._exceeds_min_gap(entry, best, count)
            if is_worse or self._is_equivalent(best, found, noise):
                return MoreEvidence(math.ceil(float(f"{examples * (times - 1):.2g}")), count - seeds)
        return None

    def _judge(self, best: Entry, others: Sequence[Entry]) -> None:
        differences = [self._difference(entry, best) for entry in others]
        behind = statistics.behind_the_best([found.p_value if found else 1 for found in differences])
        for entry, found, is_behind in zip(others, differences, behind, strict=True):
            if found:
                self.gaps[entry] = found.estimate
            is_worse = is_behind and self._exceeds_min_gap(entry, best, min(len(entry.runs), len(best.runs)))
            self.verdicts[entry] = "worse" if is_worse else "inconclusive"
            if self.is_tied(entry, best):
                self.verdicts[entry] = "tied"
        seen = set(self.verdicts.values())
        self.verdicts[best] = "tied" if "tied" in seen else "inconclusive" if "inconclusive" in seen else "best"

    def _paired_test(self, entry: Entry, best: Entry) -> Difference | None:
        own, reference = entry.sample(self._quality), best.sample(self._quality)
        if own is None or reference is None:
            return None
        # Rows further down are left out, since a bad setting's seeds vary far more than a good one's.
        pair, place = (entry.training_key, best.training_key), self._ranking.index(entry)
        others = [(rank, spread) for rank, key, spread in self._spreads if key not in pair]
        above = [spread for rank, spread in others if rank < place]
        has_own = max(len(own.scores), len(reference.scores)) > 1
        spreads = above if above or has_own else [spread for _, spread in others]
        found = statistics.paired_test(own.scores, reference.scores, spreads, own.examples)
        if self._quality != PREFERENCE.metric:
            return found
        # Whole answers' probabilities differ so much that most pairs' errors are close to 0 or 1.
        return found._replace(p_value=max(found.p_value, statistics.sign_test(own.scores, reference.scores)))

    def _distinct_spreads(self) -> list[tuple[int, str, SeedSpread]]:
        """Return the rank, key and spread of each row with several seeds, once per `training_key`."""
        found: dict[str, tuple[int, str, SeedSpread]] = {}
        for rank, entry in enumerate(self._ranking):
            if (sample := entry.sample(self._quality)) and (spread := statistics.seed_spread(sample.scores)):
                found.setdefault(entry.training_key, (rank, entry.training_key, spread))
        return list(found.values())

    def _margin(self, best: Entry) -> float:
        return ACCURACY_MARGIN if is_share(self._quality) else LOSS_MARGIN * abs(best.value(self._quality))

    def _is_equivalent(self, best: Entry, found: Difference, noise: Noise) -> bool:
        gap, half_width = abs(found.estimate.value), noise.half_width(_EQUIVALENCE_LEVEL)
        if not is_share(self._quality):
            return gap + half_width <= self._margin(best)
        amount, dof = noise.examples
        padded = noise.examples._replace(amount=amount + _PSEUDO_DISAGREEMENTS / (dof + 1) ** 2)
        return gap + noise._replace(examples=padded).half_width(_EQUIVALENCE_LEVEL) <= self._margin(best)

    def _exceeds_min_gap(self, entry: Entry, best: Entry, seeds: int) -> bool:
        if is_on_questions(self._quality):
            return True
        # A paired test would find even rounding significant.
        least = _MIN_GAP_OF_ONE_SEED if seeds == 1 else 1e-4
        return _criterion_gap(entry, best) > least


def _criterion_gap(entry: Entry, best: Entry) -> float:
    """The gap as a fraction of the loss. Preference errors are held against a coin's, and are equal once saturated."""
    first, second = (max(each.value(best.criterion.metric), best.criterion.floor) for each in (entry, best))
    return abs(first - second) / 0.5 if best.criterion == PREFERENCE else relative_gap(first, second)


def show_margin(quality: str) -> str:
    return f"{100 * ACCURACY_MARGIN:g} points" if is_share(quality) else f"{LOSS_MARGIN:.0%}"


def show_evidence(more: MoreEvidence, quality: str) -> str:
    """Format as, for example, `200 more questions and 2 more seeds`."""
    counts = {"question" if quality == "accuracy" else "held-out example": more.examples, "seed": more.seeds}
    return " and ".join(f"{count:,} more {what}{'s' * (count > 1)}" for what, count in counts.items() if count)
