"""Hand a sweep to Hydra's launcher, or to a sweeper plugin."""

import math
from collections.abc import Callable

from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from lexp.cli.compose import CONFIG_NAME, Composer
from lexp.cli.overrides import for_hydra
from lexp.spec.errors import InputError
from lexp.sweep.runner import Sweep

_BUILT_IN = "hydra._internal.core_plugins."


def launch(composer: Composer, sweep: Sweep) -> None:
    def task(config: DictConfig) -> float:
        request = composer.request(config, HydraConfig.get())
        result = sweep.run(request)
        objective = result.metrics[request.spec.objective] if result.status == "ok" else None
        return math.nan if objective is None else objective

    chosen = composer.experiment_overrides()[0]
    master = composer.config(chosen)
    if not master.hydra.launcher._target_.startswith(_BUILT_IN):
        raise InputError("Cells run from this process only: leave hydra/launcher at basic.")
    if master.hydra.sweeper._target_.startswith(_BUILT_IN) and not master.hydra.sweeper.params:
        _launch_grid(composer, sweep, task)
    elif master.get("sweep") or master.get("cells"):
        raise InputError("An experiment's sweep and cells cannot be combined with hydra.sweeper. Keep one.")
    else:
        axes = [for_hydra(axis.key, ",".join(axis.values)) for axis in composer.axes]
        hydra = GlobalHydra.instance().hydra
        assert hydra is not None
        hydra.multirun(CONFIG_NAME, task, [*composer.hydra_overrides, *chosen, *axes, "hydra.mode=MULTIRUN"])


def _launch_grid(composer: Composer, sweep: Sweep, task: Callable[[DictConfig], float]) -> None:
    """In place of Hydra's basic sweeper, which knows no list of cells and checks none before the first runs."""
    for axis in composer.axes:
        if axis.continuous:
            raise InputError(f"{axis.key}={axis.values[0]} needs a sweeper plugin. List the values instead.")
    jobs = composer.jobs()
    pending = [jobs[position] for position in sweep.plan(composer.requests(jobs))]
    if not pending:
        return
    master = composer.config(pending[0])
    callbacks = Callbacks(master)
    context = HydraContext(config_loader=GlobalHydra.instance().config_loader(), callbacks=callbacks)
    launcher = Plugins.instance().instantiate_launcher(hydra_context=context, task_function=task, config=master)
    callbacks.on_multirun_start(config=master, config_name=CONFIG_NAME)
    for job in launcher.launch(pending, initial_job_idx=0):
        _ = job.return_value  # Raises what the job raised.
    callbacks.on_multirun_end(config=master, config_name=CONFIG_NAME)
