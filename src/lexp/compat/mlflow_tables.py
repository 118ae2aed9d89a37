"""The tables of MLflow's SQLite store: to change artifacts' paths, which no call of MLflow's can, and to read tags."""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_BUSY_TIMEOUT_SEC = 20


def _select(database: Path, query: str, *values: str) -> list[Any]:
    with closing(sqlite3.connect(database, timeout=_BUSY_TIMEOUT_SEC)) as store:
        return store.execute(query, values).fetchall()


def artifact_locations(database: Path) -> dict[str, str]:
    """Each experiment's location, by its id."""
    rows = _select(database, "SELECT experiment_id, artifact_location FROM experiments")
    return {str(experiment): location or "" for experiment, location in rows}


def artifact_folder(database: Path, run_id: str) -> Path | None:
    rows = _select(database, "SELECT artifact_uri FROM runs WHERE run_uuid = ?", run_id)
    return Path(rows[0][0]) if rows else None


def run_tags(database: Path, experiment: str, run_ids: Sequence[str], keys: Sequence[str]) -> list[Any]:
    """The id, the lifecycle stage and these tags of each of the runs that is in the named, active experiment."""
    tags = ", (SELECT value FROM tags WHERE key = ? AND run_uuid = runs.run_uuid)" * len(keys)
    query = (
        f"SELECT run_uuid, runs.lifecycle_stage{tags} FROM runs JOIN experiments USING (experiment_id) "
        "WHERE experiments.name = ? AND experiments.lifecycle_stage = 'active' "
        "AND run_uuid IN (SELECT value FROM json_each(?))"
    )
    return _select(database, query, *keys, experiment, json.dumps(run_ids))


def replace_location(database: Path, old: str, new: str) -> None:
    """Point every path at or below `old` to the same place below `new`, in one transaction."""
    with closing(sqlite3.connect(database, timeout=_BUSY_TIMEOUT_SEC)) as store, store:
        for table, column in _PATH_COLUMNS:
            store.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
                {"old": old, "new": new},
            )
