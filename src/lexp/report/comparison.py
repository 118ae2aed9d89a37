"""Rank rows on quality, each setting at its best learning rate, after checking that they are comparable."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property

from lexp.report.costs import add_scaling_efficiency, cost_leaders, device_count, mfu_peaks_differ, ranked
from lexp.report.entries import OWN_SOURCE, Entry, Run, collapse_seeds, untrained_rows
from lexp.report.lr_tuning import abridged, group_settings, tuning_warnings, untuned_settings
from lexp.report.measures import ONLY_IF_MEASURED, TABLE_METRICS, depends_on_loss, is_foreign
from lexp.report.preferences import length_warnings, preference_warnings
from lexp.report.questions import MACRO_F1
from lexp.report.standings import Standing, standings
from lexp.report.verdicts import SignificanceTests, Verdict
from lexp.results.corrections import why_step_is_outdated
from lexp.results.damage import left_out
from lexp.results.folder import CellFolder
from lexp.results.labels import short_path
from lexp.results.metrics import set_of, source_of
from lexp.results.ranking import PREFERENCE, meaning_of

_ASKED = ("questions", "scorer", "max_new_tokens")
_IMPORT_METRICS = ("memory_reserved_max_bytes", "train_loss", "step_time_sec")
_TRAINED_WITH = {"training_data": "training data", "tokenizer": "tokenizer", "budget": "number of examples trained on"}


class Comparison:
    """The ranking, verdicts and warnings of a set of cells. `unreadable` are those that had to be left out."""

    is_of_training = True
    """False for models that were only scored, to which advice on seeds and learning rates does not apply."""

    def __init__(
        self, runs: Iterable[Run], warnings: Iterable[str] = (), unreadable: Sequence[CellFolder] = ()
    ) -> None:
        self.warnings, self.unreadable = list(warnings), unreadable
        self.entries = collapse_seeds(runs)
        self.runs = [run for entry in self.entries for run in entry.runs]
        add_scaling_efficiency(self.entries)
        self.settings = group_settings(self.entries)
        self.setting_of = {entry: setting for setting in self.settings for entry in setting.entries}
        self.untuned = untuned_settings(self.settings)
        self.unsettled = [setting for setting in self.settings if setting.is_unsettled]
        self.verdicts: dict[Entry, Verdict] = {}
        self.why_unranked: str | None = None
        """Why rows that have a quality cannot be compared on it."""
        self.sources = list(dict.fromkeys(entry.source for entry in self.entries))
        """The names by which `--source` selects the rows."""
        self.source_warning: str | None = None
        same_source = self._same_source()
        self.cost_candidates = [entry for entry in same_source if self._represents_its_setting(entry)]
        """The rows that may be called fastest or smallest."""

        finished = [entry for entry in same_source if entry.ok and not entry.only_timed]
        judged = finished or [entry for entry in self.entries if entry.has("accuracy")]
        self.quality = "accuracy" if judged and all(entry.has("accuracy") for entry in judged) else "eval_loss"
        is_imported = any(entry.first.source for entry in finished)
        tuned = ranked(finished, self.quality) if is_imported else self._tuned()
        if self.quality != "accuracy" and len(criteria := {e.criterion for e in tuned or same_source}) == 1:
            self.quality = criteria.pop().metric
        self.lost_seeds = {entry: lost for entry in tuned if (lost := self.setting_of[entry].lost_seeds(entry))}
        """The diverged seeds that count against a row."""
        self.ranking = sorted(tuned, key=self._sort_key) if self._comparable(tuned) else []
        """Best first, and rows with diverged seeds last. Empty if the rows cannot be compared."""
        steady = [entry for entry in self.ranking if entry not in self.lost_seeds]
        self.tests = SignificanceTests([] if is_imported else steady, self.quality)
        self.gaps = self.tests.gaps
        self.verdicts |= self.tests.verdicts | dict.fromkeys(self.lost_seeds, "unstable")
        had_rivals = self.verdicts or any(entry.stop for entry in self.entries)
        if len(steady) == 1 and had_rivals and not self.unsettled:
            self.verdicts[steady[0]] = "best"
        self._add_caveats(is_imported)
        self.warnings += preference_warnings(self.leaders if self.ranking else tuned) + length_warnings(self.ranking)

        self.best = cost_leaders(self.cost_candidates) | {
            self.quality: self.leaders if "worse" in self.verdicts.values() else []
        }
        self.untrained = untrained_rows(finished)
        # Test scores never choose a learning rate, so they do not compare the rates of one setting.
        are_rates = len({self.setting_of[entry] for entry in tuned}) == 1 and len({entry.lr for entry in tuned}) > 1
        self.standings = standings(finished, [] if are_rates else [e for e in tuned if e not in self.lost_seeds])
        """The tests on macro-F1 and on the named test sets."""
        self.best[MACRO_F1] = self.by_macro_f1.starred if self.by_macro_f1 else []
        if names := dict.fromkeys(set_of(metric) for metric in self.scored_apart if set_of(metric)):
            self.warnings.append(
                f"These cells were asked different questions under one name, and are compared only with those that "
                f"were asked the same: {abridged([*map(str, names)])}."
            )
        if mfu_peaks_differ([entry for entry in same_source if entry.ok]):
            self.best["mfu"] = []
            self.warnings.append("These cells took MFU against different peak rates of one device. Compare TFLOPs.")

    @property
    def leaders(self) -> list[Entry]:
        """The top row, and those that are not shown to be worse."""
        return self.ranking[:1] + [e for e in self.ranking[1:] if self.verdicts.get(e) in ("tied", "inconclusive")]

    @property
    def has_seeds(self) -> bool:
        return bool(self.lost_seeds) or any(len(entry.runs) > 1 for entry in self.entries)

    @property
    def metrics(self) -> list[str]:
        """The metric columns of the exported table."""
        criteria = dict.fromkeys(entry.criterion for entry in self.entries)
        ranked_by = [criterion.metric + when for criterion in criteria for when in ("_before", "")]
        shown = [
            metric
            for metric in TABLE_METRICS
            if metric in ranked_by or metric not in ONLY_IF_MEASURED or any(e.has(metric) for e in self.entries)
        ]
        after = shown.index("eval_loss") + 1
        shown[after:after] = [metric for metric in self.source_metrics if metric.startswith("eval_loss/")]
        shown[after:after] = [metric for metric in ranked_by if metric not in shown]
        if list(criteria) == [PREFERENCE]:
            shown = [metric for metric in shown if not depends_on_loss(metric)]
        if imports := [entry for entry in self.entries if entry.first.source]:
            shown += [metric for metric in _IMPORT_METRICS if any(entry.has(metric) for entry in imports)]
            shown += dict.fromkeys(name for entry in imports for name in entry.estimates if is_foreign(name))
            shown = [metric for metric in shown if any(metric in entry.estimates for entry in self.entries)]
        has_layouts = any(device_count(entry) > 1 for entry in self.entries)
        return [metric for metric in shown if has_layouts or metric != "tokens_per_sec_per_device"]

    @property
    def source_metrics(self) -> list[str]:
        """The metrics of the sources of mixtures."""
        return list(dict.fromkeys(metric for entry in self.entries for metric in entry.estimates if source_of(metric)))

    @property
    def scored_apart(self) -> list[str]:
        """The metrics of `standings` that some rows measured on other questions than the rest."""
        return [metric for metric, count in Counter(each.metric for each in self.standings).items() if count > 1]

    @property
    def by_macro_f1(self) -> Standing | None:
        """The rows' standing in macro-F1, if they can all be compared."""
        found = [standing for standing in self.standings if standing.metric == MACRO_F1]
        return found[0] if len(found) == 1 and self.ranking else None

    @property
    def losses_differ(self) -> bool:
        """Whether the finished rows' held-out losses are those of different tasks, or of different `task.beta`."""
        return len({entry.loss_key for entry in self.entries if entry.ok}) > 1

    @property
    def why_apart(self) -> str:
        """What follows from the rows having several sources."""
        what = "only lexp's own are ranked" if OWN_SOURCE in self.sources else "none is ranked"
        return f"These results come from different tools, so {what}."

    @cached_property
    def timed_rows(self) -> dict[Entry, list[Entry]]:
        """Map a ranked row to the rows that were only timed, in whose place it trained."""
        timed: dict[Entry, list[Entry]] = {}
        for entry in self.entries:
            if entry.ok and entry.only_timed and (trained := self.trained_for(entry)):
                timed.setdefault(trained, []).append(entry)
        return timed

    def named_by(self, timed: Entry) -> Entry | None:
        """Find the row of the cell that a row which was only timed names in `timed_for`."""
        return next((e for e in self.entries if any(run.result.cell == timed.first.timed_for for run in e.runs)), None)

    def trained_for(self, timed: Entry) -> Entry | None:
        """The ranked row that trained in the place of a row that was only timed.

        If the cell that it names could not run, another that learns the same has taken over.
        """
        if (named := self.named_by(timed)) is None:
            return None
        alike = [entry for entry in self.ranking if entry.runs[0].recipe_key == named.runs[0].recipe_key]
        return min(alike, key=lambda entry: self.setting_of[entry] is not self.setting_of[named], default=None)

    def _same_source(self) -> list[Entry]:
        """Return the rows that may compete. Other tools ran on their own data and rules, so sources never mix."""
        if len(self.sources) == 1:
            return self.entries
        self.source_warning = (
            f"{self.why_apart} To report on one, give lexp report --source and its name: {', '.join(self.sources)}."
        )
        self.warnings.append(self.source_warning)
        if OWN_SOURCE not in self.sources:
            self.why_unranked = "these results come from different tools"
        return [entry for entry in self.entries if not entry.first.source]

    def _represents_its_setting(self, entry: Entry) -> bool:
        """Whether the row competes on cost. The learning rate changes no cost, so only one per setting does."""
        shown = self.setting_of[entry].shown
        return entry is shown or (entry.ok and entry.lr == shown.lr)

    def _sort_key(self, entry: Entry) -> tuple[float, ...]:
        """Order by diverged seeds, then quality. Speed breaks ties within rounding, as between batch sizes."""
        lost = len(self.lost_seeds.get(entry, ()))
        accuracy = entry.value("accuracy") if self.quality == "accuracy" else 0
        metric = entry.criterion.metric
        is_shared = self.quality != "accuracy" or entry.criterion == PREFERENCE or not self.losses_differ
        loss = round(entry.value(metric), 4) if entry.has(metric) and is_shared else 0
        speed = entry.value("tokens_per_sec") if entry.has("tokens_per_sec") else 0
        return lost / (lost + len(entry.runs)), -accuracy, loss, -speed

    def _tuned(self) -> list[Entry]:
        """Return each setting's rows at its chosen learning rate, and mark the rest `other rate`."""
        self.warnings += tuning_warnings(self.settings)
        scored = [setting for setting in self.settings if setting.chosen]
        finished = [entry for setting in scored for entry in setting.finished]
        others = [entry for entry in finished if entry.lr != self.setting_of[entry].shown.lr]
        if others and len(scored) == 1 and not scored[0].is_searched:  # Only learning rates are being compared.
            self.quality = "eval_loss"
            return finished
        self.verdicts |= dict.fromkeys(others, "other rate")
        return [entry for entry in finished if entry not in self.verdicts]

    def _comparable(self, entries: Sequence[Entry]) -> bool:
        def differs(key: str) -> bool:
            return len({entry.first.environment.get(key) for entry in entries}) > 1

        if why := _why_tasks_differ(entries, self.quality):
            self.why_unranked = why
            self.warnings.append(f"{why.capitalize()}, so they are not ranked. Sweep, or report on, each kind alone.")
            return False
        if unequal := [name for key, name in _TRAINED_WITH.items() if differs(key)]:
            self.warnings.append(f"These cells differ in their {' and '.join(unequal)}, not only in how they train.")
        results = [run.result for entry in entries for run in entry.runs]
        if why := next(filter(None, map(why_step_is_outdated, results)), None):
            self.warnings.append(f"An earlier release trained some of these cells, and {why}. Repeat their command.")
        rules = {result.revision >= 1 for result in results if result.environment.get("scorer") == "final_number"}
        has_older_rules = self.quality == "accuracy" and len(rules) > 1
        if has_older_rules:
            self.warnings.append("An earlier release scored some of these cells. Repeat their command to check them.")
        elif not any(map(differs, _ASKED if self.quality == "accuracy" else ["held_out"])):
            return True
        named = {"accuracy": ("questions or rules", "accuracies"), PREFERENCE.metric: ("answers", "preference errors")}
        on, what = named.get(self.quality, ("tokens", "losses"))
        self.why_unranked = f"these cells were scored on different {on}"
        self.warnings.append(f"{self.why_unranked.capitalize()}, so their {what} are not comparable.")
        if self.source_metrics and len({str(entry.runs[0].settings.get("data.path")) for entry in entries}) > 1:
            self.warnings[-1] += (
                " To compare mixtures, list every source in each and vary data.weights, which may be 0, "
                "or give them one data.eval_path."
            )
        return False

    def _add_caveats(self, is_imported: bool) -> None:
        if is_imported and len(self.ranking) > 1:
            self.warnings.append("Imported results hold no scores for each question, so their gaps may be noise.")
        if self.lost_seeds:
            names = [
                f"{self.setting_of[entry].label} ({len(lost)} of {len(lost) + len(entry.runs)} seeds)"
                for entry, lost in self.lost_seeds.items()
            ]
            self.warnings.append(
                f"Seeds diverged in {abridged(names)}. The figures shown are the survivors', so such a row ranks "
                "below every row that finished all its seeds."
            )
        tuned = [entry for entry in self.ranking if len(self.setting_of[entry].lrs) > 1]
        scores = tuned[0].runs[0].scores if tuned and self.quality == "accuracy" else None
        if tuned and not (scores and scores.reported_split == "test"):
            self.warnings.append(
                "Learning rates were chosen on the held-out examples that also score them, which flatters a setting "
                "the more rates it tried. Accuracy on a test set (data.test_path) is free of that."
            )


def _why_tasks_differ(entries: Sequence[Entry], quality: str) -> str | None:
    """Accuracy means the same under any loss, but a preference cell is only ever ranked among its like."""
    if len({entry.criterion == PREFERENCE for entry in entries}) > 1:
        return "some of these cells were tuned on preference error and others on their loss"
    if quality != "accuracy" and len({meaning_of(entry.first) for entry in entries}) > 1:
        return "these cells have different tasks, or settings of a task, whose held-out losses mean different things"
    return None


def damage_warnings(runs: Sequence[Run], unreadable: Sequence[CellFolder] = ()) -> list[str]:
    partial = [
        f"{short_path(file)} is damaged, so the curves, intervals or verdicts that need it are incomplete. "
        + ("Remove its folder and import it again." if run.result.source else "rerun=true trains the cell again.")
        for run in runs
        for file in run.damaged_files
    ]
    return [*map(left_out, unreadable), *partial]
