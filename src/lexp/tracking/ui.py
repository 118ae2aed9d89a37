"""Start MLflow's UI, and link to its table of runs."""

import json
import sys
from typing import TYPE_CHECKING
from urllib.parse import quote, urlencode

from lexp.tracking.tags import sweep_filter

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment

# By default the UI opens at its pages for traces, and lists runs with no metrics.
_VIEW = "lexp"
_VIEW_PREFIX = "mlflow.sharedViewState."
_METRICS = ("accuracy", "preference_error", "eval_loss", "tokens_per_sec", "memory_peak_bytes", "mfu")
_COLUMNS: dict[str, object] = {"selectedColumns": [f"metrics.`{name}`" for name in _METRICS]}

EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development", _VIEW_PREFIX + _VIEW: json.dumps(_COLUMNS)}


def ui_command(uri: str, port: int) -> list[str]:
    address = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    return [sys.executable, "-m", "mlflow", "ui", "--backend-store-uri", uri, *address]


def runs_page(experiment: "Experiment") -> str:
    """The URL path of an experiment's table of runs."""
    return _page(experiment, {"viewStateShareKey": _VIEW} if _VIEW_PREFIX + _VIEW in experiment.tags else {})


def search_page(experiment: "Experiment", sweep: str) -> str:
    """The URL path of a search for a sweep's runs. The UI then ignores any view, and so shows no metrics."""
    return _page(experiment, {"searchFilter": sweep_filter(sweep)})


def saved_sweep_page(client: "MlflowClient", experiment: "Experiment", sweep: str) -> str:
    """Save a view of a sweep's runs with their metrics, and return its URL path."""
    from mlflow.exceptions import MlflowException

    view, state = f"{_VIEW}-{sweep}", json.dumps(_COLUMNS | {"searchFilter": sweep_filter(sweep)})
    try:
        client.set_experiment_tag(experiment.experiment_id, _VIEW_PREFIX + view, state)
    except MlflowException:  # The store may be read-only.
        return search_page(experiment, sweep)
    return _page(experiment, {"viewStateShareKey": view})


def _page(experiment: "Experiment", query: dict[str, str]) -> str:
    query = {"workflowType": "machine_learning"} | query
    return f"/#/experiments/{experiment.experiment_id}/runs?{urlencode(query, quote_via=quote)}"


def with_runs(client: "MlflowClient", sweep: str | None = None) -> list["Experiment"]:
    """The experiments that have runs, or runs of this sweep, newest first."""
    query = sweep_filter(sweep) if sweep else ""
    found = client.search_experiments()
    return [each for each in found if client.search_runs([each.experiment_id], query, max_results=1)]
