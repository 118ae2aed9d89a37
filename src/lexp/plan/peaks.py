"""The peak in each phase of a step, and the same for a deeper model."""

Parts = dict[str, int]
"""Bytes for each of `forecast.PARTS`."""
Peaks = dict[str, Parts]
"""By phase. A name ends with how many times its phase has been entered."""

HEAD, UPDATE = "head", "update"
DEPTHS = 2, 3
"""The fewest blocks among which the first and the last differ, and one more."""


def at_depth(depth: int, shallow: int, deeper: int) -> int:
    """For a figure that each block adds to alike, from its values at the two `DEPTHS`."""
    return shallow + (depth - DEPTHS[0]) * (deeper - shallow)


def peaks_at_depth(depth: int, shallow: Peaks, deeper: Peaks) -> Peaks:
    """Each phase grows at its own rate, so the highest of a shallow model need not be that of a deep one."""
    return {
        phase: {part: max(0, at_depth(depth, size, deeper[phase][part])) for part, size in parts.items()}
        for phase, parts in shallow.items()
        if phase in deeper
    }


def highest(peaks: Peaks) -> Parts:
    return max(peaks.values(), key=lambda parts: sum(parts.values()))
