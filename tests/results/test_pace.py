import random

from lexp.results.pace import uneven_pace


def steps(times, tokens=None):
    tokens = tokens or [100] * len(times)
    pairs = enumerate(zip(times, tokens, strict=True), start=1)
    return [{"step": n, "step_time_sec": t, "tokens": k, "warmup": n == 1} for n, (t, k) in pairs]


def test_a_slow_first_step_is_only_warm_up():
    assert uneven_pace(steps([30] + [1] * 9)) is None


def test_one_slow_step_is_a_stall():
    assert uneven_pace(steps([2] + [1] * 5 + [3.1] + [1] * 13)).startswith("Stall: step 7 took 3.1×")


def test_a_lasting_change_is_a_slowdown_even_if_it_covers_most_of_the_run():
    assert uneven_pace(steps([1] * 5 + [15] * 25)).startswith("Slowdown: ")


def test_steps_of_unequal_size_are_neither():
    draw = random.Random(0)
    tokens = [draw.choice([10, 100, 1000]) for _ in range(200)]
    assert uneven_pace(steps([0.5 + 0.004 * count for count in tokens], tokens)) is None


def test_jitter_in_very_short_steps_is_neither():
    assert uneven_pace(steps([0.01] * 9 + [0.1])) is None
