"""How often the verdicts are wrong, on simulated sweeps that go through the real comparison."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from lexp.report.comparison import Comparison
from lexp.report.entries import Run
from lexp.results.folder import CellFolder
from lexp.results.record import HeldOutLosses, Result, Scores
from support.results import spec_of


class Drawn(CellFolder):
    """A cell's folder whose scores are in memory, and drawn anew for each sweep."""

    def held_out(self):
        return self.losses

    def scores(self):
        return self.marks


class Simulation:
    """Sweeps of `seeds[row]` seeds for each row. A seed shifts all of its run's scores by `spread`."""

    def __init__(self, quality, seeds, spread=1.0):
        self.quality, self.draw = quality, np.random.default_rng(0)
        self.spread = np.broadcast_to(spread, len(seeds)) * (max(seeds) > 1)
        self.runs = {
            Run(Drawn(Path("nowhere")), Result(status="ok", spec=spec_of("lora") | {"warmup": row, "seed": seed})): row
            for row, count in enumerate(seeds)
            for seed in range(count)
        }
        for run, row in self.runs.items():
            run.result.overrides = [f"warmup={row}"]

    def sweep(self, examples, behind=0.0):
        """Every row but the first is truly `behind`: in held-out loss, which is about 1, or in log odds."""
        hardness, tokens = self.draw.normal(0, 1, examples), self.draw.integers(5, 60, examples)
        for run, row in self.runs.items():
            luck, handicap = self.draw.normal(0, self.spread[row]), behind * (row > 0)
            losses = (
                1 + handicap + 0.02 * luck + 0.1 * (hardness - hardness.mean()) + self.draw.normal(0, 0.1, examples)
            )
            held_out = HeldOutLosses.model_construct(losses=losses * tokens, tokens=tokens)
            right = (self.draw.random(examples) < expit(0.2 * luck - handicap - 2 * hardness)).astype(float)
            is_scored = self.quality == "accuracy"
            vars(run.folder).update(losses=held_out, marks=Scores(marks={"test": right}) if is_scored else None)
            run.result.metrics = {"eval_loss": held_out.mean} | ({"accuracy": right.mean()} if is_scored else {})
        return Comparison(self.runs)

    def count(self, verdict, sweeps, examples=100, behind=0.0):
        return sum(verdict in self.sweep(examples, behind).verdicts.values() for _ in range(sweeps))


def is_at_most_5_percent(count, sweeps):
    return stats.binomtest(count, sweeps, 0.05, alternative="greater").pvalue > 0.01


SWEEPS = [150, pytest.param(2000, marks=pytest.mark.exhaustive)]


@pytest.mark.slow
@pytest.mark.parametrize("sweeps", SWEEPS)
@pytest.mark.parametrize("quality", ["eval_loss", "accuracy"])
@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize("rows", [2, 9, 24])
def test_equal_rows_are_called_worse_in_at_most_5_percent_of_sweeps(rows, seeds, quality, sweeps):
    assert is_at_most_5_percent(Simulation(quality, [seeds] * rows).count("worse", sweeps), sweeps)


@pytest.mark.slow
@pytest.mark.parametrize("sweeps", SWEEPS)
@pytest.mark.parametrize(
    ("seeds", "spread"), [([3, 1], 3), ([3] * 9, [10, 10, 3, 3, 1, 1, 0, 0, 0])], ids=["seeds", "noise"]
)
def test_so_are_rows_with_unequal_seeds_or_noise(seeds, spread, sweeps):
    assert is_at_most_5_percent(Simulation("eval_loss", seeds, spread).count("worse", sweeps), sweeps)


@pytest.mark.parametrize(("quality", "behind"), [("eval_loss", 0.25), ("accuracy", 2.5)])
@pytest.mark.parametrize("seeds", [1, 3])
def test_a_real_gap_is_found(seeds, quality, behind):
    assert Simulation(quality, [seeds] * 4).count("worse", 40, behind=behind) >= 36


def test_rows_are_tied_only_if_they_are_truly_within_the_margin():
    simulation = Simulation("eval_loss", [1, 1])
    assert simulation.count("tied", 50, examples=4000) >= 45
    assert is_at_most_5_percent(simulation.count("tied", 200, examples=4000, behind=0.0101), 200)


def test_the_examples_asked_for_settle_about_half_of_such_sweeps():
    simulation, settled = Simulation("eval_loss", [1, 1]), []
    while len(settled) < 60:
        comparison = simulation.sweep(100, behind=0.02)
        if more := comparison.tests.more_evidence(comparison.ranking[1]):
            again = simulation.sweep(100 + more.examples, behind=comparison.gaps[comparison.ranking[1]].value)
            settled.append("inconclusive" not in again.verdicts.values())
    assert 0.4 <= np.mean(settled) <= 0.85
