"""The rule of a search: which learning rates to try, what to stop, and who gets further seeds.

It sees only readings, and waits for a whole round of them, so the order in which cells end cannot sway it.
benchmarks/race_replay.py runs it over recorded grids, which is how its constants were chosen.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple, Protocol, Self

from lexp.results import lines
from lexp.results.folder import CellFolder
from lexp.results.pace import speed_noise
from lexp.results.record import Result

FIRST_RUNGS = (0, 1, 2)
"""`lr=auto` begins with the default learning rate and the two above it."""


class Stop(NamedTuple):
    """Margins are shares of the leader's loss."""

    share: float
    rates: int
    """The most learning rates that a setting keeps."""
    lower_margin: float
    """For a rate below the leader's. In the first steps, the loss falls fastest at a rate that is too high."""
    higher_margin: float
    """For a rate above the leader's, which has more to gain from the decay."""
    setting_margin: float


STOPS = (Stop(1 / 8, 3, 1.0, 0.3, 1.0), Stop(1 / 4, 2, 0.05, 0.15, 0.3), Stop(1 / 2, 2, 0.02, 0.1, 0.1))
SEED_MARGIN, MOST_CONTENDERS = 0.05, (3, 2)
# Timing varies from process to process, and a smaller gap would let that decide.
SMALLER, FASTER = 0.01, 0.15
_FLAT = 1e-3


class Entrant(NamedTuple):
    name: str
    rates: Mapping[int, float]
    """Its ladder of learning rates, by rung."""
    first: Sequence[int]
    seeds: int


class Run(NamedTuple):
    """Each part is a position: among the entrants, on the ladder, and among the seeds."""

    setting: int
    rung: int
    seed: int = 0


class Cost(NamedTuple):
    memory: float | None
    speed: float | None
    speed_noise: float | None

    @classmethod
    def of_finished(cls, folder: CellFolder, result: Result) -> Self:
        noise = speed_noise(lines.read(folder.steps_file))
        memory, speed = result.metrics["memory_peak_bytes"], result.metrics["tokens_per_sec"]
        return cls(memory, speed, noise if math.isfinite(noise) else None)


class Reading(NamedTuple):
    loss: float | None
    """Infinite if the cell could not get there. None if it had passed there unmeasured, as a grid's cell has."""
    field: Hashable = None
    """Losses are comparable only within one."""
    costs: tuple[Cost, ...] = ()
    """One for each of the setting's variants."""
    broke: bool = False
    """It ended for a reason that another learning rate would not mend."""


class Track(Protocol):
    def measure(self, runs: Sequence[Run], share: float) -> list[Reading]: ...

    def prune(self, run: Run, reason: str) -> None: ...


class Race:
    """Successive halving on the first seed, of each setting's rates and then of the settings; then further seeds."""

    def __init__(self, entrants: Sequence[Entrant], track: Track, drops_settings: bool) -> None:
        self._entrants, self._track, self._drops_settings = entrants, track, drops_settings
        self.live = {setting: sorted(entrant.first) for setting, entrant in enumerate(entrants)}
        """The settings still in the race, with their rungs."""
        self.chosen: dict[int, int] = {}
        """The best rung of each setting that has trained to the end."""
        self._readings: dict[float, dict[Run, Reading]] = defaultdict(dict)
        self._done: dict[Run, float] = {}

    def run(self) -> None:
        for stop in STOPS:
            if sum(map(len, self.live.values())) > 1:
                self._bracket(stop.share)
                self._drop_rates(stop)
                self._drop_settings(stop)
        self._bracket(1)
        best = [self._ranked(setting, 1)[0] for setting in self.live]
        self.chosen = {run.setting: run.rung for run in best if math.isfinite(self._loss(run, 1))}
        self._confirm()

    def mean_loss(self, setting: int, seeds: int) -> float:
        """At its chosen rate, over as many of the first seeds as it has had."""
        runs = (Run(setting, self.chosen[setting], seed) for seed in range(seeds))
        return fmean(self._loss(run, 1) for run in runs if run in self._readings[1])

    def work_left(self) -> tuple[float, float]:
        """Roughly how many starts are still to come, and how many whole runs they add up to."""
        ahead = [self._done.get(Run(s, rung), 0) for s, rungs in self.live.items() for rung in rungs]
        # About half go on from each stop.
        legs = [(share, [*(stop.share for stop in STOPS if stop.share > share), 1]) for share in ahead if share < 1]
        starts = sum(0.5**n for _, ends in legs for n in range(len(ends)))
        runs = sum(0.5**n * (end - begin) for at, ends in legs for n, (begin, end) in enumerate(pairwise([at, *ends])))
        seeds = [
            self._entrants[s].seeds - 1 - sum(r.setting == s and r.seed > 0 for r in self._done) for s in self.live
        ]
        further = sum(sorted(max(0, n) for n in seeds)[-MOST_CONTENDERS[-1] if self._drops_settings else 0 :])
        return starts + further, runs + further

    def _read(self, runs: Iterable[Run], share: float) -> bool:
        """Whether any of them was new."""
        known = self._readings[share]
        if new := [run for run in runs if run not in known]:
            known |= zip(new, self._track.measure(new, share), strict=True)
            self._done |= dict.fromkeys(new, share)
        return bool(new)

    def _loss(self, run: Run, share: float) -> float:
        loss = self._readings[share][run].loss
        assert loss is not None
        return loss

    def _ranked(self, setting: int, share: float) -> list[Run]:
        """Its runs that were measured here, best first. Of equals, a higher rate may yet learn and a lower survive."""
        runs = [Run(setting, rung) for rung in self.live[setting]]
        losses = {run: loss for run in runs if (loss := self._readings[share][run].loss) is not None}
        return sorted(losses, key=lambda run: (losses[run], run.rung if math.isinf(losses[run]) else -run.rung))

    def _bracket(self, share: float) -> None:
        """Bring every rate here, and try the next one wherever the best has an untried neighbour."""
        while self._read((Run(s, rung) for s, rungs in self.live.items() for rung in rungs), share):
            for setting in self.live:
                self.live[setting] = sorted([*self.live[setting], *self._worth_trying(setting, share)])

    def _worth_trying(self, setting: int, share: float) -> list[int]:
        order = self._ranked(setting, share)
        if not order or self._readings[share][order[0]].broke:
            return []
        best, loss = order[0].rung, self._loss(order[0], share)
        # Ever lower rates only come ever closer to the untrained model.
        is_flat = len(order) > 1 and self._loss(order[1], share) < loss * (1 + _FLAT)
        near = [best - 1] * (not is_flat) + [best + 1] * math.isfinite(loss)
        return [rung for rung in near if rung in self._entrants[setting].rates and Run(setting, rung) not in self._done]

    def _drop_rates(self, stop: Stop) -> None:
        for setting in self.live:
            order = self._ranked(setting, stop.share)
            for place, run in enumerate(order):
                loss, best = self._loss(run, stop.share), self._loss(order[0], stop.share)
                margin = stop.higher_margin if run.rung > order[0].rung else stop.lower_margin
                if math.isinf(loss) or place >= stop.rates or loss > best * (1 + margin):
                    self.live[setting].remove(run.rung)
                    rate = self._entrants[setting].rates[order[0].rung]
                    self._track.prune(run, f"Its held-out loss was {loss:.4g}, against {best:.4g} at lr={rate:g}.")
        self.live = {setting: rungs for setting, rungs in self.live.items() if rungs}

    def _drop_settings(self, stop: Stop) -> None:
        """One that is behind goes on if it is smaller than all that are ahead of it, or faster than all."""
        orders = {setting: self._ranked(setting, stop.share) for setting in self.live if self._drops_settings}
        readings = {s: self._readings[stop.share][o[0]] for s, o in orders.items() if len(o) == len(self.live[s])}
        losses = {setting: self._loss(orders[setting][0], stop.share) for setting in readings}
        for setting, own in readings.items():
            ahead = [s for s in readings if readings[s].field == own.field and losses[s] < losses[setting]]
            leader = min(ahead, key=losses.__getitem__, default=setting)
            costs = [cost for other in ahead for cost in readings[other].costs]
            if losses[setting] > losses[leader] * (1 + stop.setting_margin) and not _may_be_cheaper(own.costs, costs):
                for rung in self.live.pop(setting):
                    self._track.prune(
                        Run(setting, rung),
                        f"Its setting's best held-out loss was {losses[setting]:.4g}, against {losses[leader]:.4g} for "
                        f"{self._entrants[leader].name}, and those ahead included one as small and one as fast.",
                    )

    def _confirm(self) -> None:
        """Give each further seed to those still in contention."""
        self.live = {setting: [rung] for setting, rung in self.chosen.items()}
        for runs in self._seed_rounds():
            self._read(runs, 1)
            if lost := [run for run in runs if math.isinf(self._loss(run, 1))]:
                for run in lost:
                    self._step_down(run)
                return self._confirm()
        return None

    def _seed_rounds(self) -> Iterator[list[Run]]:
        """Each round is chosen from the readings of those before it."""
        for seed in range(1, max((entrant.seeds for entrant in self._entrants), default=0)):
            if self._drops_settings:
                self._keep_contenders(seed)
            yield [Run(s, self.chosen[s], seed) for s in self.live if seed < self._entrants[s].seeds]
        while runs := self._leaders_next_seeds():
            self.live |= {run.setting: [run.rung] for run in runs}
            yield runs

    def _leaders_next_seeds(self) -> list[Run]:
        """A hard seed can put the contenders behind a setting that never had it. That one must then have it too."""
        losses = {setting: self.mean_loss(setting, self._entrants[setting].seeds) for setting in self.chosen}
        runs: list[Run] = []
        for setting, rung in self.chosen.items():
            if not self._ahead_of(setting, losses):
                seeds = (Run(setting, rung, seed) for seed in range(self._entrants[setting].seeds))
                runs += [run for run in seeds if run not in self._readings[1]][:1]
        return runs

    def _ahead_of(self, setting: int, losses: Mapping[int, float]) -> list[float]:
        """The final losses that are below this setting's, and comparable with it."""
        fields = {s: self._readings[1][Run(s, self.chosen[s])].field for s in losses}
        return [loss for s, loss in losses.items() if fields[s] == fields[setting] and loss < losses[setting]]

    def _keep_contenders(self, seeds: int) -> None:
        losses = {setting: self.mean_loss(setting, seeds) for setting in self.live}
        most = MOST_CONTENDERS[min(seeds, len(MOST_CONTENDERS)) - 1]
        for setting, loss in losses.items():
            ahead = self._ahead_of(setting, losses)
            if len(ahead) >= most or loss > min(ahead, default=loss) * (1 + SEED_MARGIN):
                del self.live[setting]

    def _step_down(self, lost: Run) -> None:
        """A rate at which any seed diverged is out, and the next lower one takes its place."""
        del self.chosen[lost.setting]
        lower = Run(lost.setting, lost.rung - 1)
        if not self._readings[1][lost].broke and lower.rung in self._entrants[lost.setting].rates:
            self._read([lower], 1)
            self.chosen[lost.setting] = lower.rung
            if math.isinf(self._loss(lower, 1)):
                self._step_down(lower)


def _may_be_cheaper(own: Sequence[Cost], others: Sequence[Cost]) -> bool:
    """Also if too few steps were timed to tell."""
    return any(all(may_be(mine, theirs) for theirs in others) for mine in own for may_be in (_smaller, _faster))


def _smaller(first: Cost, second: Cost) -> bool:
    return first.memory is None or second.memory is None or first.memory < second.memory * (1 - SMALLER)


def _faster(first: Cost, second: Cost) -> bool:
    if first.speed is None or second.speed is None or first.speed_noise is None or second.speed_noise is None:
        return True
    return first.speed > second.speed * (1 + max(FASTER, 2 * math.hypot(first.speed_noise, second.speed_noise)))
