"""The columns of MLflow's SQL store that hold artifacts' paths, which no call of MLflow's can change."""

import sqlite3
from contextlib import closing
from pathlib import Path

_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_BUSY_TIMEOUT_SEC = 20


def artifact_locations(database: Path) -> dict[str, str]:
    """Each experiment's location, by its id."""
    with closing(sqlite3.connect(database, timeout=_BUSY_TIMEOUT_SEC)) as store:
        rows = store.execute("SELECT experiment_id, artifact_location FROM experiments")
        return {str(experiment): location or "" for experiment, location in rows}


def replace_location(database: Path, old: str, new: str) -> None:
    """Point every path at or below `old` to the same place below `new`, in one transaction."""
    with closing(sqlite3.connect(database, timeout=_BUSY_TIMEOUT_SEC)) as store, store:
        for table, column in _PATH_COLUMNS:
            store.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                {"old": old, "new": new},
            )
