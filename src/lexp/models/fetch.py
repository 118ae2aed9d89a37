"""Find a model's files, on disk or on the hub, so that a worker needs no network."""

from pathlib import Path

from lexp.spec.digest import digest, file_digest
from lexp.spec.errors import InputError, one_line
from lexp.spec.groups import ModelSpec
from lexp.spec.inputs import ModelFiles

_SETTINGS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_WEIGHT_FORMATS = (["model*.safetensors"], ["pytorch_model*.bin"])


def fetch_model(model: ModelSpec) -> ModelFiles:
    if model.id is None:
        return ModelFiles()
    folder = Path(model.id).expanduser()
    if folder.exists():
        return _local(model, folder.resolve())
    if model.id.startswith((".", "/", "~")) or model.id.count("/") > 1:
        raise InputError(f"model.id={model.id}: no such folder.")
    return _download(model, model.id)


def _patterns(model: ModelSpec) -> list[str]:
    return _SETTINGS + (["*.py"] if model.trust_remote_code else [])


def _matching(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted(file for pattern in patterns for file in folder.glob(pattern))


def _local(model: ModelSpec, folder: Path) -> ModelFiles:
    if not (folder / "config.json").is_file():
        raise InputError(f"model.id={model.id} should be a folder with a config.json, as save_pretrained writes.")
    weights = [file for patterns in _WEIGHT_FORMATS for file in _matching(folder, patterns) if model.pretrained]
    if model.pretrained and not weights:
        raise InputError(f"model.id={model.id} holds no model.safetensors or pytorch_model.bin.")
    files = _matching(folder, _patterns(model)) + weights
    return ModelFiles(folder=folder, revision="local-" + digest({f.name: file_digest(f) for f in files})[:16])


def _download(model: ModelSpec, repo: str) -> ModelFiles:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):  # type: ignore[misc, unused-ignore]
        """Stays hidden unless there is something to wait for."""

        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(*args, **kwargs | {"delay": 3, "leave": False})

    for weights in _WEIGHT_FORMATS if model.pretrained else [[]]:
        try:
            found = snapshot_download(
                repo,
                revision=model.revision,
                allow_patterns=_patterns(model) + weights,
                ignore_patterns=["*/*"],
                tqdm_class=LateBar,
            )
        except Exception as error:
            raise InputError(explain_hub_error(f"model.id={repo}", repo, error)) from error
        folder = Path(found)
        if (folder / "config.json").is_file() and (not weights or _matching(folder, weights)):
            return ModelFiles(folder=folder, revision=folder.name)
    raise InputError(f"model.id={repo} is not a Transformers model: it lacks config.json or weights.")


def explain_hub_error(setting: str, repo: str, error: BaseException) -> str:
    from huggingface_hub import errors

    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(cause, errors.GatedRepoError):
        return f"{setting} is gated. Accept its terms at https://huggingface.co/{repo}, then {log_in}."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{setting} has no such revision on the hub."
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if status in (401, 403, 404) or isinstance(cause, errors.HFValidationError):
        return (
            f"{setting} is not on this machine, and the hub does not offer it. "
            f"Check the name; if it is private or gated, {log_in}."
        )
    return f"{setting} is not in the cache, and the hub cannot be reached. {one_line(cause, 120)}"
