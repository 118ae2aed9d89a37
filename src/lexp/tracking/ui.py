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
_VIEW_TAG = f"mlflow.sharedViewState.{_VIEW}"
_METRICS = ("accuracy", "preference_error", "eval_loss", "tokens_per_sec", "memory_peak_bytes", "mfu")

EXPERIMENT_TAGS = {
    "mlflow.experimentKind": "custom_model_development",
    _VIEW_TAG: json.dumps({"selectedColumns": [f"metrics.`{name}`" for name in _METRICS]}),
}


def ui_command(uri: str, port: int) -> list[str]:
    address = ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    return [sys.executable, "-m", "mlflow", "ui", "--backend-store-uri", uri, *address]


def runs_page(experiment: "Experiment", sweep: str | None = None) -> str:
    """The URL path of an experiment's table of runs, or of one sweep's among them."""
    query = {"workflowType": "machine_learning"}
    query |= {"viewStateShareKey": _VIEW} if _VIEW_TAG in experiment.tags else {}
    query |= {"searchFilter": sweep_filter(sweep)} if sweep else {}
    return f"/#/experiments/{experiment.experiment_id}/runs?{urlencode(query, quote_via=quote)}"


def with_runs(client: "MlflowClient", sweep: str | None = None) -> list["Experiment"]:
    """The experiments that have runs, or runs of this sweep, newest first."""
    query = sweep_filter(sweep) if sweep else ""
    found = client.search_experiments()
    return [each for each in found if client.search_runs([each.experiment_id], query, max_results=1)]
