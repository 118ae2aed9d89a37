"""Run MLflow's own monitor of the machine beside each training cell, if MLflow's switch is on."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from lexp.results.folder import CellFolder

if TYPE_CHECKING:
    from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor


class SystemMetrics:
    """`mlflow.start_run` would read the switch, but it holds one run at a time, and cells may run side by side."""

    def __init__(self, uri: str, warn: Callable[[str], None]) -> None:
        self._uri, self._warn = uri, warn
        self._monitors: dict[CellFolder, SystemMetricsMonitor] = {}

    def start(self, folder: CellFolder, run_id: str, is_here: bool) -> None:
        """`is_here` is whether the cell trains on this machine, which is all that the monitor can see."""
        self.stop(folder)  # After a failure of the store, the cell's monitor has given up.
        try:
            self._start(folder, run_id, is_here)
        except ValueError as mistake:  # In one of MLflow's variables.
            self._warn(f"No system metrics are logged. {mistake}")

    def _start(self, folder: CellFolder, run_id: str, is_here: bool) -> None:
        from mlflow.environment_variables import MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING

        if (is_on := MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING.get()) and is_here:
            from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

            self._monitors[folder] = SystemMetricsMonitor(run_id, resume_logging=True, tracking_uri=self._uri)
            self._monitors[folder].start()
        elif is_on:
            self._warn("No system metrics are logged under Slurm, since they would be this login node's.")

    def stop(self, folder: CellFolder) -> None:
        if monitor := self._monitors.pop(folder, None):
            monitor.finish()
