"""Through MLflow's client for Databricks, against a stand-in on loopback."""

import shutil
import subprocess
import sys

from support import databricks
from support.ports import free_port, is_listening
from support.project import wait_until

SHORT = "model=tiny steps=2 data.eval_size=2"


def test_a_plain_name_goes_in_the_users_home_folder(project, monkeypatch, empty_store):
    port, workspace = free_port(), project.path / "workspace"
    workspace.mkdir()
    store = f"sqlite:///{shutil.copy(empty_store, workspace)}"
    settings = {"HOST": f"http://127.0.0.1:{port}", "TOKEN": databricks.TOKEN, "AUTH_TYPE": "pat"}
    for name, value in (settings | {"CONFIG_FILE": str(project.write("databrickscfg", ""))}).items():
        monkeypatch.setenv(f"DATABRICKS_{name}", value)
    command = [sys.executable, "-P", databricks.__file__, str(port), str(workspace)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_listening(port))
            monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
            home = f"/Users/{databricks.USER}/lexp"
            for _ in range(2):
                assert f"open {home}, and search for tags.sweeps LIKE" in project.succeed(SHORT).out
            project.succeed(f"{SHORT} name=/Shared/ours")
            assert "search for tags.sweeps LIKE" in project.succeed("ui").out
        finally:
            server.kill()
    for name in (home, "/Shared/ours"):
        assert [run.info.status for run in project.runs(name, store)] == ["FINISHED"]
