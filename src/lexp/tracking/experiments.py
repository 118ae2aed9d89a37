"""Find or create the MLflow experiment that a `name` stands for."""

import time
from collections.abc import Callable
from functools import cached_property

from mlflow import MlflowClient
from mlflow.entities import Experiment
from mlflow.exceptions import MlflowException
from mlflow.utils.databricks_utils import get_databricks_host_creds
from mlflow.utils.rest_utils import http_request_safe

from lexp.tracking.store import is_databricks
from lexp.tracking.ui import EXPERIMENT_TAGS


class Experiments:
    def __init__(self, client: MlflowClient, say: Callable[[str], None]) -> None:
        self.client, self._say = client, say
        self.known: dict[str, Experiment] = {}
        """By `name`. Deleted ones are here too."""

    def find(self, name: str) -> Experiment | None:
        if name not in self.known and (found := self.client.get_experiment_by_name(self._full_name(name))):
            self.known[name] = found
        return self.known.get(name)

    def is_deleted(self, name: str) -> bool:
        return (found := self.find(name)) is not None and found.lifecycle_stage != "active"

    def active_id(self, name: str) -> str:
        """The experiment's id. It is created if there is none, or if the one of that name is deleted."""
        if self.find(name) is None or self.is_deleted(name):
            try:
                self._create(name)
            except MlflowException:  # Another process has just created it, or a deleted one holds the name.
                if (found := self.find(name)) is None:
                    raise
                if self.is_deleted(name):
                    self._free_name(found)
                    self._create(name)
        return str(self.known[name].experiment_id)

    def _create(self, name: str) -> None:
        self.known.pop(name, None)
        created = self.client.create_experiment(self._full_name(name), tags=EXPERIMENT_TAGS)
        self.known[name] = self.client.get_experiment(created)

    def _free_name(self, deleted: Experiment) -> None:
        """Rename a deleted experiment, which MLflow allows only while it is restored."""
        renamed = f"{deleted.name} (deleted, {time.strftime('%Y-%m-%d')}, id {deleted.experiment_id})"
        self.client.restore_experiment(deleted.experiment_id)
        try:
            self.client.rename_experiment(deleted.experiment_id, renamed)
        finally:
            self.client.delete_experiment(deleted.experiment_id)
        self._say(f"The MLflow experiment '{deleted.name}' was deleted, so it starts anew. The old one is '{renamed}'.")

    def _full_name(self, name: str) -> str:
        """Databricks takes only a path in its workspace, so there any other name goes in the user's home folder."""
        return f"{self._home}/{name}" if is_databricks(self.client.tracking_uri) and name[0] != "/" else name

    @cached_property
    def _home(self) -> str:
        credentials = get_databricks_host_creds(self.client.tracking_uri)
        return f"/Users/{http_request_safe(credentials, '/api/2.0/preview/scim/v2/Me', 'GET').json()['userName']}"
