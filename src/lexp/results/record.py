"""The versioned records in a cell's folder: its result, progress and scores."""

import math
from collections import Counter
from collections.abc import Mapping
from enum import StrEnum
from itertools import accumulate
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from lexp.results.metrics import METRICS, of_set, of_source

SCHEMA = 1
REVISION = 3
"""Raised with a correction that may change what a cell of the same identity computes. See `sweep.outdated`."""

Status = Literal["ok", "oom", "unsupported", "diverged", "timeout", "failed", "interrupted", "pruned"]


class Pause(BaseModel):
    """What a search measured when it paused a cell after `step` of its `steps`. It never changes."""

    step: int
    steps: int
    eval_loss: float
    metrics: dict[str, float] = {}
    """The task's other held-out metrics."""
    tokens_per_sec: float | None = None
    speed_noise: float | None = None
    """The speed's relative standard error, if enough steps were timed."""
    memory_peak_bytes: int | None = None


class DataUse(BaseModel):
    """A data set that a cell trained or was scored on, in the terms of MLflow's inputs."""

    name: str
    context: str
    """`training`, `validation`, `test` or `forgetting`."""
    digest: str
    """A hash of its files' content."""
    source_type: str
    source: dict[str, Any]


class Result(BaseModel):
    """How a cell ended, and what it measured. What was not measured is None."""

    # A later release's extra fields survive when this one rewrites the record.
    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    version: int = Field(default=SCHEMA, alias="schema")
    revision: int = 0
    """The `REVISION` that made it, or under which it was found to hold."""
    status: Status = "interrupted"
    error: str | None = None
    overrides: list[str] = []
    notes: list[str] = []
    """What a reader of these metrics should know, such as a fallback or a stall."""
    metrics: dict[str, int | float | None] = dict.fromkeys(METRICS)
    ranks: list[dict[str, int]] = []
    """Each rank's memory, under a strategy."""
    predicted_bytes: dict[str, int] = {}
    """The predicted peak's weights, gradients, optimizer state, activations and logits."""
    dimensions: dict[str, int] = {}
    """The model's layers, width, vocabulary, and parameters in its blocks' matrices and in its embeddings."""
    pauses: list[Pause] = []
    """In the order of their steps. A `pruned` cell stopped at the last."""
    undecided: bool = False
    """Whether `pruned` is provisional, since the search has yet to decide if the cell continues."""
    lr_auto: bool = False
    """Whether `lr=auto` chose its learning rate."""
    timed_for: str | None = None
    """If the cell was only timed, the identity of the equivalent cell that trains in its place."""
    spec: dict[str, Any] = {}
    environment: dict[str, Any] = {}
    datasets: list[DataUse] = []
    cell: str = ""
    """The cell's identity."""
    lineage: str = ""
    """The identity, leaving out the number of devices."""
    uid: str = ""
    """Stays when a cell is retried or resumed, and changes when it is rerun."""
    sweep: str | None = None
    """The id of the sweep that trained it."""
    title: str | None = None
    """Its label, or what told it from the other cells of that sweep."""
    mlflow_run_id: str | None = None
    started_at: float | None = None
    ended_at: float | None = None

    @field_validator("metrics")
    @classmethod
    def _with_every_metric(cls, metrics: dict[str, int | float | None]) -> dict[str, int | float | None]:
        """Fill in the metrics that an earlier release did not have."""
        return dict.fromkeys(METRICS) | metrics

    @property
    def source(self) -> str | None:
        """The format that it was imported from. Its `spec` then holds only what that file says."""
        return self.spec.get("source")

    @property
    def stop(self) -> Pause | None:
        """The pause at which a pruned cell stopped."""
        return self.pauses[-1] if self.status == "pruned" and self.pauses else None

    def measure(self, metrics: Mapping[str, float | None]) -> None:
        for name, value in metrics.items():
            self.metrics[name] = value if value is None or math.isfinite(value) else None

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class Phase(StrEnum):
    STARTING = "starting"
    LOADING = "loading the model"
    TRAINING = "training"
    EVALUATING = "evaluating"
    ANSWERING = "answering"
    MEASURING_FORGETTING = "measuring forgetting"
    CHECKPOINTING = "saving a checkpoint"
    SAVING = "saving"


class Progress(BaseModel):
    """An unfinished cell: what it is doing, and its record so far."""

    phase: Phase = Phase.STARTING
    detail: str = ""
    steps: int | None = None
    draft: Result

    @field_validator("phase", mode="before")
    @classmethod
    def _without_detail(cls, phase: object) -> object:
        """Read lexp 0.2's `answering` phase, whose text included the count of questions."""
        return Phase.ANSWERING if str(phase).startswith("answering ") else phase

    @property
    def description(self) -> str:
        return f"{self.phase} {self.detail}".strip()


class HeldOutLosses(BaseModel):
    """Each held-out example's summed loss and trained tokens, for paired comparisons."""

    losses: list[float]
    tokens: list[int]
    metrics: dict[str, float] = {}
    """The task's other held-out metrics."""
    ranked_by: str = "eval_loss"
    """The metric that cells are ranked by, of which less is better. Tasks whose losses differ have one in common."""
    ranked: list[float] = []
    """Each example's value of it, if it is not the loss."""

    @property
    def ranking(self) -> "HeldOutLosses":
        """Each example's value of `ranked_by`, in the form of losses."""
        return HeldOutLosses(losses=self.ranked, tokens=[1] * len(self.ranked)) if self.ranked else self

    @property
    def mean(self) -> float:
        return math.fsum(self.losses) / sum(self.tokens)

    def by_source(self, metric: str, sizes: Mapping[str, int]) -> dict[str, float]:
        """Each source's mean, as a metric of that source. `sizes` counts the sources' examples, in their order."""
        spans = (slice(end - size, end) for size, end in zip(sizes.values(), accumulate(sizes.values()), strict=True))
        means = (math.fsum(self.losses[span]) / sum(self.tokens[span]) for span in spans)
        return {of_source(metric, source): mean for source, mean in zip(sizes, means, strict=True)}


class Prediction(BaseModel):
    split: str
    prompt: str
    reference: str
    prediction: str
    score: float


class ClassPredictions(BaseModel):
    """Each example's true and predicted class, as a position in `names`."""

    names: list[str]
    true: list[int]
    predicted: list[int]

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the classes that are true of some example or predicted for one, as in scikit-learn."""
        right = Counter(true for true, predicted in zip(self.true, self.predicted, strict=True) if true == predicted)
        return fmean(2 * right[each] / count for each, count in Counter(self.true + self.predicted).items())


class SetScores(BaseModel):
    """The scores on one named test set."""

    fingerprint: str
    """Equal for two cells if they were asked the same questions in the same order, and scored alike."""
    marks: list[float]
    norm_marks: list[float] = []
    """For multiple choice: each question's score when a choice's log-probability is divided by its length."""
    classes: ClassPredictions | None = None

    def metrics(self) -> dict[str, float]:
        found = {"accuracy": fmean(self.marks)}
        found |= {"accuracy_norm": fmean(self.norm_marks)} if self.norm_marks else {}
        return found | ({"macro_f1": self.classes.macro_f1} if self.classes else {})


class Scores(BaseModel):
    """The scores measured once training has ended."""

    marks: dict[str, list[float]] = {}
    """Each question's score, for the splits `validation` and `test`."""
    classes: dict[str, ClassPredictions] = {}
    """For the same splits, if the task is to classify."""
    sets: dict[str, SetScores] = {}
    """The named test sets, in the order that they were given."""
    unrelated_loss: float | None = None

    def accuracy(self, split: str) -> float | None:
        return fmean(self.marks[split]) if split in self.marks else None

    def macro_f1(self, split: str) -> float | None:
        return self.classes[split].macro_f1 if split in self.classes else None

    def by_set(self, when: str = "") -> dict[str, float]:
        """The named sets' metrics. `when` is `_before` for an untrained model's."""
        return {
            of_set(metric + when, name): value
            for name, scores in self.sets.items()
            for metric, value in scores.metrics().items()
        }

    @property
    def reported_split(self) -> str:
        return "test" if "test" in self.marks else "validation"


class Baseline(BaseModel):
    """The held-out losses and scores of the model before training, with no adapter."""

    held_out: HeldOutLosses
    scores: Scores


SEARCH_COLUMNS = ("lr_auto", "only_timed", "undecided", "stopped_at_step", "stopped_eval_loss")


def search_columns(result: Result) -> dict[str, float | None]:
    """Return the values of `SEARCH_COLUMNS`, and a blank `lr` for a cell that was only timed."""
    stop, is_timed = result.stop, result.timed_for is not None
    values = result.lr_auto, is_timed, result.undecided, stop.step if stop else None, stop.eval_loss if stop else None
    return dict(zip(SEARCH_COLUMNS, values, strict=True)) | ({"lr": None} if is_timed else {})
