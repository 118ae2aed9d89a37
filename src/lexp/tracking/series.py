"""Thin a long series as it grows, keeping its first and last points and its spikes."""

import math
from operator import itemgetter

BUCKETS = 1000
"""A series is cut into this many runs of steps, each of which keeps its lowest and its highest point."""
_WHOLE_UP_TO = 2 * BUCKETS
_MAX_GROWTH = 10

Point = tuple[int, float]
"""A step and its value."""


def bucket_width(first: int, latest: int, planned: int | None) -> int:
    """The steps in one bucket. A running cell's `planned` steps count only so far, since it may stop early."""
    seen = latest - first + 1
    expected = min(planned - first + 1, _MAX_GROWTH * seen) if planned and seen > _WHOLE_UP_TO else seen
    return math.ceil(max(seen, expected, 1) / BUCKETS)


class ThinnedSeries:
    """Takes points in the order of their steps, and returns those to keep in that order too."""

    def __init__(self, sent_up_to: int | None = None) -> None:
        """Steps up to `sent_up_to` are passed over: a resumed cell repeats them, and so does a resumed delivery."""
        self._latest = sent_up_to
        self._bucket: list[Point] = []

    def add(self, step: int, value: float, width: int) -> list[Point]:
        if self._latest is None:
            self._latest = step
            return [(step, value)]
        if step <= self._latest:
            return []
        self._latest = step
        kept = self.close_before(step, width)
        self._bucket.append((step, value))
        return kept + self._extremes() if width <= 2 else kept

    def close_before(self, step: int, width: int) -> list[Point]:
        """Close the open bucket if this step lies beyond it."""
        return self._extremes() if self._bucket and step >= self._bucket[0][0] + width else []

    def end(self) -> list[Point]:
        last = self._bucket[-1:]
        return sorted({*self._extremes(), *last})

    def _extremes(self) -> list[Point]:
        bucket, self._bucket = self._bucket, []
        if len(bucket) <= 2:
            return bucket
        return sorted({min(bucket, key=itemgetter(1)), max(bucket, key=itemgetter(1))})
