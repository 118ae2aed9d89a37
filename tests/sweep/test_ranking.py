import numpy as np
import pytest
from scipy import stats

from lexp.results.record import HeldOutLosses
from lexp.sweep.ranking import leaders, losses_differ, speeds_differ


@pytest.mark.parametrize(
    ("ranked", "best"), [([1, 5, 9], [1]), ([1, 2, 9], [1, 2]), ([1, 2], []), ([1, 2, 3, 9], []), ([1], []), ([], [])]
)
def test_leaders_are_tied_with_the_best_and_clear_of_the_rest(ranked, best):
    assert leaders(ranked, lambda a, b: abs(a - b) > 1.5) == best


def test_speeds_differ_only_beyond_their_noise():
    assert speeds_differ((100, 0.01), (80, 0.01))
    assert not speeds_differ((100, 0.15), (80, 0.01))
    assert not speeds_differ((100, 0.0), (98, 0.0))


@pytest.mark.parametrize("seed", range(20))
def test_with_equal_lengths_the_loss_comparison_is_a_paired_t_test(seed):
    draw = np.random.default_rng(seed)
    first = draw.uniform(1, 3, 12)
    second = first + draw.normal(0.15, 0.3, 12)
    both = [HeldOutLosses(losses=list(each * 7), tokens=[7] * 12) for each in (first, second)]
    assert losses_differ(*both) == (stats.ttest_rel(first, second).pvalue < 0.05)
