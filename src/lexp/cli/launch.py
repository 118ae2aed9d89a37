"""Run a command's cells: as a grid or a search, or through Hydra's launcher or a sweeper plugin."""

import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf
from rich.console import Console

from lexp.cli.compose import CONFIG_NAME, Composer, as_input_errors
from lexp.cli.overrides import for_hydra, option_name
from lexp.compat.hydra import BUILT_IN_PLUGINS, Callbacks
from lexp.display.display import Display
from lexp.results.labels import distinguishing, typed_settings
from lexp.results.ranking import criterion_of
from lexp.results.units import show_duration
from lexp.runtime.workers import Workers
from lexp.spec import keys
from lexp.spec.schema import Request
from lexp.sweep.batch_search import BatchTuner
from lexp.sweep.executors.nodes import Torchrun
from lexp.sweep.executors.slurm import SlurmExecutor
from lexp.sweep.runner import BudgetSpentError
from lexp.sweep.search.driver import RaceDriver, check_search, is_search
from lexp.sweep.sweep import Sweep
from lexp.utils.errors import InputError
from lexp.utils.locations import user_path

_SLURM = "hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher"
# Where Hydra's plugins for Optuna, Ax and Nevergrad keep the number of cells that they will draw.
_DRAWS = ("n_trials", "ax_config.max_trials", "optim.budget")

_Task = Callable[[DictConfig], float]


@contextmanager
def open_sweep(workers: Workers | None = None) -> Iterator[Sweep]:
    """Yield a sweep that reports to standard error. With no `workers`, it starts and ends its own."""
    display = Display(Console(stderr=True, force_jupyter=False))
    with nullcontext(workers) if workers else Workers() as running, Sweep(running, display) as sweep:
        yield sweep


def launch(composer: Composer, sweep: Sweep) -> bool:
    """Run the composer's cells. Returns False in a torchrun process that only served the one that ran them."""
    tuner = BatchTuner(sweep)

    def task(config: DictConfig) -> float:
        asked = composer.request(config, HydraConfig.get())
        if is_search([asked]) or (asked.spec.budget and sweep.runner.budget == math.inf):
            raise InputError("A sweeper plugin makes its own search. Leave out lr=auto, search=race and budget.")
        (request,) = tuner.resolve_auto([asked])
        if sweep.journal.draws_cells:
            sweep.display.drawn(sweep.cell_for(request), sweep.swept)
        result = sweep.run(request)
        metric = criterion_of(result).metric if request.spec.objective == "auto" else request.spec.objective
        objective = result.metrics.get(metric) if result.status == "ok" else None
        return _for_sweeper(objective, metric, sweep.display)

    if not choose_executor(composer, sweep):
        return False
    sweep.workers.start_probe()
    sweep.journal.arguments = composer.arguments
    if composer.has_sweeper_plugin:
        _launch_sweeper(composer, sweep, task)
    else:
        _launch_cells(composer, sweep, tuner, task)
    sweep.end()
    return True


def _for_sweeper(objective: float | None, metric: str, display: Display) -> float:
    """The objective, or for a cell that has none, NaN. That would end Optuna's study, which gets the worst value."""
    direction = getattr(HydraConfig.get().sweeper.get("direction"), "name", None)
    if direction not in ("minimize", "maximize"):
        return math.nan if objective is None else objective
    from lexp.report.measures import measure_of  # Imported late, since SciPy would slow every mistake's message.

    sign, other = (1, "minimize") if direction == "maximize" else (-1, "maximize")
    if measure_of(metric).better == -sign:
        display.warn(f"The sweeper is set to {direction} {metric}. You may want hydra.sweeper.direction={other}.")
    return -sign * math.inf if objective is None else objective


def choose_executor(composer: Composer, sweep: Sweep) -> bool:
    """Set the sweep up for torchrun or Slurm, if either applies. Returns whether this process is to run it."""
    launcher = composer.hydra_settings()["launcher"]["_target_"]
    if (torchrun := Torchrun.from_environment()) and not _join_torchrun(torchrun, composer, sweep):
        return False
    if launcher == _SLURM:
        _use_slurm(sweep, composer.primary_config())
    elif not launcher.startswith(BUILT_IN_PLUGINS):
        raise InputError("hydra/launcher is basic or slurm. To use several devices of this machine, set side_by_side.")
    return True


def _join_torchrun(torchrun: Torchrun, composer: Composer, sweep: Sweep) -> bool:
    config, typed = composer.primary_config(), {axis.key: option_name(axis.values[0]) for axis in composer.axes}
    if not torchrun.join(sweep.workers, user_path(typed.get("output_dir", config.output_dir)).absolute()):
        return False
    swept = {*typed, *(config.get("sweep") or {}), *(key for cell in config.get("cells") or [] for key in cell)}
    swept |= {*(config.hydra.sweeper.get("params") or ())}
    for key, started in (("nodes", torchrun.nodes), ("devices", torchrun.processes)):
        if key not in swept and config[key] < started:
            sweep.display.warn(
                f"Cells use {key}={config[key]}, whatever torchrun started. To use all, set {key}={started}."
            )
    return True


def _use_slurm(sweep: Sweep, config: DictConfig) -> None:
    from lexp.cli.submitit import submit

    if not shutil.which("sbatch"):
        raise InputError("This machine has no sbatch. Run the sweep on a login node of the cluster.")
    settings: Any = OmegaConf.to_container(config.hydra.launcher, resolve=True)
    context = HydraContext(config_loader=GlobalHydra.instance().config_loader(), callbacks=Callbacks(None))
    sweep.runner.executor = SlurmExecutor(sweep.workers, sweep.display, settings, partial(submit, config, context))


def _launch_sweeper(composer: Composer, sweep: Sweep, task: _Task) -> None:
    """Let a sweeper plugin choose the cells."""
    config, (experiment, *others) = composer.primary_config(), composer.experiment_overrides()
    if others:
        raise InputError("A sweeper plugin searches within one experiment. Run each by itself.")
    if config.get("sweep") or config.get("cells"):
        raise InputError("An experiment's sweep and cells cannot be combined with hydra.sweeper. Keep one.")
    sweep.journal.draws_cells = True
    params = [key.lstrip("+") for key in config.hydra.sweeper.get("params") or ()]
    for key in params:
        keys.check_key(key)
    sweep.swept = {*params, *(axis.key for axis in composer.axes if axis.is_sweep)}
    sweep.display.drawing(next(filter(None, (OmegaConf.select(config.hydra.sweeper, key) for key in _DRAWS)), None))
    if sweep.runner.executor.has_queue:
        composer.use_basic_launcher()  # The task function has each cell submitted, and waits for it.
    axes = [for_hydra(axis.key, axis.function or ",".join(axis.values)) for axis in composer.axes]
    overrides = [*composer.hydra_overrides, *experiment, *axes, "hydra.mode=MULTIRUN"]
    with as_input_errors():
        composer.hydra.multirun(CONFIG_NAME, task, overrides)


def _launch_cells(composer: Composer, sweep: Sweep, tuner: BatchTuner, task: _Task) -> None:
    """Run a grid or a search. Hydra's basic sweeper takes no list of cells, and checks none before the first runs."""
    requests, jobs = composer.listed_requests(), composer.jobs()
    check_search(requests)
    sweep.swept = distinguishing([typed_settings(request.overrides) for request in requests])[0].keys()
    sweep.runner.budget = requests[0].spec.budget or math.inf
    try:
        requests = tuner.resolve_auto(requests)
        if is_search(requests):
            with _multirun(composer.config(jobs[0])):
                RaceDriver(sweep, requests).run()
        elif pending := sweep.plan(requests):
            _run_grid(composer, sweep, [jobs[n] for n in pending], [requests[n] for n in pending], task)
    except BudgetSpentError:
        sweep.display.warn(f"The budget of {show_duration(sweep.runner.budget)} ran out. The same command continues.")


@contextmanager
def _multirun(config: DictConfig) -> Iterator[Callbacks]:
    callbacks = Callbacks(config)
    callbacks.on_multirun_start(config=config, config_name=CONFIG_NAME)
    yield callbacks
    callbacks.on_multirun_end(config=config, config_name=CONFIG_NAME)


def _run_grid(composer: Composer, sweep: Sweep, jobs: list[list[str]], requests: list[Request], task: _Task) -> None:
    # The basic launcher takes one job at a time and cannot be stopped, so such cells are done before it asks.
    at_once = sweep.runner.executor.has_queue or any(
        each.spec.side_by_side > 1 or each.spec.budget for each in requests
    )
    if composer.needs_launcher:
        with _multirun(config := composer.config(jobs[0])) as callbacks:
            if at_once:
                sweep.run_all(requests)
            if sweep.runner.executor.has_queue:
                return
            context = HydraContext(config_loader=GlobalHydra.instance().config_loader(), callbacks=callbacks)
            launcher = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=config)
            for job in launcher.launch(jobs, initial_job_idx=0):
                _ = job.return_value  # Raises what the job raised.
    elif at_once:
        sweep.run_all(requests)
    else:
        _run_in_turn(sweep, requests)


def _run_in_turn(sweep: Sweep, requests: list[Request]) -> None:
    """Do what Hydra's basic launcher would, without composing each cell again: an error stops no later cell."""
    errors = []
    for request in requests:
        try:
            sweep.run(request)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
