"""Locate and connect to MLflow's tracking store, and say what is wrong with it."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

from filelock import FileLock

from lexp.compat.mlflow_tables import artifact_locations, replace_location
from lexp.results.labels import short_path
from lexp.utils.errors import InputError, one_line
from lexp.utils.secrets import redact, replace_credentials

if TYPE_CHECKING:
    from mlflow import MlflowClient

DATABASE = "mlflow.db"
_ARTIFACTS = "mlruns"
_DEFAULT_EXPERIMENT = "0"
_SQLITE = "sqlite:///"

# With MLflow's own retries, a server that is down would hold each call for minutes.
_CLIENT_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_DATABRICKS_ENDPOINT_HTTP_RETRY_TIMEOUT": "15",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
_LOG_LEVELS = dict.fromkeys(("mlflow", "alembic", "urllib3", "databricks.sdk"), logging.ERROR) | {
    "mlflow.store.db.utils": logging.CRITICAL  # It logs the traceback of each error that it raises.
}


class StoreError(OSError):
    """MLflow failed, through no mistake in the command."""


def tracking_uri() -> str:
    """Return `MLFLOW_TRACKING_URI`, or else MLflow's default of SQLite in the current folder."""
    # Given an unescaped @ or /, a client takes a part of the password for the host, and quotes it in its errors.
    chosen = replace_credentials(os.environ.get("MLFLOW_TRACKING_URI", ""), lambda text: quote(text, safe=":%"))
    return chosen or f"{_SQLITE}{quote(str(Path.cwd() / DATABASE))}"


def is_server(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def is_databricks(uri: str) -> bool:
    return uri.partition("://")[0] == "databricks"


def sqlite_file(uri: str) -> Path | None:
    return Path(unquote(uri.removeprefix(_SQLITE).partition("?")[0])).absolute() if uri.startswith(_SQLITE) else None


def connect(uri: str) -> "MlflowClient":
    for name, value in _CLIENT_DEFAULTS.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    for name, level in _LOG_LEVELS.items():
        logging.getLogger(name).setLevel(level)
    if (database := sqlite_file(uri)) is None:
        return MlflowClient(uri)
    # Two processes that create one SQLite store collide.
    with FileLock(f"{DATABASE}.lock"):
        client = MlflowClient(uri)
        if database.resolve() == Path(DATABASE).resolve():
            _follow_move(database)
    return client


def _follow_move(database: Path) -> None:
    """MLflow stores absolute paths. If this project was moved or copied, point them to its own `mlruns/`.

    An experiment whose artifacts lie elsewhere is left alone, even if that place is out of reach just now.
    """
    locations = artifact_locations(database)
    old_root = Path(locations.get(_DEFAULT_EXPERIMENT, "")).parent  # It was made with the store, beside it.
    for experiment, location in locations.items():
        there, here = Path(location), Path.cwd() / _ARTIFACTS / experiment
        is_mlflows_choice = there.is_absolute() and there.parts[-2:] == here.parts[-2:]
        has_moved = here.exists() or (there.parent == old_root and not os.path.exists(there))  # noqa: PTH110
        if is_mlflows_choice and there != here and has_moved:
            replace_location(database, location, str(here))


def explain(error: Exception, uri: str) -> str:
    """Say in one sentence why a call to the store failed."""
    if database := sqlite_file(uri):
        name, text = short_path(database), str(error)
        is_gone = not (database.is_file() and database.stat().st_size)
        if "database is locked" in text:
            return f"{name} is locked by another process."
        if is_gone and ("readonly database" in text or "no such table" in text):
            return f"{name} was deleted while in use, and lexp sync fills a new one."
        if "not a database" in text or "image is malformed" in text:
            return f"{name} is damaged. Move it away, and lexp sync fills a new one."
    return redact(one_line(error, 200))


@contextmanager
def explaining(uri: str) -> Iterator[None]:
    """Turn a failure of the store into a short message."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise StoreError(f"MLflow failed: {explain(error, uri)}") from error
