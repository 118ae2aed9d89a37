"""Build the commands that a report suggests: to train or show one cell, tune the learning rates or report again."""

import json
import math
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lexp.report.entries import LR_KEYS, Run
from lexp.results.labels import short_path
from lexp.spec.keys import flatten
from lexp.utils.locations import DEFAULT_OUTPUT_DIR
from lexp.utils.printable import shell_command
from lexp.utils.secrets import redact_overrides

_TUNING = ("lr=auto", "search=race")
_LAUNCHER = ("hydra/launcher", "hydra.launcher")


class Invocation(NamedTuple):
    """How lexp was started, so that suggested commands match it."""

    program: str = "lexp"
    arguments: Sequence[str] | None = None
    """The sweep's arguments, if the report ends a sweep."""
    config_dir: Path | None = None
    selection: Sequence[str] = ()
    """The arguments that chose the results, if `lexp report` makes the report."""

    def command(self, arguments: Iterable[str]) -> str:
        return f"{self.program} {shell_command(redact_overrides(arguments))}".strip()


PLAIN_LEXP = Invocation()


def tuning_command(runs: Sequence[Run], invocation: Invocation) -> str:
    """Build the command that repeats the sweep with a learning-rate search."""
    arguments = invocation.arguments if invocation.arguments is not None else ["-m", *_sweep_overrides(runs)]
    return invocation.command(
        [*(argument for argument in arguments if _key(argument) not in (*LR_KEYS, "search")), *_TUNING]
    )


def training_command(run: Run, trained: Run, siblings: Sequence[Run], invocation: Invocation) -> str | None:
    """Build the command for `run` at the learning rate and seed of `trained`, or None if none can single it out."""
    own = ("seed", *LR_KEYS)
    typed = {key: text for key, text in run.typed.items() if key not in (*own, "rerun")}
    typed |= {key: trained.typed[key] for key in own if key in trained.typed}
    if any(other.result.lr_auto and other.setting_key == trained.setting_key for other in siblings):
        typed.setdefault("lr", str(trained.result.spec["lr"]))
    if "experiment" in typed:
        # An experiment's `cells` become one only if the command sets every key that any of them sets.
        same_experiment = [other for other in siblings if other.typed.get("experiment") == typed["experiment"]]
        values = flatten(trained.result.spec)
        for key in dict.fromkeys(
            key for other in same_experiment for key in other.typed if key not in (*typed, "rerun")
        ):
            if key not in values and f"{key}.name" not in values:
                return None
            typed[key] = _as_override(values.get(key, values.get(f"{key}.name")))
    config_dir = ["--config-dir", str(invocation.config_dir)] if invocation.config_dir else []
    launcher = [argument for argument in invocation.arguments or () if _key(argument).startswith(_LAUNCHER)]
    return invocation.command([*config_dir, *(f"{key}={text}" for key, text in typed.items()), *launcher])


def show_command(run: Run, invocation: Invocation) -> str:
    """Build `lexp show` for a cell. Its id finds it only below `multirun`, in a folder that was not renamed."""
    path = run.folder.path
    has_id = path.name.endswith(f"-{run.result.cell}") and path.is_relative_to(_usual_folder(Path.cwd()))
    return invocation.command(["show", run.result.cell if has_id else short_path(path)])


@cache
def _usual_folder(current: Path) -> Path:
    return (current / DEFAULT_OUTPUT_DIR).resolve()


def config_command(run: Run, invocation: Invocation) -> str:
    """Build the command that runs a cell from its own `config.yaml`."""
    return invocation.command([short_path(run.folder.config_file)])


def source_command(source: str, invocation: Invocation) -> str:
    """Build the command that reports on one source of the same results."""
    return invocation.command(["report", *invocation.selection, "--source", source])


def _sweep_overrides(runs: Sequence[Run]) -> list[str]:
    """Rebuild a sweep's overrides from those of its cells."""
    keys = dict.fromkeys(key for run in runs for key in run.typed if key not in (*LR_KEYS, "rerun"))
    points = [{key: _typed_or_used(run, key) for key in keys} for run in runs]
    axes = {key: list(dict.fromkeys(filter(None, (point[key] for point in points)))) for key in keys}
    swept = [key for key, values in axes.items() if len(values) > 1 and key != "seed"]
    is_product = len({tuple(point[key] for key in swept) for point in points}) >= math.prod(len(axes[k]) for k in swept)
    if "experiment" in axes and ("label" in axes or not is_product):  # The experiment's file lists those cells.
        shared = {key for key in axes if key not in swept and all(key in run.typed for run in runs)}
        axes = {key: values for key, values in axes.items() if key in (*shared, "experiment", "seed")}
    return [f"{key}={','.join(values)}" for key, values in axes.items() if key != "label"]


def _typed_or_used(run: Run, key: str) -> str | None:
    return run.typed.get(key) or (_as_override(run.settings[key]) if key in run.settings else None)


def _as_override(value: Any) -> str:
    """Format a value in Hydra's override grammar, which is JSON's but for a mapping's bare keys."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_as_override(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return f"[{','.join(map(_as_override, value))}]"
    return value if isinstance(value, str) and value.isidentifier() else json.dumps(value, ensure_ascii=False)


def _key(argument: str) -> str:
    return argument.lstrip("+").partition("=")[0]
