"""The lines under the table that say how to read it."""

from lexp.report.comparison import Comparison
from lexp.report.measures import is_foreign
from lexp.report.scaling import SCALING
from lexp.report.verdicts import show_margin

BEST = "*"


def legend_of(comparison: Comparison) -> list[str]:
    found = []
    verdicts, metrics, entries = set(comparison.verdicts.values()), comparison.metrics, comparison.entries
    if any(comparison.best.values()):
        found.append(f"{BEST} best, or not clearly behind the best. Losses are held-out.")
    if comparison.untuned:
        found.append("An untuned row ran at one learning rate, which may suit it less than others. lr=auto tunes it.")
    if comparison.gaps:
        what = "accuracy" if comparison.quality == "accuracy" else "held-out loss"
        found.append(f"Verdicts test {what} against the best, paired on the same examples, at 95% over all rows.")
        if not all(len(entry.runs) > 1 for entry in comparison.leaders):
            found[-1] += " One seed cannot show the noise between seeds; seed=0,1,2 does."
    meanings = {
        "tied": f"the same within {show_margin(comparison.quality)}",
        "inconclusive": "too little evidence to say tied or worse",
        "unstable": "a seed diverged",
    }
    if used := [f"{verdict}: {meaning}." for verdict, meaning in meanings.items() if verdict in verdicts]:
        found.append(" ".join(used))
    intervals = ["± is over seeds"] * any(len(entry.runs) > 1 for entry in entries)
    if "accuracy" in metrics and not all(entry.first.source for entry in entries):
        intervals.append("[ ] is over questions and seeds")
    if intervals:
        found.append(f"Intervals are 95%: {', and '.join(intervals)}.")
    if any(map(is_foreign, metrics)):
        found.append("A figure named after its source has that tool's definition, and is not ranked.")
    if SCALING in metrics:
        found.append("Scaling efficiency is the speed on each device, over that on the fewest devices tried.")
    if "other rate" in verdicts:
        found.append("Each setting competes with the learning rate that gave it the lowest held-out loss.")
    return found
