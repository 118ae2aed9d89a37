"""Compare ways to train a language model."""

import os

from lexp.api import load_results, run
from lexp.spec.errors import InputError

# Here, so that it precedes every import of MLflow, in workers and in users' own Trainers too.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

__all__ = ["InputError", "load_results", "run"]
