"""Find what MLflow already has of finished cells.

A SQLite store is read directly, since importing MLflow and loading whole runs takes far longer than skipping the cells.
"""

import filecmp
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from lexp.compat.mlflow_tables import artifact_folder, run_tags
from lexp.results.record import Result
from lexp.tracking.tags import DELIVERED_TAG, LABELLED_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_IDS_PER_QUERY = 200
_TAGS = (DELIVERED_TAG, LABELLED_TAG, "cell")


class Delivered(NamedTuple):
    """What a run's tags say that it has received."""

    is_active: bool
    ended_at: str | None
    labels: str | None
    cell: str | None

    @classmethod
    def to(cls, run: "Run") -> "Delivered":
        return cls(run.info.lifecycle_stage == "active", *map(run.data.tags.get, _TAGS))

    def has(self, result: Result) -> bool:
        return self.ended_at == str(result.ended_at)

    def needs(self, labels: Mapping[str, str], result: Result) -> bool:
        """A deleted run takes no labels, and nor does another cell's, which a copy of its result would name."""
        return self.is_active and self.cell == result.cell and self.labels != labels[LABELLED_TAG]


def ask_client(client: "MlflowClient", experiment_id: str, run_ids: Sequence[str]) -> dict[str, Delivered]:
    """Look runs up in any store, in bulk: single queries are far slower."""
    from mlflow.entities import ViewType

    ids = [repr(run_id) for run_id in run_ids if run_id.isalnum()]
    queries = (
        f"attributes.run_id IN ({', '.join(ids[n : n + _IDS_PER_QUERY])})" for n in range(0, len(ids), _IDS_PER_QUERY)
    )
    runs = (run for query in queries for run in client.search_runs([experiment_id], query, ViewType.ALL))
    return {run.info.run_id: Delivered.to(run) for run in runs}


def read_sqlite(database: Path, experiment: str, run_ids: Sequence[str]) -> dict[str, Delivered]:
    """`ask_client` for a SQLite store."""
    rows = run_tags(database, experiment, run_ids, _TAGS) if database.exists() else []
    return {run_id: Delivered(stage == "active", *tags) for run_id, stage, *tags in rows}


def has_artifact(database: Path, run_id: str, file: Path) -> bool:
    """Whether a run in a SQLite store has an equal copy of the file, in a folder of this machine."""
    folder = artifact_folder(database, run_id) if database.exists() else None
    return folder is not None and (copy := folder / file.name).is_file() and filecmp.cmp(file, copy, shallow=False)
