"""Log a Transformers pipeline to a cell's run, and add it to MLflow's model registry."""

from importlib.metadata import version
from typing import Any, NamedTuple

import mlflow
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from lexp.tracking.store import connect
from lexp.utils.errors import InputError

_REQUIRED = ("accelerate", "torch", "transformers")


class Servable(NamedTuple):
    pipeline: Any
    is_chat: bool
    prompt_template: str | None
    """A format string, whose only field is `{prompt}`."""
    add_special_tokens: bool
    model_card: Any


class Registry:
    def __init__(self, uri: str, run_id: str, name: str) -> None:
        """Refuses a name or a run that will not do, which is quick beside loading the model."""
        self._client, self._name = connect(uri), name
        self._run = self._client.get_run(run_id)
        if self._run.info.lifecycle_stage != "active":
            raise InputError(f"This cell's MLflow run, {run_id}, is deleted. Restore it there.")
        try:
            self._client.get_registered_model(name)
        except MlflowException as error:
            if error.error_code == "INVALID_PARAMETER_VALUE":
                raise InputError(f"MLflow takes no model named '{name}'. {error.message}") from None
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND"):
                raise

    def register(self, model: Servable, tags: dict[str, str]) -> str:
        """Return the URI of the new version."""
        info, limit = self._run.info, model.pipeline.model.generation_config.max_new_tokens
        settings = {"add_special_tokens": model.add_special_tokens, "do_sample": False, "max_new_tokens": limit}
        logged = self._client.create_logged_model(info.experiment_id, "model", info.run_id, tags, self._run.data.params)
        mlflow.set_tracking_uri(self._client.tracking_uri)  # log_model takes no client.
        registered = mlflow.transformers.log_model(
            model.pipeline,
            model_id=logged.model_id,
            run_id=info.run_id,
            registered_model_name=self._name,
            tags=tags,
            task="llm/v1/chat" if model.is_chat else "text-generation",
            signature=None if model.is_chat else _text_signature(limit),
            model_config=settings if model.is_chat else settings | {"return_full_text": False},
            prompt_template=model.prompt_template,
            model_card=model.model_card,
            # To infer them, MLflow would load the model once more.
            pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in _REQUIRED],
        )
        return f"models:/{self._name}/{registered.registered_model_version}"


def _text_signature(max_new_tokens: int) -> ModelSignature:
    params = [
        ParamSpec("max_new_tokens", "long", max_new_tokens),
        ParamSpec("do_sample", "boolean", False),
        ParamSpec("temperature", "double", 1.0),
    ]
    return ModelSignature(Schema([ColSpec("string")]), Schema([ColSpec("string")]), ParamSchema(params))
