"""Choose few rows of settings that between them hold every pair of values."""

import random
from itertools import combinations, product


def pairs_in(row):
    return set(combinations(row.items(), 2))


def every_pair(factors):
    levels = [[(name, value) for value in values] for name, values in factors.items()]
    return [pair for first, second in combinations(levels, 2) for pair in product(first, second)]


def covering_rows(factors, can_run, seed=0):
    """A pair in a row that cannot run tests nothing. So such rows hold only the pairs that no other row can."""
    draw, left, rows = random.Random(seed), dict.fromkeys(every_pair(factors)), []
    for wanted in (can_run, lambda row: True):
        for pair in draw.sample(list(left), len(left)):
            if pair in left and (row := _best_row(dict(pair), factors, wanted, left, draw)):
                rows.append(row)
                for covered in pairs_in(row):
                    left.pop(covered, None)
    return rows


def _best_row(fixed, factors, wanted, left, draw):
    """From each factor's first value, which suits every other, change one at a time while that covers more."""
    row = {name: fixed.get(name, values[0]) for name, values in factors.items()}
    free = [name for name in factors if name not in fixed]
    if not wanted(row):
        others = (row | {name: value} for name in free for value in factors[name])
        if (row := next(filter(wanted, others), None)) is None:
            return None
    for name in draw.sample(free * 2, 2 * len(free)):
        options = [row | {name: value} for value in draw.sample(factors[name], len(factors[name]))]
        row = next(filter(wanted, sorted(options, key=lambda each: -len(pairs_in(each) & left.keys()))))
    return row
