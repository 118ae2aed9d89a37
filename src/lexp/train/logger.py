"""A Lightning logger that writes to the cell's folder. The commanding process forwards that to MLflow."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.loggers import Logger

from lexp.results import lines
from lexp.results.folder import CellFolder
from lexp.results.metrics import METRICS, STEP_PREFIX


class CellLogger(Logger):
    def __init__(self, folder: CellFolder) -> None:
        self._folder = folder
        self._step: dict[str, float] = {}

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self._folder.path)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The spec is already in the folder."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        series = {}
        for name, value in metrics.items():
            if name.startswith(STEP_PREFIX):
                self._step[name.removeprefix(STEP_PREFIX)] = value
            elif name not in (*METRICS, "epoch"):  # Summaries go to result.json, and Lightning adds `epoch`.
                series[name] = float(value)
        if series:
            lines.append(self._folder.series_file, {**series, "step": step or 0})
        # The module logs after every callback, so its loss completes the step's line.
        if f"{STEP_PREFIX}loss" in metrics:
            own = {name.removeprefix(STEP_PREFIX): value for name, value in metrics.items()}
            lines.append(self._folder.steps_file, {"step": step, **own, **self._step})
            self._step = {}
