"""Show a sweep's progress: live bars on a terminal, and plain lines elsewhere."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Column

from lexp.cell.cell import Cell
from lexp.devices.machine import why_precision
from lexp.results.folder import CellFolder
from lexp.results.labels import distinguishing, label, typed_settings
from lexp.results.lines import Line, Tail
from lexp.results.ranking import criterion_of
from lexp.results.record import Phase, Result
from lexp.results.units import show_bytes, show_count, show_duration, show_number
from lexp.runtime.job import Prepared
from lexp.utils.locations import SPARE_CACHE, cache_dir
from lexp.utils.printable import printable
from lexp.utils.secrets import redact

_PLAIN_LINE_EVERY_SEC = 15
_MAX_CELLS_NAMED = 3
_TRIAL_LABEL_KEYS = ("method=", "batch=", "memory=", "memory.")
_RECENT_STEPS = 50
_MEMORY = {"memory_in_use_bytes": "in use", "memory_peak_bytes": "peak", "memory_total_bytes": "total"}


class CellWatch:
    """One running cell's phase, step and time left."""

    def __init__(self, folder: CellFolder, last_step: Callable[[int], int] = int) -> None:
        """`last_step` maps the cell's total steps to the step at which it will pause or end."""
        self.phase, self.description = Phase.STARTING, Phase.STARTING.value
        self.steps: int | None = None
        self._folder, self._last_step = folder, last_step
        self._tail = Tail(folder.steps_file)
        self._recent: deque[Line] = deque(maxlen=_RECENT_STEPS)
        self._started = time.monotonic()

    def poll(self) -> None:
        if progress := self._folder.progress():
            self.phase, self.description, self.steps = progress.phase, progress.description, progress.steps
        if self.steps:  # Until then, the file may be an earlier attempt's.
            self._recent.extend(self._tail.new_lines())

    @property
    def latest(self) -> Line:
        return self._recent[-1] if self._recent else {"step": 0}

    @property
    def share(self) -> float:
        return float(self.latest["step"] / self.steps) if self.steps else 0.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def seconds_left(self) -> float | None:
        times = [line["step_time_sec"] for line in self._recent if not line["warmup"]]
        if not (times and self.steps):
            return None
        return float(fmean(times) * max(0, self._last_step(self.steps) - self.latest["step"]))

    def sweep_seconds_left(self, durations: list[float], cells_after: float) -> float | None:
        """Estimate the sweep's time left. Later cells are taken to last as long as earlier ones, or as this one."""
        left = self.seconds_left
        if not durations:
            return None if left is None else left + cells_after * (self.elapsed + left)
        usual = fmean(durations)
        return (max(0.0, usual - self.elapsed) if left is None else left) + cells_after * usual


class StepLog:
    def __init__(self, folder: CellFolder, every: int) -> None:
        self._tail, self._every = Tail(folder.steps_file), every
        self._losses: dict[int, float] = {}

    def new_lines(self) -> Iterator[str]:
        """Yield a line every `every` steps, with the mean loss since the previous line."""
        for line in self._tail.new_lines():
            self._losses[line["step"]] = line["loss"]
            if line["step"] % self._every == 0:
                yield _format_step(line, fmean(self._losses.values()))
                self._losses.clear()


def _format_step(line: Line, loss: float) -> str:
    parts = [f"step {line['step']}", f"epoch {line['epoch']:.2f}", f"loss {loss:.4f}", f"lr {line['lr']:.3g}"]
    parts += [f"gradient norm {line['grad_norm']:.3g}"] if line.get("grad_norm") is not None else []
    return ", ".join(parts + [f"{show_bytes(line[key])} {name}" for key, name in _MEMORY.items() if line.get(key)])


class Display:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._bars = Progress(
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=44)),
            BarColumn(bar_width=16),
            TextColumn("{task.fields[detail]}", markup=False),
            console=console,
            transient=True,
            auto_refresh=False,  # A drawing thread would take time from the steps being measured.
            redirect_stdout=False,
            disable=not console.is_terminal,
        )
        self._sweep_bar = self._bars.add_task("", total=None, detail="", visible=False)
        self._labels: dict[object, str] = {}
        self._printed: set[str] = set()
        self._trials: set[Cell] = set()
        self._ended = self._size = 0
        self._has_no_end = False
        """Whether a sweeper plugin draws the cells, and does not say how many."""
        self._round: str | None = None
        """The title of a search's current round. A search counts its cells and time by round."""
        self._round_opening = ""
        self._expected: Sequence[Cell] = ()
        self._durations: list[float] = []
        self._running: dict[Cell, tuple[CellWatch, TaskID]] = {}
        self._step_logs: dict[Cell, StepLog] = {}
        self._last_line = 0.0

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def say(self, text: str, style: str | None = None) -> None:
        """Print a line, unless the same line has been printed already."""
        if text not in self._printed:
            self._printed.add(text)
            self._print(text, style)

    def _print(self, text: str, style: str | None) -> None:
        shown = printable(redact(text), keep="\n")
        self._console.print(shown, style=style, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def waiting(self, text: str) -> None:
        self._bars.update(self._sweep_bar, description=printable(text), visible=True, refresh=True)

    def expect(self, cells: Sequence[Cell]) -> None:
        """Announce all of a search's cells, so that labels stay the same from round to round."""
        self._expected = cells

    def next_round(self, title: str, standing: str) -> None:
        """Start a search's round. Its heading is printed only if it has cells to train."""
        self._round, self._round_opening = title, f"{title}. {standing}"

    def begin(self, cells: Sequence[Cell], to_train: int) -> None:
        typed = [typed_settings(cell.overrides, cell.spec.label) for cell in (*cells, *self._expected)]
        for cell, settings in zip(cells, distinguishing(typed), strict=False):
            self._labels[cell.key] = label(settings)
        self.automatic_choices(cells)
        self._size = len(cells)
        if self._round:
            self._ended, self._size, self._durations = 0, to_train, []
            if to_train:
                self._print(self._round_opening, "bold")

    def drawing(self, count: int | None) -> None:
        """Announce how many cells a sweeper plugin will draw, if that is known."""
        self._size, self._has_no_end = count or 0, not count

    def drawn(self, cell: Cell, swept: Collection[str]) -> None:
        is_repeated, typed = cell.key in self._labels, typed_settings(cell.overrides)
        self._labels[cell.key] = label({key: text for key, text in typed.items() if key in swept})
        self.automatic_choices([cell])
        if is_repeated:
            self.say(f"{self._heading(cell)}: drawn before, so it keeps its result")
            self._ended += 1

    def automatic_choices(self, cells: Sequence[Cell]) -> None:
        if cache_dir().name == SPARE_CACHE:
            self.say(f"The usual cache cannot be written, so lexp uses ./{SPARE_CACHE}. LEXP_CACHE names another.")
        for cell in cells:
            spec, asked = cell.spec, cell.asked
            if asked.hardware.kind == "auto":
                self.say(f"hardware=auto chose {spec.hardware.name}: {cell.device.label}.")
            if asked.precision.dtype == "auto":
                self.say(f"precision=auto chose {spec.precision.name}: {why_precision(cell.device)}.")
            if asked.strategy.engine != spec.strategy.engine:
                self.say(f"strategy=auto chose {spec.strategy.name} for more than one device.")

    def prepared(self, cell: Cell, prepared: Prepared) -> None:
        model, data = cell.spec.model, cell.spec.data
        self.say(f"Model {model.id or model.name}: {show_count(prepared.parameters)} parameters.")
        self.say(f"Data {data.title}: {prepared.summary}.")
        if prepared.accuracy:
            self.say(prepared.accuracy)
        for warning in prepared.warnings:
            self.warn(warning)

    def warn(self, warning: str) -> None:
        self.say(f"Warning: {warning}", "yellow")

    def will_not_fit(self, cells: Sequence[Cell]) -> None:
        names = "; ".join(map(self._label, cells[:_MAX_CELLS_NAMED])) + "; ..." * (len(cells) > _MAX_CELLS_NAMED)
        self.warn(f"Predicted not to fit, but run all the same unless skip_predicted_oom=true: {names}.")

    def trial(self, cell: Cell) -> None:
        self._trials.add(cell)
        self.automatic_choices([cell])

    def scoring_untrained(self) -> None:
        self.say("Scoring the untrained model, once for all the cells that share it.")

    def scoring_reference(self) -> None:
        self.say("Computing the reference's log-probabilities, but for those that another cell has cached.")

    def stopping(self, out_of_time: bool) -> None:
        why = "The budget has run out." if out_of_time else "A second Ctrl-C stops at once."
        self.say(f"Stopping after this step, with a checkpoint. {why}")

    def held_elsewhere(self, cell: Cell) -> None:
        self.say(f"{self._heading(cell)}: another sweep is running it; waiting for its result.")

    def starting(self, cell: Cell, folder: CellFolder) -> None:
        if any(folder.checkpoints.glob("step-*")) and not self._round:
            self.say(f"{self._heading(cell)}: resuming from its checkpoint")
        self._last_line = time.monotonic()

    def follow(self, cell: Cell, folder: CellFolder, share: float) -> None:
        if cell not in self._running:
            last_step = partial(cell.pause_step, share)
            self._running[cell] = (
                CellWatch(folder, last_step),
                self._bars.add_task(self._label(cell), total=1, detail=""),
            )
            if cell.spec.log_every and cell not in self._trials:
                self._step_logs[cell] = StepLog(folder, cell.spec.log_every)

    def refresh(self) -> None:
        if not self._running:
            return
        watches, cells = [watch for watch, _ in self._running.values()], max(self._size, self._ended + 1)
        for watch in watches:
            watch.poll()
        after = max(0, cells - self._ended - len(watches)) / len(watches)
        sweep_left = None if self._has_no_end else watches[-1].sweep_seconds_left(self._durations, after)
        self._bars.update(
            self._sweep_bar,
            description=self._round or "Sweep",
            total=None if self._has_no_end else cells,
            completed=self._ended + sum(watch.share for watch in watches),
            detail=f"cell {self._position}{_time_left(sweep_left, '')}",
            visible=cells > 1 or bool(self._round),
        )
        prints_line = not self._console.is_terminal and time.monotonic() - self._last_line >= _PLAIN_LINE_EVERY_SEC
        for cell, (watch, bar) in self._running.items():
            self._print_step_log(cell)
            is_trial = cell in self._trials or cell.request.timed_for  # It ends by the clock, not by its steps.
            activity = watch.description if is_trial else _activity(watch)
            self._bars.update(bar, completed=watch.share, detail=activity)
            if prints_line and not is_trial:
                self._last_line = time.monotonic()
                self.say(f"{self._heading(cell)}: {activity}{_time_left(sweep_left, self._scope) if cells > 1 else ''}")
        self._bars.refresh()

    def ended(self, cell: Cell, result: Result, skipped: bool) -> None:
        at_once, seconds = max(1, len(self._running)), result.metrics["total_time_sec"] or 0.0
        if cell in self._running:
            self._print_step_log(cell)
            self._step_logs.pop(cell, None)
            watch, bar = self._running.pop(cell)
            self._bars.remove_task(bar)
            seconds = watch.elapsed
        if cell in self._trials:
            speed = result.metrics["tokens_per_sec"]
            found = f"{show_number(speed)} tokens/s" if speed and result.status == "ok" else result.status
            self.say(f"{self._heading(cell)}: {found}{', as found earlier' * skipped}")
            return
        if skipped and self._round:
            return
        speed, to_come = result.metrics["tokens_per_sec"], self._size - self._ended - 1
        if skipped:
            self.say(f"{self._heading(cell)}: skipped, already done{_other_versions(result, cell)}")
        elif result.status in ("ok", "pruned"):
            self._durations.append(seconds)
            self.say(
                f"{self._heading(cell)}: {_outcome_text(result, seconds)}"
                + ("" if (accuracy := result.metrics["accuracy"]) is None else f", accuracy {accuracy:.1%}")
                + ("" if (f1 := result.metrics["macro_f1"]) is None else f", macro-F1 {f1:.1%}")
                + (f", {show_number(speed)} tokens/s" if speed else "")
                + (_time_left(to_come * fmean(self._durations) / at_once, self._scope) if to_come > 0 else "")
            )
        else:
            self.say(f"{self._heading(cell)}: {result.status}. {result.error}", "red")
        self._ended += 1

    @property
    def _scope(self) -> str:
        return " in this round" if self._round else " in all"

    def _print_step_log(self, cell: Cell) -> None:
        for line in self._step_logs[cell].new_lines() if cell in self._step_logs else ():
            self._last_line = time.monotonic()
            self.say(f"{self._heading(cell)}: {line}")

    def _label(self, cell: Cell) -> str:
        if cell in self._trials:
            return " ".join(override for override in cell.overrides if override.startswith(_TRIAL_LABEL_KEYS))
        return self._labels.get(cell.key) or printable(" ".join(cell.overrides) or f"method={cell.spec.method.name}")

    def _heading(self, cell: Cell) -> str:
        if cell in self._trials:
            return f"Trial {self._label(cell)}"
        return f"[{self._position}] {self._label(cell)}"

    @property
    def _position(self) -> str:
        return f"{self._ended + 1}" + ("" if self._has_no_end else f"/{max(self._size, self._ended + 1)}")


def _outcome_text(result: Result, seconds: float) -> str:
    if result.timed_for:
        return f"only timed, in {show_duration(seconds)}"
    criterion = criterion_of(result)
    if stop := result.stop:
        return f"paused after step {stop.step}, {criterion.title} {criterion.show(criterion.at(stop))}"
    return f"ok in {show_duration(seconds)}, {criterion.title} {criterion.show(result.metrics[criterion.metric] or 0)}"


def _activity(watch: CellWatch) -> str:
    latest = watch.latest
    activity = f"step {latest['step']}/{watch.steps}" if watch.phase is Phase.TRAINING else watch.description
    if latest.get("loss") is not None:
        activity += f", loss {latest['loss']:.3f}"
    return activity + _time_left(watch.seconds_left, "")


def _time_left(seconds: float | None, of: str) -> str:
    return "" if seconds is None else f", {show_duration(seconds)} left{of}"


def _other_versions(result: Result, cell: Cell) -> str:
    then = result.environment.get("versions", {})
    changed = [f"{name} {then[name]} (now {now})" for name, now in cell.versions.items() if then.get(name, now) != now]
    return f" with {', '.join(changed)}; rerun=true repeats it" if changed else ""
