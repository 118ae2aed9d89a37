"""A stand-in for a Databricks workspace: MLflow's own server on loopback, with a user and the rule for names."""

import os
import sys
from pathlib import Path

USER, TOKEN = "someone@example.com", "stand-in-token"


def serve(port, folder):
    os.environ["_MLFLOW_SERVER_FILE_STORE"] = f"sqlite:///{folder}/mlflow.db"
    os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"] = str(folder / "artifacts")
    from flask import request
    from mlflow.server import app

    @app.before_request
    def as_databricks():
        if request.path.startswith("/api/") and request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return {"error_code": "PERMISSION_DENIED", "message": "Invalid access token."}, 403
        if request.path == "/api/2.0/preview/scim/v2/Me":
            return {"userName": USER}
        is_named = request.path.endswith("/experiments/create")
        if is_named and str(Path(request.json["name"]).parent) not in (f"/Users/{USER}", "/Shared"):
            message = "An experiment name must be an absolute path within the Databricks workspace."
            return {"error_code": "INVALID_PARAMETER_VALUE", "message": message}, 400
        return None

    app.run("127.0.0.1", port)


if __name__ == "__main__":
    serve(int(sys.argv[1]), Path(sys.argv[2]))
