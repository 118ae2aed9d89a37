"""Compare evaluations as a sweep's cells are compared, less all that is about training them."""

from collections.abc import Sequence

from lexp.inference.saved import SavedModel
from lexp.report.comparison import Comparison
from lexp.report.entries import Entry, Run, collapse_seeds
from lexp.report.lr_tuning import Setting
from lexp.results.labels import title_of
from lexp.results.record import REVISION, Result
from lexp.spec.schema import Spec
from lexp.utils.secrets import redact, redact_settings

_LONGEST_LABEL = 60


class EvaluationComparison(Comparison):
    """Every row competes, whatever its learning rate, and has no costs."""

    is_of_training = False

    def __init__(self, runs: Sequence[Run]) -> None:
        super().__init__(runs)
        for entry in self.entries:
            entry.settings = {"label": entry.first.spec["label"]}
        self.warnings = [
            each.replace(", or try a lower lr", "") for each in self.warnings if "learning rate" not in each
        ]
        if self.ranking and self._tokens_differ:
            self.warnings.append(
                "These models read different tokens, so compare their accuracies and not their losses."
            )

    def _tuned(self) -> list[Entry]:
        self.setting_of = {entry: Setting([entry]) for entry in self.entries}
        self.settings, self.untuned = list(self.setting_of.values()), []
        return [entry for entry in self.entries if entry.ok]

    @property
    def _tokens_differ(self) -> bool:
        return len({entry.first.environment["held_out"] for entry in self.entries if entry.ok}) > 1

    @property
    def losses_differ(self) -> bool:
        """So that a loss on other tokens breaks no tie in accuracy."""
        return super().losses_differ or self._tokens_differ

    @property
    def metrics(self) -> list[str]:
        return [metric for metric in super().metrics if any(entry.has(metric) for entry in self.entries)]


def draft_results(models: Sequence[SavedModel], defaults: Spec) -> list[Result]:
    """A result for each model, with no metrics yet. Cells keep a report's names and rows of seeds."""
    cells = {saved: Run(saved.cell, saved.result) for saved in models if saved.cell and saved.result}
    entries = collapse_seeds(cells.values()) if cells else []
    labels = {run: entry.label for entry in entries for run in entry.runs}
    if any(len(label) > _LONGEST_LABEL for label in labels.values()):  # As for cells of different sweeps.
        labels = {run: f"{entry.first.cell[:8]} {title_of(entry.first)}" for entry in entries for run in entry.runs}
    drafts = []
    for saved in models:
        if run := cells.get(saved):
            spec, row = run.result.spec | {"label": labels[run]}, run.row_key
        else:  # A rate of 0 shows as none.
            own = {"model": saved.model.model_dump(mode="json"), "lr": 0, "label": saved.name}
            spec, row = redact_settings(defaults.model_dump(mode="json") | own), redact(saved.name)
        drafts.append(Result(revision=REVISION, spec=spec, title=spec["label"], environment={"row": row}))
    return drafts
