"""The comparison's answer, in a sentence or two."""

from collections.abc import Sequence

from lexp.report.comparison import Comparison
from lexp.report.entries import Entry
from lexp.report.measures import MEASURES
from lexp.report.ranking import ranked
from lexp.results.units import show_bytes

LIMITED = "memory_reserved_max_bytes"
"""What `memory_limit` caps."""

_TIES_NAMED = 3


def answer(comparison: Comparison) -> list[str]:
    if not any(entry.ok for entry in comparison.entries):
        return ["No cell finished. The table says why."]
    sentences = []
    if comparison.ranking:
        best, *tied = comparison.leaders
        sentences.append(f"Best quality: {best.label}, with {quality_of(comparison, best)}{_ties(tied)}.")
    for title, metric, unit in (("Fastest", "tokens_per_sec", " tokens/s"), ("Smallest", "memory_peak_bytes", "")):
        if order := ranked(comparison.rivals, metric):
            clear = comparison.best[metric]
            doubt = _ties(clear[1:]) if clear or len(order) == 1 else ", though not beyond the noise"
            sentences.append(
                f"{title}: {order[0].label}, at {MEASURES[metric].show(order[0].value(metric))}{unit}{doubt}."
            )
    return sentences or ["None of these results is ranked. The table has their figures."]


def best_within(comparison: Comparison, limit: int) -> str:
    fitting = (entry for entry in comparison.ranking if entry.has(LIMITED) and entry.value(LIMITED) <= limit)
    if (best := next(fitting, None)) is None:
        return f"No ranked cell fits within {show_bytes(limit)}."
    return f"Best within {show_bytes(limit)}: {describe_fit(comparison, best)}"


def describe_fit(comparison: Comparison, entry: Entry) -> str:
    return f"{entry.label}, with {quality_of(comparison, entry)} in {show_bytes(entry.value(LIMITED))}."


def quality_of(comparison: Comparison, entry: Entry) -> str:
    shown = MEASURES[comparison.quality].show(entry.value(comparison.quality))
    return f"an accuracy of {shown}" if comparison.quality == "accuracy" else f"a held-out loss of {shown}"


def _ties(tied: Sequence[Entry]) -> str:
    if len(tied) > _TIES_NAMED:
        return f" (tied with {len(tied)} others)"
    return f" (tied with {'; '.join(entry.label for entry in tied)})" if tied else ""
