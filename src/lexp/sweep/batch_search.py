"""Find the fastest micro-batch and memory options by short trials, for `lexp tune` and `batch=auto`.

At one batch, a costlier level of memory options is never faster than a cheaper one that fits, so each batch has one
config worth a trial. Speed is taken to have one peak over the batches. The search starts at the largest batch that fits
at the cheapest level, and ends when the fastest config's neighbours are slower or do not fit.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from typing import Literal, NamedTuple

from lexp.plan import changes
from lexp.plan.budget import MemoryBudget
from lexp.plan.changes import Change
from lexp.plan.forecast import Forecast
from lexp.results import lines
from lexp.results.pace import collapse
from lexp.results.record import Result
from lexp.results.units import show_bytes, show_duration
from lexp.spec.schema import Request, Spec
from lexp.sweep.runner import Outcome
from lexp.sweep.sweep import Sweep
from lexp.utils.digest import digest
from lexp.utils.errors import InputError
from lexp.utils.secrets import redact_overrides

AUTO = "batch=auto"
_TRIAL_SEC = 5.0
_MAX_GRID_SHARE = 1 / 3
# On a CPU, resident memory creeps up over a long run.
_MAX_MEMORY_SHARE = 0.97
_NO_EFFECT_ON_SPEED = {"seed", "lr", "lr_scale"}
_TRIAL_SETTINGS: dict[str, object] = {"continue_from": None, "label": None, "side_by_side": 1} | dict.fromkeys(
    ("save_weights", "keep_checkpoints", "profile", "skip_predicted_oom"), False
)
_CLOSE_SPEED_RATIO = 0.9


class BatchConfig(NamedTuple):
    batch: int
    level: int
    """The index of its memory options, from the cheapest."""


@dataclass(frozen=True)
class Measurement:
    verdict: Literal["ok", "unsteady", "slow", "oom", "refused"]
    """`unsteady` ran, but its speed collapsed or it left no memory to spare. `slow` ran out of time."""
    speed: float = 0.0
    held: int = 0
    """The bytes of the memory budget that it needed."""


class BatchSearch:
    """Choose the next config to time, by hill climbing over the batches."""

    def __init__(
        self,
        batches: Sequence[int],
        levels: int,
        forecast: Callable[[BatchConfig], Forecast],
        budget: MemoryBudget | None,
    ) -> None:
        self._batches, self._levels, self._forecast, self._budget = list(batches), range(levels), forecast, budget
        self.tried: dict[BatchConfig, Measurement] = {}

    @property
    def best(self) -> BatchConfig | None:
        """The fastest config. An unsteady one counts only if no other ran."""
        ran = [setting for setting, tried in self.tried.items() if tried.verdict in ("ok", "unsteady")]
        return max(ran, key=lambda each: (self.tried[each].verdict == "ok", self.tried[each].speed), default=None)

    @property
    def smallest(self) -> BatchConfig:
        own = [BatchConfig(self._batches[0], level) for level in self._levels]
        predicted = [setting for setting in own if self._forecast(setting).status == "ok"]
        return min(predicted, key=lambda setting: self._forecast(setting).peak, default=own[0])

    def close_call(self) -> list[BatchConfig]:
        """The two fastest configs, if they are close enough for noise to have decided between them."""
        steady = [setting for setting, tried in self.tried.items() if tried.verdict == "ok"]
        top = sorted(steady, key=lambda setting: self.tried[setting].speed)[-2:]
        return top if len(top) == 2 and self.tried[top[0]].speed > _CLOSE_SPEED_RATIO * self.tried[top[1]].speed else []

    def next(self) -> BatchConfig | None:
        if (best := self.best) is None or self.tried[best].verdict != "ok":
            return self._first_candidate()
        timed = {setting.batch: setting.level for setting, tried in self.tried.items() if tried.verdict == "ok"}
        at = self._batches.index(best.batch)
        for batch in self._batches[max(0, at - 1) : at + 2]:
            if batch not in timed and (found := self._cheapest_untried(batch)):
                return found
        # A costlier level that did not pay at the next batch may pay at four or eight times the best batch.
        larger, beyond = self._batches[at + 1 : at + 2], self._batches[at + 2 : at + 4]
        if beyond and timed.get(larger[0], 0) > best.level and not timed.keys() & beyond:
            return next(filter(None, map(self._cheapest_untried, reversed(beyond))), None)
        return None

    def _cheapest_untried(self, batch: int) -> BatchConfig | None:
        return self._first_untried([BatchConfig(batch, level) for level in self._levels])

    def _first_candidate(self) -> BatchConfig | None:
        for level in self._levels:
            if self._may_fit(BatchConfig(self._batches[0], level)) and (
                found := self._first_untried([BatchConfig(batch, level) for batch in reversed(self._batches)])
            ):
                return found
        # The allowance is only an estimate, so a near miss gets a trial.
        smallest = self.smallest
        is_near = self._budget is not None and self._forecast(smallest).peak <= self._budget.size
        return smallest if is_near and self.best is None and smallest not in self.tried else None

    def _first_untried(self, settings: list[BatchConfig]) -> BatchConfig | None:
        return next((setting for setting in settings if setting not in self.tried and self._may_fit(setting)), None)

    def _may_fit(self, setting: BatchConfig) -> bool:
        forecast = self._forecast(setting)
        for other, tried in self.tried.items():
            if tried.verdict == "refused" and other.level == setting.level:
                return False
            needs_as_much = other.batch <= setting.batch and other.level >= setting.level
            if tried.verdict == "oom" and (needs_as_much or 0 < self._forecast(other).peak <= forecast.peak):
                return False
        if forecast.status != "ok" or self._budget is None:
            return forecast.status != "unsupported"
        return self._budget.needed(forecast.peak) * self._correction(self._budget) <= self._budget.size

    def _correction(self, budget: MemoryBudget) -> float:
        """The ratio of measured to predicted memory in the largest trial."""
        known = {self._forecast(setting).peak: tried.held for setting, tried in self.tried.items() if tried.held}
        peak = max(known, default=0)
        return known[peak] / budget.needed(peak) if peak else 1.0


class TrialResult(NamedTuple):
    change: Change
    result: Result
    remark: str
    """Why it should not be chosen, if there is a reason."""


@dataclass
class TuningResult:
    change: Change
    """The fastest config that fits, or the smallest if none is known to."""
    failure: str | None = None
    trials: list[TrialResult] = field(default_factory=list)
    settings: int = 0
    """The number of configs to choose from."""
    ran_out_of_time: bool = False

    @property
    def seconds(self) -> float:
        """The trials' total time. Reused trials count too, so that the same command makes the same choice."""
        return sum(trial.result.metrics["total_time_sec"] or 0 for trial in self.trials)

    def has_time(self, trials: int, time_budget: float) -> bool:
        return self.seconds * (1 + trials / max(1, len(self.trials))) < time_budget


class BatchTuner:
    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._chosen: dict[str, Change] = {}

    def resolve_auto(self, requests: Sequence[Request]) -> list[Request]:
        """Replace each `batch=auto`. A family of requests shares one choice, so that its cells stay comparable."""
        families: dict[str, list[Request]] = {}
        for request in requests:
            if request.tunes and (family := _family(request)) not in self._chosen:
                families.setdefault(family, []).append(request)
        if families:
            self._sweep.check(requests)
        for family, members in families.items():
            self._chosen[family] = self._chosen_earlier(members) or self._choose(members)
        return [_with_choice(each, self._chosen[_family(each)]) if each.tunes else each for each in requests]

    def tune(self, family: Sequence[Request]) -> TuningResult:
        """Time configs until the fastest is known or `tune_budget` runs out."""
        first = self._sweep.cell_for(family[0])
        options = self._options(family[0])
        budget, time_budget = MemoryBudget.of(first.spec, first.device), first.spec.tune_budget

        @cache
        def forecast(setting: BatchConfig) -> Forecast:
            return self._sweep.forecaster.forecast(self._sweep.cell_for(options[setting].applied(family[0])))

        search = BatchSearch(sorted({s.batch for s in options}), 1 + max(s.level for s in options), forecast, budget)
        tuned = TuningResult(Change(), settings=len(options))

        def time(setting: BatchConfig, length: float) -> Measurement:
            # The search needs one setting that runs, however long that takes.
            timeout = None if search.best is None else time_budget - tuned.seconds
            outcome = self._sweep.run_trial(self._trial(family, options[setting], length, timeout))
            tried, remark = _judge(outcome, budget)
            tuned.trials.append(TrialResult(options[setting], outcome.result, remark))
            tuned.ran_out_of_time |= tried.verdict == "slow"
            return tried

        length = first.spec.trial or _TRIAL_SEC
        while (setting := search.next()) is not None:
            if search.best is not None and not tuned.has_time(1, time_budget):
                tuned.ran_out_of_time = True
                break
            search.tried[setting] = time(setting, length)
            if (last := tuned.trials[-1]).result.status in ("failed", "diverged", "interrupted"):
                tuned.failure = None if search.best else f"The trial of {last.change} failed. {last.remark}"
                break
        if tuned.has_time(4, time_budget) and len(tuned.trials) + 2 <= len(options) * _MAX_GRID_SHARE:
            for setting in search.close_call():
                if (again := time(setting, 2 * length)).verdict == "ok":
                    search.tried[setting] = replace(again, speed=(search.tried[setting].speed + 2 * again.speed) / 3)
        tuned.change = options[search.best or search.smallest]
        if search.best is None and tuned.failure is None:
            tuned.failure = _why_nothing_ran(tuned, forecast(search.smallest), budget)
        return tuned

    def _options(self, request: Request) -> dict[BatchConfig, Change]:
        """Every config to choose from. Memory options that the request sets itself are not tuned."""
        cell = self._sweep.cell_for(request)
        spec, typed = cell.spec, {override.partition("=")[0].partition(".")[0] for override in request.overrides}
        is_set = "memory" in typed or spec.memory.recompute or spec.memory.offload or spec.memory.head_chunk
        levels = [Change(), *([] if is_set else changes.memory_options(spec))]
        held = {"global_batch": spec.global_batch} if cell.raised_batch() else {}
        return {
            BatchConfig(batch, level): Change.of({"batch": batch} | held) | option
            for batch, (level, option) in product(changes.batches(spec), enumerate(levels))
        }

    def _trial(self, family: Sequence[Request], change: Change, seconds: float, timeout: float | None) -> Request:
        """Build a trial for the seed with the largest peak, at the default learning rate so that any can reuse it."""
        requests = [change.applied(request) for request in family]
        forecasts = self._sweep.forecaster.forecasts([self._sweep.cell_for(request) for request in requests])
        request, _ = max(zip(requests, forecasts, strict=True), key=lambda pair: pair[1].peak)
        spec = request.spec
        default_lr = {"lr": None, "lr_scale": 1.0} if spec.default_lr else {}
        own = _TRIAL_SETTINGS | default_lr | {"trial": seconds, "timeout": timeout}
        overrides = [override for override in request.overrides if override.partition("=")[0] not in own]
        return Request(spec=spec.model_copy(update=own), overrides=[*overrides, f"trial={seconds:g}"])

    def _chosen_earlier(self, family: Sequence[Request]) -> Change | None:
        """The choice that a stored cell was trained with. Timing again might choose another, and retrain the cell."""
        for request, change in product(family, self._options(family[0]).values()):
            try:
                record = self._sweep.cell_for(change.applied(request)).folder().record()
            except InputError:
                continue
            if record and AUTO in record.overrides and record.status != "oom" and not request.spec.rerun:
                return change
        return None

    def _choose(self, family: Sequence[Request]) -> Change:
        tuned, display = self.tune(family), self._sweep.display
        if tuned.failure:
            display.warn(f"{AUTO} takes the smallest setting. {tuned.failure}")
        elif tuned.ran_out_of_time:
            display.warn(out_of_time_warning(family[0].spec))
        display.say(f"{AUTO} chose {tuned.change} for {' '.join(redact_overrides(family[0].overrides))}.")
        return tuned.change


def out_of_time_warning(spec: Spec) -> str:
    return f"The tune_budget of {show_duration(spec.tune_budget)} ran out, so a faster setting may exist."


def _family(request: Request) -> str:
    """A key shared by requests that differ only in seed or learning rate."""
    return digest(request.spec.model_dump(exclude=_NO_EFFECT_ON_SPEED))


def _with_choice(request: Request, change: Change) -> Request:
    """Apply the chosen config, keeping the request's overrides and any note that `global_batch` was raised."""
    own = Change.of({key: value for key, value in change.settings if key != "global_batch"})
    chosen = {"spec": own.applied(request).spec, "tunes": False, "notes": (f"{AUTO} chose {own}.",)}
    return request.model_copy(update=chosen)


def _judge(outcome: Outcome, budget: MemoryBudget | None) -> tuple[Measurement, str]:
    result = outcome.result
    if result.status != "ok":
        verdicts = {"oom": Measurement("oom"), "timeout": Measurement("slow")}
        return verdicts.get(result.status, Measurement("refused")), result.error or ""
    steps, held = lines.read(outcome.folder.steps_file), 0
    timed = [step for step in steps if not step["warmup"]] or steps
    speed = sum(step["tokens"] for step in timed) / sum(step["step_time_sec"] for step in timed)
    remark = collapse(steps) or ""
    if budget is not None:
        # An accelerator's allocator keeps what it can, and gives that back under pressure.
        peak, reserved = (int(result.metrics[f"memory_{name}_bytes"] or 0) for name in ("peak", "reserved_max"))
        held = reserved if budget.on_cpu else budget.needed(peak)
        if budget.on_cpu and held > _MAX_MEMORY_SHARE * budget.size:
            remark = f"It held {show_bytes(held)}, which leaves a long run no margin."
    return Measurement("unsteady" if remark else "ok", speed, held), remark


def _why_nothing_ran(tuned: TuningResult, smallest: Forecast, budget: MemoryBudget | None) -> str:
    remarks = [trial.remark for trial in tuned.trials if trial.result.status != "oom"]
    if smallest.status == "unsupported" or remarks:
        return f"No setting can run. {remarks[-1] if remarks else smallest.error}"
    if smallest.status != "ok" or budget is None:
        return f"Nothing fits: every trial ran out of memory, down to {tuned.trials[-1].change}."
    needed = budget.needed(smallest.peak)
    return (
        f"Nothing fits {budget.name}. The smallest setting, {tuned.change}, needs "
        + (f"about {show_bytes(needed)}" if needed > budget.size else f"more than {show_bytes(budget.size)}")
        + f", for a predicted peak of {show_bytes(smallest.peak)}."
    )
