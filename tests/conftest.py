import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from lexp.sweep.workers import Workers
from support.project import Project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LEXP_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        patch.delenv("FORCE_COLOR", raising=False)
        yield


@pytest.fixture(scope="session")
def workers(isolated_environment):
    """One fork server for the whole run, so that the libraries are imported once."""
    with Workers() as shared:
        yield shared


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory, isolated_environment):
    """Creating MLflow's tables takes seconds, and copying them none."""
    from mlflow import MlflowClient

    folder = tmp_path_factory.mktemp("store")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        MlflowClient(f"sqlite:///{folder}/mlflow.db")
    return folder / "mlflow.db"


@pytest.fixture
def project(tmp_path, monkeypatch, workers, empty_store):
    """An empty folder to run lexp in."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)  # A stock MLFlowLogger sets it for good.
    (tmp_path / "mlflow.db").write_bytes(empty_store.read_bytes())
    return Project(tmp_path, workers)


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("LEXP_TEST_DATA"):
        pytest.skip("LEXP_TEST_DATA names no folder of public data")
    return Path(os.environ["LEXP_TEST_DATA"]) / "data"
