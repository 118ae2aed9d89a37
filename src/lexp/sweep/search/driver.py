"""Run a race on real cells: group the requests into settings, train as far as it asks, and record its decisions."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from lexp.results.labels import distinguishing, label, typed_settings
from lexp.results.ranking import criterion_of, meaning_of, metrics_at
from lexp.results.record import Result
from lexp.results.units import show_duration
from lexp.spec.keys import SCHEDULE_KEYS, SWEEP_WIDE
from lexp.spec.schema import Request
from lexp.sweep.runner import BudgetSpentError, Outcome
from lexp.sweep.search.race import INITIAL_LR_INDICES, Candidate, Cost, Observation, Race, RunKey
from lexp.sweep.sweep import Sweep
from lexp.utils.errors import InputError

_LR_KEYS, _SEED_KEYS = ("lr", "lr_scale"), ("seed",)
# lr=auto's multiples of the default learning rate, which has index 0: ..., 0.3, 1, 3, 10, 30, ...
_LR_SCALES = {index: 10.0 ** (index // 2) * (3 if index % 2 else 1) for index in range(-8, 11)}
_TIMING_SEC = 3.5
_ONLY_TIMED = {"trial": _TIMING_SEC, "continue_from": None, "save_weights": False, "keep_checkpoints": False}
_CANNOT_RUN = ("oom", "unsupported")
_MUST_BE_EQUAL = ("held_out", "training_data", "budget", "global_batch_asked")
_MAX_NAMED = 8


def is_search(requests: Sequence[Request]) -> bool:
    return any(request.lr_auto or request.spec.search == "race" for request in requests)


def check_search(requests: Sequence[Request]) -> None:
    for key in SWEEP_WIDE:
        if len({getattr(request.spec, key) for request in requests}) > 1:
            raise InputError(f"{key} applies to the whole sweep, so it takes one value.")
    for request in requests if is_search(requests) else ():
        spec = request.spec
        if spec.rerun:
            raise InputError("A search goes by stored results, so it cannot rerun them. Give it a new output_dir.")
        if spec.trial:
            raise InputError("A search compares held-out losses, and a trial only measures speed. Set trial=null.")
        if request.lr_auto and spec.lr_scale != 1:
            raise InputError(f"lr=auto chooses the learning rate, so lr_scale={spec.lr_scale:g} cannot apply.")


@dataclass(eq=False)
class SearchSetting:
    """Requests that differ only in learning rate, in seed, and in keys that cannot change the result."""

    asked: list[Request]
    rates: Mapping[int, Request]
    """A request for each learning rate, by its index."""
    seeds: list[Request]
    variants: list[Request]
    """The ways to run it, such as each `batch`. The first trains, or the next if that one cannot."""
    name: str = ""

    def candidate(self) -> Candidate:
        rates = {index: request.spec.learning_rate for index, request in self.rates.items()}
        return Candidate(
            self.name, rates, INITIAL_LR_INDICES if self.asked[0].lr_auto else tuple(rates), len(self.seeds)
        )

    def request(self, variant: Request, index: int = 0, seed: int = 0) -> Request:
        return _with_keys(_with_keys(variant, self.rates[index], _LR_KEYS), self.seeds[seed], _SEED_KEYS)

    def as_asked(self, index: int) -> list[Request]:
        """Every request, with this learning rate in place of `lr=auto`."""
        return [_with_keys(each, self.rates[index], _LR_KEYS) if each.lr_auto else each for each in self.asked]

    def timing(self, variant: Request, trained: str) -> Request:
        """A request that only times a variant. `trained` is the identity of the cell that trains in its place."""
        request = self.request(variant)
        return Request(
            spec=request.spec.model_copy(update=_ONLY_TIMED),
            overrides=_without(request.overrides, _LR_KEYS),
            timed_for=trained,
            notes=(*request.notes, "Only timed: it differs from a trained cell in nothing that changes the result."),
        )


def _group_into_settings(requests: Sequence[Request], sweep: Sweep) -> list[SearchSetting]:
    alike: dict[object, list[Request]] = {}
    for request in requests:
        cell = sweep.cell_for(request)
        alike.setdefault((cell.recipe, request.lr_auto, cell.output_dir, cell.spec.name), []).append(request)
    settings = [_make_setting(group, sweep) for group in alike.values()]
    cells = [sweep.cell_for(setting.variants[0]) for setting in settings]
    typed = [typed_settings(_without(cell.overrides, _LR_KEYS + _SEED_KEYS), cell.spec.label) for cell in cells]
    for setting, cell, own in zip(settings, cells, distinguishing(typed), strict=True):
        setting.name = label(own) or f"method={cell.spec.method.name}"
    return settings


def _make_setting(asked: list[Request], sweep: Sweep) -> SearchSetting:
    first = asked[0]
    if first.lr_auto:
        rates = {index: _with_lr(first, first.spec.learning_rate * scale) for index, scale in _LR_SCALES.items()}
    else:
        listed = {request.spec.learning_rate: request for request in asked}
        rates = dict(enumerate(listed[lr] for lr in sorted(listed)))
    setting = SearchSetting(asked, rates, list({request.spec.seed: request for request in asked}.values()), [])
    cells = list({cell.key: cell for cell in map(sweep.cell_for, map(setting.request, asked))}.values())
    if len(cells) > 1:  # The largest batch is usually the fastest, and timing would not choose the same every time.
        sweep.forecaster.forecasts(cells)
        cells.sort(key=lambda cell: (bool(cell.why_unsupported or sweep.forecaster.shortfall(cell)), -cell.spec.batch))
    setting.variants = [cell.request for cell in cells]
    return setting


def _with_lr(request: Request, lr: float) -> Request:
    text = f"{lr:.12g}"
    spec = request.spec.model_copy(update={"lr": float(text)})
    return request.model_copy(update={"spec": spec, "overrides": [f"lr={text}"]})


def _with_keys(request: Request, source: Request, keys: Sequence[str]) -> Request:
    """Copy these keys from `source`. The overrides keep their order, which names the cell."""
    taken = {key: override for override in source.overrides if (key := override.partition("=")[0]) in keys}
    own = {override.partition("=")[0]: override for override in request.overrides}
    overrides = [override for key, override in (own | taken).items() if key in taken or key not in keys]
    spec = request.spec.model_copy(update={key: getattr(source.spec, key) for key in keys})
    return request.model_copy(update={"spec": spec, "overrides": overrides})


def _without(overrides: Iterable[str], keys: Sequence[str]) -> list[str]:
    return [override for override in overrides if override.partition("=")[0] not in keys]


class RaceDriver:
    """The race's backend. It stores nothing but cells: run again, it reads their results and decides the same."""

    def __init__(self, sweep: Sweep, requests: Sequence[Request]) -> None:
        self._sweep, self._display = sweep, sweep.display
        self._is_race = requests[0].spec.search == "race"
        sweep.check(requests)
        self._display.expect(asked := [sweep.cell_for(request) for request in requests])
        sweep.journal.id = sweep.journal.id_of(asked)  # The first round's cells would not tell two searches apart.
        self._settings = _group_into_settings(requests, sweep)
        self._raced = [setting for setting in self._settings if self._is_race or setting.asked[0].lr_auto]
        self._race = Race([setting.candidate() for setting in self._raced], self, prunes_settings=self._is_race)
        self._variant = [0] * len(self._raced)
        """For each setting, the index of the variant that trains."""
        self._timings: dict[int, list[Cost]] = defaultdict(list)
        self._outcomes: dict[RunKey, Outcome] = {}

    def run(self) -> None:
        try:
            if self._is_race:
                self._time_variants()
            self._race.run()
            if not self._is_race:
                self._fill_grid()
        except BudgetSpentError:
            self._display.warn(f"The search is unfinished. {self._live_settings('Unsettled')}")
            raise

    def measure(self, runs: Sequence[RunKey], share: float) -> list[Observation]:
        waiting, retried = list(runs), set[RunKey]()
        while waiting:
            self._display.next_round(_title(waiting, share), self._live_settings("In the race") + self._time_left())
            requests = [self._request(run) for run in waiting]
            reached = dict(zip(waiting, self._sweep.advance(requests, share), strict=True))
            for run, outcome in reached.items():
                if (earlier := self._outcomes.get(run)) and earlier.cell is not outcome.cell:
                    self._stop(earlier, "It was trained in another way, which fits.")
            self._outcomes |= reached
            stuck = [run for run in waiting if _cannot_run(reached[run], share)]
            moved = {s for s, _, _ in stuck if self._variant[s] + 1 < len(self._raced[s].variants)}
            for setting in moved:
                self._variant[setting] += 1
            # To go on without a cell that was merely killed would prune and train the wrong ones.
            failed = [run for run in waiting if reached[run].result.status == "failed" and run not in retried]
            retried.update(failed)
            waiting = [*(run for run in stuck if run.setting in moved), *failed]
        return [self._observe(run, share) for run in runs]

    def prune(self, run: RunKey, reason: str) -> None:
        self._stop(self._outcomes[run], reason)

    def _stop(self, outcome: Outcome, reason: str) -> None:
        if (result := outcome.result).status == "pruned":
            where = f"Stopped after step {result.pauses[-1].step} of {result.pauses[-1].steps}."
            self._sweep.runner.amend(outcome.cell, error=f"{where} {reason}", undecided=False)

    def _request(self, run: RunKey) -> Request:
        setting = self._raced[run.setting]
        return setting.request(setting.variants[self._variant[run.setting]], run.lr_index, run.seed)

    def _time_variants(self) -> None:
        timed = []
        for position, setting in enumerate(self._raced):
            trained = self._sweep.cell_for(setting.variants[0]).identity
            timed += [(position, setting.timing(variant, trained)) for variant in setting.variants[1:]]
        self._display.next_round("Timing", "These cells would learn what others do, so they are only timed.")
        outcomes = self._sweep.advance([request for _, request in timed], 1)
        for (position, request), outcome in zip(timed, outcomes, strict=True):
            self._sweep.runner.amend(outcome.cell, timed_for=request.timed_for)
            if outcome.result.status == "ok":
                self._timings[position].append(Cost.of_finished(outcome.folder, outcome.result))

    def _fill_grid(self) -> None:
        """For `search=grid`, train every requested cell at its setting's chosen learning rate."""
        chosen = {setting: self._race.chosen.get(position, 0) for position, setting in enumerate(self._raced)}
        self._display.next_round("The rest of the grid", "Each setting has its learning rate.")
        ended = {outcome.cell.key for outcome in self._outcomes.values() if outcome.result.status != "pruned"}
        requests = [request for setting in self._settings for request in setting.as_asked(chosen.get(setting, 0))]
        self._sweep.advance([request for request in requests if self._sweep.cell_for(request).key not in ended], 1)

    def _observe(self, run: RunKey, share: float) -> Observation:
        cell, result = (outcome := self._outcomes[run]).cell, outcome.result
        conditions = result.environment | {"global_batch_asked": None} | cell.raised_batch()
        shared, others = (*map(conditions.get, _MUST_BE_EQUAL), meaning_of(result)), tuple(self._timings[run.setting])
        criterion = criterion_of(result)
        if pause := cell.pause_at(share, result):
            own = Cost(pause.memory_peak_bytes, pause.tokens_per_sec, pause.speed_noise)
            # A schedule that decays later trails at a pause, and may still win.
            schedule = tuple(getattr(cell.spec, key) for key in SCHEDULE_KEYS)
            return Observation(criterion.score(metrics_at(pause)), (shared, schedule), (own, *others), False, criterion)
        if result.status == "ok" and share == 1:
            own = Cost.of_finished(outcome.folder, result)
            return Observation(criterion.score(result.metrics), shared, (own, *others), False, criterion)
        if result.status == "diverged" and not cell.has_passed(share, result):
            return Observation(math.inf, shared)
        if result.status == "ok" or cell.has_passed(share, result):
            return Observation(None, shared)
        if result.status not in _CANNOT_RUN:
            self._display.warn(f"The search goes on without a cell that ended as {result.status}. A repeat retries it.")
        return Observation(math.inf, shared, failed=True)

    def _live_settings(self, title: str) -> str:
        names = [self._raced[position].name for position in self._race.live]
        more = f" and {len(names) - _MAX_NAMED} more" * (len(names) > _MAX_NAMED)
        return f"{title}: {'; '.join(names[:_MAX_NAMED])}{more}."

    def _time_left(self) -> str:
        """Estimate the time left from the cells so far: an overhead for each start, plus the time of the steps."""
        results = [outcome.result for outcome in self._outcomes.values() if outcome.result.pauses]
        if not (paces := [pace for result in results if (pace := _timing(result))]):
            return ""
        starts, shares = self._race.work_left()
        seconds = starts * fmean(start for start, _ in paces) + shares * fmean(whole for _, whole in paces)
        seconds /= self._raced[0].asked[0].spec.side_by_side
        if seconds > (budget := max(0.0, self._sweep.runner.seconds_left)):
            return f" About {show_duration(seconds)} left, and the budget has {show_duration(budget)}."
        return f" About {show_duration(seconds)} left."


def _cannot_run(outcome: Outcome, share: float) -> bool:
    return outcome.result.status in _CANNOT_RUN and not outcome.cell.has_passed(share, outcome.result)


def _timing(result: Result) -> tuple[float, float] | None:
    """The seconds of overhead for each start, and the seconds for all of the cell's steps."""
    last, in_all, training = result.pauses[-1], result.metrics["total_time_sec"], result.metrics["train_time_sec"]
    if not (in_all and training):
        return None
    if result.status == "ok":
        return (in_all - training) / (len(result.pauses) + 1), training
    return (in_all - training) / len(result.pauses), training * last.steps / last.step


def _title(runs: Sequence[RunKey], share: float) -> str:
    if any(run.seed for run in runs):
        return "Further seeds"
    return "To the last step" if share == 1 else f"To 1/{round(1 / share)} of the steps"
