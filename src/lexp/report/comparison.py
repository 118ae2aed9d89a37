"""Compare rows on quality: tune each one's rate, see that they are comparable, and test each against the best."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from lexp.report import statistics
from lexp.report.entries import Entry, Run, collapse_seeds
from lexp.report.measures import ONLY_IF_MEASURED, TABLE_METRICS, is_foreign
from lexp.report.ranking import cheapest, peaks_differ, ranked, relative_gap
from lexp.report.scaling import SCALING, add_scaling, devices_of
from lexp.report.statistics import Estimate

Verdict = Literal["best", "tied", "worse", "other rate"]

# A paired test would find even rounding significant. With one seed, this also stands in for the seeds' noise.
_MIN_LOSS_GAP = {"one seed": 5e-3, "several": 1e-4}
_SCORED_ON = {"eval_loss": ("held_out",), "accuracy": ("questions", "scorer", "max_new_tokens")}
_WHAT_IMPORTS_HAVE = ("memory_reserved_max_bytes", "train_loss", "step_time_sec")
_TRAINED_WITH = {"training_data": "training data", "tokenizer": "tokenizer", "budget": "number of examples trained on"}


class Untrained(NamedTuple):
    label: str
    estimates: dict[str, Estimate]


class Comparison:
    def __init__(self, runs: Iterable[Run]) -> None:
        self.entries = collapse_seeds(runs)
        add_scaling(self.entries)
        self.warnings: list[str] = []
        self.verdicts: dict[Entry, Verdict] = {}
        self.gaps: dict[Entry, Estimate] = {}
        """Each row's quality minus the best one's."""
        self.rivals = self._rivals()
        """The rows that may be called best at something."""
        finished = [entry for entry in self.rivals if entry.ok]
        judged = finished or [entry for entry in self.entries if entry.has("accuracy")]
        self.quality = "accuracy" if judged and all(entry.has("accuracy") for entry in judged) else "eval_loss"
        scored = [
            entry
            for entry in ranked(finished, "eval_loss")
            if "global_batch_asked" not in entry.first.environment and not entry.first.spec.get("trial")
        ]
        is_imported = any(entry.first.source for entry in finished)
        tuned = ranked(finished, self.quality) if is_imported else self._tuned(scored)
        self.ranking = sorted(tuned, key=self._place) if self._comparable(tuned) else []
        """Best first. Empty if the rows cannot be compared."""
        if not is_imported:
            self._test_against_the_best()
        elif len(self.ranking) > 1:
            self.warnings.append("Imported results hold no scores for each question, so their gaps may be noise.")
        self.best = cheapest(self.rivals) | {self.quality: self.leaders if "worse" in self.verdicts.values() else []}
        self.untrained = _untrained(finished)
        if peaks_differ(finished):
            self.best["mfu"] = []
            self.warnings.append("These cells took MFU against different peak rates of one device. Compare TFLOPs.")

    @property
    def leaders(self) -> list[Entry]:
        return [entry for entry in self.ranking if self.verdicts.get(entry) != "worse"][: None if self.verdicts else 1]

    @property
    def has_seeds(self) -> bool:
        return any(len(entry.runs) > 1 for entry in self.entries)

    @property
    def metrics(self) -> list[str]:
        """The table's columns."""
        shown = [m for m in TABLE_METRICS if m not in ONLY_IF_MEASURED or any(e.has(m) for e in self.entries)]
        if imports := [entry for entry in self.entries if entry.first.source]:
            shown += [metric for metric in _WHAT_IMPORTS_HAVE if any(entry.has(metric) for entry in imports)]
            shown += dict.fromkeys(name for entry in imports for name in entry.estimates if is_foreign(name))
            shown = [metric for metric in shown if any(metric in entry.estimates for entry in self.entries)]
        has_layouts = any(devices_of(entry) > 1 for entry in self.entries)
        return [metric for metric in shown if has_layouts or metric != "tokens_per_sec_per_device"]

    def explanations(self) -> list[str]:
        found = []
        if self.gaps:
            what = "accuracy" if self.quality == "accuracy" else "held-out loss"
            found.append(f"Verdicts test {what} against the best, paired on the same examples, at 95%.")
            if not all(len(entry.runs) > 1 for entry in self.ranking):
                found[-1] += " One seed cannot show the noise between seeds; seed=0,1,2 does."
        intervals = ["± is over seeds"] * self.has_seeds + ["[ ] is over questions and seeds"] * (
            "accuracy" in self.metrics and not all(entry.first.source for entry in self.entries)
        )
        if intervals:
            found.append(f"Intervals are 95%: {', and '.join(intervals)}.")
        if any(map(is_foreign, self.metrics)):
            found.append("A figure named after its source has that tool's definition, and is not ranked.")
        if SCALING in self.metrics:
            found.append("Scaling efficiency is the speed on each device, over that on the fewest devices tried.")
        if "other rate" in self.verdicts.values():
            found.append("Each setting competes with the learning rate that gave it the lowest held-out loss.")
        return found

    def _rivals(self) -> list[Entry]:
        """Another tool ran on its own data and by its own rules, so only rows of one source compete."""
        sources = {entry.first.source for entry in self.entries}
        if len(sources) == 1:
            return self.entries
        what = "only lexp's own are ranked" if None in sources else "none is ranked. Report on one source for that"
        self.warnings.append(f"These results come from different tools, so {what}.")
        return [entry for entry in self.entries if not entry.first.source]

    def _place(self, entry: Entry) -> tuple[float, ...]:
        """Of rows that differ only by rounding, as those of two batch sizes do, the faster comes first."""
        accuracy = entry.value("accuracy") if self.quality == "accuracy" else 0
        speed = entry.value("tokens_per_sec") if entry.has("tokens_per_sec") else 0
        return -accuracy, round(entry.value("eval_loss"), 4) if entry.has("eval_loss") else 0, -speed

    def _tuned(self, by_loss: Sequence[Entry]) -> list[Entry]:
        """Test scores play no part in this."""
        families: dict[str, list[Entry]] = {}
        for entry in by_loss:
            families.setdefault(entry.runs[0].alike("seed", "lr", "lr_scale"), []).append(entry)
        kept, others, at_edge, tried = [], [], [], set()
        for family in families.values():
            rates = [entry.runs[0].settings["lr"] for entry in family]
            kept += [entry for entry, rate in zip(family, rates, strict=True) if rate == rates[0]]
            others += [entry for entry, rate in zip(family, rates, strict=True) if rate != rates[0]]
            tried.add(len(set(rates)))
            if len(set(rates)) > 2 and rates[0] in (min(rates), max(rates)):
                at_edge.append(family[0].label)
        if at_edge:
            names = "; ".join(at_edge[:3]) + (f" and {len(at_edge) - 3} more" if len(at_edge) > 3 else "")
            self.warnings.append(f"The best rate is the lowest or highest tried, so a better one may exist: {names}.")
        if len(tried) > 1:
            self.warnings.append("The tuning is unequal: some settings finished at more learning rates than others.")
        if others and len(families) == 1:  # The rates are all that there is to compare.
            self.quality = "eval_loss"
            return list(by_loss)
        self.verdicts |= dict.fromkeys(others, "other rate")
        return kept

    def _comparable(self, entries: Sequence[Entry]) -> bool:
        def differs(key: str) -> bool:
            return len({entry.first.environment.get(key) for entry in entries}) > 1

        if unequal := [name for key, name in _TRAINED_WITH.items() if differs(key)]:
            self.warnings.append(f"These cells differ in their {' and '.join(unequal)}, not only in how they train.")
        if not any(map(differs, _SCORED_ON[self.quality])):
            return True
        self.warnings.append(
            "These cells were scored on different tokens, so their losses are not comparable."
            if self.quality == "eval_loss"
            else "These cells were scored on different questions or rules, so their accuracies are not comparable."
        )
        return False

    def _test_against_the_best(self) -> None:
        if len(self.ranking) < 2:
            return
        best, *others = self.ranking
        scores = Entry.marks if self.quality == "accuracy" else Entry.losses
        reference, tests = scores(best), {}
        for entry in others:
            if reference is not None and (own := scores(entry)) is not None:
                tests[entry] = statistics.paired(own, reference)
        for (entry, test), real in zip(
            tests.items(), statistics.significant([t.p_value for t in tests.values()]), strict=True
        ):
            self.gaps[entry] = test.estimate
            self.verdicts[entry] = "worse" if real and self._matters(entry, best) else "tied"
        self.verdicts[best] = "tied" if "tied" in self.verdicts.values() else "best"

    def _matters(self, entry: Entry, best: Entry) -> bool:
        least = _MIN_LOSS_GAP["several" if min(len(entry.runs), len(best.runs)) > 1 else "one seed"]
        return self.quality == "accuracy" or relative_gap(entry.value("eval_loss"), best.value("eval_loss")) > least


def _untrained(entries: Sequence[Entry]) -> list[Untrained]:
    """A row for each model that the cells started from."""
    starts: dict[tuple[object, ...], Entry] = {}
    for entry in entries:
        if entry.runs[0].folder.baseline_file.exists():
            spec, conditions = entry.first.spec, entry.first.environment
            names = spec["model"]["name"], spec["quantize"], spec["precision"]["name"], spec["data"]["name"]
            starts.setdefault((*names, conditions.get("held_out"), conditions.get("questions")), entry)
    rows = []
    for start, entry in starts.items():
        baselines = [found for run in entry.runs if (found := run.folder.baseline())]
        if not baselines:
            continue
        baselines = baselines[:1] if entry.first.spec["model"]["pretrained"] else baselines
        loss = statistics.over_seeds([baseline.held_out.mean for baseline in baselines])
        estimates = {"eval_loss_before": loss, "eval_loss": loss}
        scores = [baseline.scores for baseline in baselines]
        for metric, split in (("accuracy", scores[0].reported_split), ("eval_accuracy", "validation")):
            if split in scores[0].marks:
                estimates[metric] = statistics.accuracy(np.array([each.marks[split] for each in scores]))
        own = [str(part) for n, part in enumerate(start[:4]) if part != "none" and len({key[n] for key in starts}) > 1]
        rows.append(Untrained(" ".join(["untrained", *own]), estimates))
    return rows
