"""Load cells and group them into a comparison's rows. Finished cells that differ only in `seed` share a row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from lexp.report import statistics
from lexp.report.measures import LIMITED
from lexp.report.questions import OVERALL, Sample, is_on_questions, sample_of
from lexp.report.statistics import Estimate
from lexp.results import lines
from lexp.results.damage import damaged_files
from lexp.results.folder import CellFolder
from lexp.results.labels import distinguishing, label, typed_settings
from lexp.results.pace import speed_noise, uneven_pace
from lexp.results.ranking import LOSS, PREFERENCE, Criterion, criterion_of, meaning_of
from lexp.results.record import Baseline, Pause, Result, Scores
from lexp.spec.keys import SAME_RESULT, flat_settings
from lexp.utils.digest import digest

OWN_SOURCE = "lexp"
LR_KEYS = ("lr", "lr_scale")
_ONLY_FOR_TRAINING = ("model.adapter", "vision.train", "data.weights")


@dataclass(frozen=True, eq=False)
class Run:
    """One cell's result, with its other files read on demand."""

    folder: CellFolder
    result: Result

    @cached_property
    def settings(self) -> dict[str, Any]:
        return flat_settings(self.result.spec)

    @cached_property
    def steps(self) -> list[lines.Line]:
        return lines.read(self.folder.steps_file)

    @cached_property
    def scores(self) -> Scores | None:
        return self.folder.scores()

    @cached_property
    def speed_noise(self) -> float:
        return speed_noise(self.steps)

    @cached_property
    def is_uneven(self) -> bool:
        """Whether it stalled or slowed down."""
        return bool(uneven_pace(self.steps))

    @cached_property
    def damaged_files(self) -> list[Path]:
        return damaged_files(self.folder, self.result, self.steps)

    @cached_property
    def typed(self) -> dict[str, str]:
        """The overrides as typed, by key."""
        return typed_settings(self.result.overrides)

    @cached_property
    def conditions(self) -> dict[str, Any]:
        """The device, data and scoring set that it recorded. A cell that ended early has only some."""
        return {key: value for key, value in self.result.environment.items() if key != "versions"}

    @cached_property
    def setting_key(self) -> str:
        """Equal for runs whose settings differ only in the seed and the learning rate."""
        return digest({key: value for key, value in self.settings.items() if key not in ("seed", *LR_KEYS)})

    @cached_property
    def recipe_key(self) -> str:
        """Equal for runs that would learn the same, given the same seed and learning rate."""
        apart = {"seed", *LR_KEYS, *SAME_RESULT}
        return digest({key: value for key, value in self.settings.items() if key.partition(".")[0] not in apart})

    @cached_property
    def row_key(self) -> str:
        """Equal for runs that differ only in the seed."""
        return digest([self.setting_key, [self.settings.get(key) for key in LR_KEYS], self.conditions])

    @cached_property
    def task_key(self) -> str:
        """Equal for runs that train on the same loss."""
        return digest({key: value for key, value in self.settings.items() if key.startswith("task.")})

    @property
    def seed(self) -> int:
        return int(self.settings.get("seed", 0))


@dataclass(eq=False)
class Entry:
    """A row of the comparison: one or more runs that differ only in seed."""

    runs: list[Run]
    settings: dict[str, str] = field(default_factory=dict)
    """The settings that distinguish this row from the others."""
    _samples: dict[str, Sample | None] = field(default_factory=dict, repr=False)

    @cached_property
    def first(self) -> Result:
        return self.runs[0].result

    @property
    def ok(self) -> bool:
        return self.first.status == "ok"

    @cached_property
    def criterion(self) -> Criterion:
        return criterion_of(self.first)

    @property
    def loss_key(self) -> str:
        """Equal for rows whose held-out losses mean the same."""
        return self.runs[0].task_key if self.criterion == PREFERENCE else str(self.first.environment.get("loss_of"))

    @property
    def only_timed(self) -> bool:
        """Whether a search only timed this row, and trained an equivalent one in its place."""
        return self.first.timed_for is not None

    @property
    def stop(self) -> Pause | None:
        return self.first.stop

    @property
    def lr(self) -> float | None:
        """The learning rate, with `lr_scale` applied."""
        return None if self.only_timed else self.runs[0].settings.get("lr")

    @cached_property
    def training_key(self) -> str:
        """Equal for rows that differ only in what changes speed and memory."""
        return f"{self.runs[0].recipe_key} {self.lr}"

    @property
    def status(self) -> str:
        """The status as the table shows it."""
        if self.stop:
            return f"{'paused' if self.first.undecided else 'pruned'} at {self.stop.step}/{self.stop.steps}"
        return "only timed" if self.ok and self.only_timed else self.first.status

    @property
    def source(self) -> str:
        """The format that it was imported from, or `OWN_SOURCE`."""
        return self.first.source or OWN_SOURCE

    @property
    def method(self) -> str:
        """The method's name, or the source format for an import that names none."""
        return str(self.runs[0].settings.get("method", self.first.source))

    @property
    def label(self) -> str:
        return label(self.settings)

    @cached_property
    def estimates(self) -> dict[str, Estimate]:
        found = {}
        for metric in self.first.metrics:
            values = [value for run in self.runs if (value := run.result.metrics.get(metric)) is not None]
            if len(values) == len(self.runs):
                found[metric] = statistics.t_interval(values)
        for metric in filter(is_on_questions, found):
            if sample := self.sample(metric):
                found[metric] = sample.share
        for metric in ("tokens_per_sec", "memory_peak_bytes"):
            if self.stop and (cost := getattr(self.stop, metric)):
                found.setdefault(metric, Estimate(float(cost)))
        return found

    def value(self, metric: str) -> float:
        return self.estimates[metric].value

    def has(self, metric: str) -> bool:
        """Whether the row can be ranked by this metric. A pruned row has costs, but no quality."""
        return self.first.status in ("ok", "pruned") and metric in self.estimates

    @cached_property
    def held(self) -> float | None:
        """The memory that a limit is held against."""
        return self.value(LIMITED) if self.has(LIMITED) else None

    def exceeds(self, limit: int | None) -> bool:
        """Whether the row is known to hold more memory than the limit."""
        return limit is not None and self.held is not None and self.held > limit

    def fits(self, limit: int | None) -> bool:
        """Whether the row is known to stay within the limit."""
        return limit is None or (self.held is not None and self.held <= limit)

    def sample(self, metric: str) -> Sample | None:
        """Return the terms of a metric that is measured on questions, or else those of the criterion."""
        if metric not in self._samples:
            seeds = [run.scores for run in self.runs]
            self._samples[metric] = sample_of(metric, seeds) if is_on_questions(metric) else self._held_out()
        return self._samples[metric]

    def _held_out(self) -> Sample | None:
        found = [losses.ranking for run in self.runs if (losses := run.folder.held_out())]
        return Sample(statistics.loss_scores(found), len(found[0].losses)) if len(found) == len(self.runs) else None

    @cached_property
    def baselines(self) -> list[Baseline]:
        """The untrained model's scores: once if it is pretrained, and else for each seed."""
        found = [baseline for run in self.runs if (baseline := run.folder.baseline())]
        return found[:1] if found and self.first.spec["model"]["pretrained"] else found

    @property
    def notes(self) -> list[str]:
        error = self.first.error
        if self.first.status == "failed" and not self.first.source:
            error = f"{error} Log: {self.runs[0].folder.log_file}"
        return list(dict.fromkeys([*([error] if error else []), *(n for run in self.runs for n in run.result.notes)]))


def collapse_seeds(runs: Iterable[Run]) -> list[Entry]:
    groups: dict[object, list[Run]] = {}
    for run in runs:
        key, repeat = run.row_key if run.result.status == "ok" and not run.result.source else run, 0
        # The same seed run twice is no new sample.
        while any(other.settings["seed"] == run.settings["seed"] for other in groups.get((key, repeat), [])):
            repeat += 1
        groups.setdefault((key, repeat), []).append(run)
    entries = [Entry(group) for group in groups.values()]
    several_seeds = any(len(entry.runs) > 1 for entry in entries)
    first_seed = min((run.seed for entry in entries for run in entry.runs if not run.result.source), default=0)

    def described(entry: Entry) -> dict[str, str]:
        is_tuning = entry.first.status == "pruned" and entry.runs[0].seed == first_seed
        return _typed_settings(entry, with_seed=not (several_seeds and (entry.ok or is_tuning)))

    sources = dict.fromkeys(entry.first.source for entry in entries)
    for source in sources:
        own = [entry for entry in entries if entry.first.source == source]
        for entry, settings in zip(own, _distinguishing_settings(own, list(map(described, own))), strict=True):
            entry.settings = ({"source": source or OWN_SOURCE} if len(sources) > 1 else {}) | settings
    keys = dict.fromkeys(key for entry in entries for key in entry.settings)
    for entry in entries:
        entry.settings = {key: entry.settings.get(key, "") for key in keys}
    return entries


def _typed_settings(entry: Entry, with_seed: bool) -> dict[str, str]:
    typed = typed_settings(entry.first.overrides, entry.first.spec.get("label"))
    if not with_seed:
        typed.pop("seed", None)
    if entry.first.lr_auto and entry.lr:  # A label does not cover a learning rate that a search chose.
        typed.setdefault("lr", f"{entry.lr:g}")
    return {key: value for key, value in typed.items() if key not in ("name", "output_dir", "rerun")}


def _distinguishing_settings(entries: list[Entry], described: list[dict[str, str]]) -> list[dict[str, str]]:
    keys = dict.fromkeys(key for settings in described for key in settings)
    if "label" not in keys:
        for entry, settings in zip(entries, described, strict=True):
            in_use = entry.runs[0].settings
            known = {"seed", *settings, *(LR_KEYS if entry.only_timed else ())}
            settings |= {key: str(in_use[key]) for key in keys.keys() - known if key in in_use}
    duplicates: dict[str, list[int]] = {}
    for position, settings in enumerate(described):
        duplicates.setdefault(digest(settings), []).append(position)
    for positions in duplicates.values():
        hidden = [_all_settings(entries[position]) for position in positions] if len(positions) > 1 else []
        for position, differing in zip(positions, distinguishing(hidden), strict=False):
            described[position] |= differing
    shown = distinguishing(described, order=list(keys))
    if shown[0]:
        return shown
    return [
        own if entry.first.source else {"method": entry.method} for entry, own in zip(entries, described, strict=True)
    ]


def _all_settings(entry: Entry) -> dict[str, str]:
    run = entry.runs[0]
    about = {key: run.result.environment.get(key) for key in ("device", "training_data", "imported_from")}
    return {key: str(value) for key, value in (run.settings | about).items() if key != "seed" and value is not None}


class Untrained(NamedTuple):
    label: str
    estimates: dict[str, Estimate]
    entry: Entry
    """A row that started from it."""


def untrained_rows(entries: Sequence[Entry]) -> list[Untrained]:
    """Build a baseline row for each model that the cells started from."""
    starts: dict[tuple[object, ...], Entry] = {}
    for entry in entries:
        if entry.runs[0].folder.baseline_file.exists():
            spec, conditions = entry.first.spec, entry.first.environment
            names = spec["model"]["name"], spec["quantize"], spec["precision"]["name"], spec["data"]["name"]
            model = digest(_start_settings(entry, "model.", "vision."))
            scored_on = digest([conditions.get(key) for key in ("held_out", "questions", "test_sets")])
            starts.setdefault((*names, model, scored_on, meaning_of(entry.first)), entry)
    rows = []
    for start, entry in starts.items():
        if not (baselines := entry.baselines):
            continue
        loss = statistics.t_interval([baseline.held_out.ranking.mean for baseline in baselines])
        estimates = {f"{entry.criterion.metric}_before": loss, entry.criterion.metric: loss}
        sizes = dict(entry.first.environment.get("held_out_sources", ())) if entry.criterion == LOSS else {}
        by_source = [baseline.held_out.by_source("eval_loss", sizes) for baseline in baselines]
        estimates |= {metric: statistics.t_interval([each[metric] for each in by_source]) for metric in by_source[0]}
        scores = [baseline.scores for baseline in baselines]
        for metric in (*OVERALL, *scores[0].by_set()):
            if sample := sample_of(metric, scores):
                estimates[metric] = sample.share
        own = [str(part) for n, part in enumerate(start[:4]) if part != "none" and len({key[n] for key in starts}) > 1]
        namesakes = [entry, *(other for key, other in starts.items() if key[:4] == start[:4])]
        apart = distinguishing([_start_settings(each, "model.", "vision.", "data.", "seq_len") for each in namesakes])
        if len({meaning_of(each.first) for each in namesakes}) > 1:
            apart[0] |= distinguishing([_task_settings(each) for each in namesakes])[0]
        rows.append(Untrained(" ".join(["untrained", *own, label(apart[0])]).strip(), estimates, entry))
    return rows


def _task_settings(entry: Entry) -> dict[str, str]:
    return {key: value for key, value in entry.settings.items() if key.partition(".")[0] == "task"}


def _start_settings(entry: Entry, *prefixes: str) -> dict[str, str]:
    """The settings under these prefixes that an untrained model's scores depend on."""
    used = entry.runs[0].settings
    return {key: str(used[key]) for key in used if key.startswith(prefixes) and key not in _ONLY_FOR_TRAINING}
