"""Tell whether the first rows of a data set are unlike the rest, as they are in a sorted file."""

import numpy as np
from numpy.typing import NDArray

from lexp.data.store import TokenStore

_ROWS_COMPARED, _SHUFFLES, _BUCKETS = 300, 200, 509
# With many rows, even a slight drift beats every shuffle, so a gap must also be this much larger than theirs.
_LEAST_TOKEN_GAP, _LEAST_LENGTH_GAP = 0.1, np.log(1.5)


def how_unlike(store: TokenStore, first: NDArray[np.intp], rest: NDArray[np.intp]) -> str | None:
    """What differs between these two sets of entries, by a permutation test on a sample of each."""
    if not len(first) or not len(rest):
        return None
    random = np.random.RandomState(0)
    first, rest = (random.permutation(side)[:_ROWS_COMPARED] for side in (first, rest))
    both = np.concatenate([first, rest])
    # A row of weights times a column of values is the difference between the two sides' means.
    sides = np.concatenate([np.full(len(first), 1 / len(first)), np.full(len(rest), -1 / len(rest))])
    weights = np.stack([sides, *(random.permutation(sides) for _ in range(_SHUFFLES))])

    def stands_out(gaps: NDArray[np.floating], least: float) -> bool:
        return bool(gaps[0] > max(gaps[1:].max(), gaps[1:].mean() + least))

    shares = np.stack([_token_shares(store, position) for position in both])
    if stands_out(np.abs(weights @ shares).sum(axis=1) / 2, _LEAST_TOKEN_GAP):
        return "the text that they train"
    if stands_out(np.abs(weights @ np.log(store.index["uncut_length"][both])), _LEAST_LENGTH_GAP):
        return "length"
    return None


def _token_shares(store: TokenStore, position: int) -> NDArray[np.floating]:
    ids, trained = store[position]
    return np.bincount(ids[trained] % _BUCKETS, minlength=_BUCKETS) / np.count_nonzero(trained)
