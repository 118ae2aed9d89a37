"""Which cells are best at something, beyond the noise."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from lexp.results.record import HeldOutLosses

Item = TypeVar("Item")

SIGMAS = 2
# Steps within one run cannot show how much two processes differ, so these are the least that count.
MIN_SPEED_GAP = 0.05
MIN_MEMORY_GAP = 0.01
MIN_LOSS_GAP = 0.005


def leaders(ranked: Sequence[Item], differ: Callable[[Item, Item], bool]) -> list[Item]:
    """Of items ranked best first: the best and its ties, if all of them are clear of all the rest."""
    for size in range(1, len(ranked)):
        top, rest = ranked[:size], ranked[size:]
        if size > 1 and differ(top[0], top[-1]):
            break
        if all(differ(leader, other) for leader in reversed(top) for other in rest):
            return list(top)
    return []


def relative_gap(first: float, second: float) -> float:
    return abs(first - second) / max(abs(first), abs(second)) if first != second else 0.0


def speeds_differ(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Each is a rate and its relative standard error."""
    return relative_gap(first[0], second[0]) > max(MIN_SPEED_GAP, SIGMAS * math.hypot(first[1], second[1]))


def losses_differ(first: HeldOutLosses, second: HeldOutLosses) -> bool:
    """A paired test over the held-out examples, which both were scored on."""
    from scipy.special import stdtrit

    count, gap = len(first.tokens), first.mean - second.mean
    if count < 3 or relative_gap(first.mean, second.mean) <= MIN_LOSS_GAP:
        return False
    examples = zip(first.losses, second.losses, first.tokens, strict=True)
    squares = sum((one - other - gap * tokens) ** 2 for one, other, tokens in examples)
    error = math.sqrt(squares * count / (count - 1)) / sum(first.tokens)
    return bool(abs(gap) > stdtrit(count - 1, 0.975) * error)
