"""Find a model's files, on disk or on the hub, so that a worker needs no network."""

import json
from contextlib import suppress
from pathlib import Path

from lexp.results.folder import CellFolder
from lexp.spec.digest import digest, file_digest
from lexp.spec.errors import InputError, one_line
from lexp.spec.groups import ModelSpec, VisionSpec
from lexp.spec.inputs import ROUGH_TOKENIZER, Adapter, ModelFiles
from lexp.vision.saved import ENCODER_FOLDER, PROJECTION_FILE, SETTINGS_FILE, saved_vision

_SETTINGS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_ADAPTER = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"]
_WEIGHT_FORMATS = (["model*.safetensors"], ["pytorch_model*.bin"])


def fetch_model(model: ModelSpec, needs_tokenizer: bool = True) -> ModelFiles:
    if not needs_tokenizer and not model.pretrained and "model_type" in model.architecture:
        return ModelFiles(has_tokenizer=False)
    try:
        files = _find(model)
    except InputError as error:
        if model.pretrained or "model_type" not in model.architecture:
            raise
        raise InputError(f"{error} Only its tokenizer is needed; with model.id=null, bytes are the tokens.") from error
    if files.folder is not None:
        files.tokenizer = _content(_matching(files.folder, _patterns(model)))
        with suppress(OSError, ValueError, TypeError):  # Transformers will say what is wrong with it.
            files.config = dict(json.loads((files.folder / "config.json").read_bytes()))
    return files


def fetch_outline(model: ModelSpec, needs_tokenizer: bool = True) -> ModelFiles:
    """For a plan: no weights, and nothing at all if the model's architecture is written down."""
    is_written_down = "model_type" in model.architecture
    if is_written_down and not needs_tokenizer:
        return ModelFiles(has_tokenizer=False, config=model.architecture)
    try:
        return fetch_model(model.model_copy(update={"pretrained": False}))
    except InputError:
        if not is_written_down:
            raise
        return ModelFiles(tokenizer=ROUGH_TOKENIZER, config=model.architecture)


def fetch_encoder(vision: VisionSpec, with_weights: bool, start: Path | None = None) -> ModelFiles | None:
    """None for a random one. `start` holds a projection to go on with, which suits only the encoder it was made for."""
    saved = saved_vision(start) if start else None
    if start and saved and not vision.id and saved.vision.architecture == vision.architecture:
        return _find(ModelSpec(id=str(start / ENCODER_FOLDER)))
    try:
        found = _find(ModelSpec(id=vision.id, revision=vision.revision, pretrained=with_weights)) if vision.id else None
    except InputError as error:
        raise InputError(str(error).replace("model.id", "vision.id")) from error
    if saved and with_weights and (found is None or found.revision != saved.encoder_revision):
        made_for = f"vision.id={saved.vision.id} at {saved.encoder_revision}" if saved.vision.id else "a random one"
        raise InputError(f"The projection in {start} was trained with another encoder: {made_for}.")
    return found


def _content(files: list[Path]) -> str:
    return digest({file.name: file_digest(file) for file in files})[:16]


def _find(model: ModelSpec) -> ModelFiles:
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
    if (CellFolder(folder).weights).is_dir() and not (folder / "config.json").exists():
        folder = CellFolder(folder).weights
    if (folder / _ADAPTER[0]).is_file():
        raise InputError(f"model.id={model.id} is an adapter. Give it as model.adapter, and its base as model.id.")
    if not (folder / "config.json").is_file():
        raise InputError(f"model.id={model.id} should be a folder with a config.json, as save_pretrained writes.")
    weights = [file for patterns in _WEIGHT_FORMATS for file in _matching(folder, patterns) if model.pretrained]
    if model.pretrained and not weights:
        raise InputError(f"model.id={model.id} holds no model.safetensors or pytorch_model.bin.")
    files = _matching(folder, _patterns(model)) + weights + _matching(folder, [PROJECTION_FILE] * model.pretrained)
    return ModelFiles(folder=folder, revision=f"local-{_content(files)}")


def fetch_adapter(where: str) -> Adapter:
    """A cell's, a folder's or the hub's."""
    folder = Path(where).expanduser()
    if not folder.exists():
        if where.startswith((".", "/", "~")) or where.count("/") != 1 or folder.parent.exists():
            raise InputError(f"model.adapter={where}: no such folder.")
        folder = _snapshot("model.adapter", where, None, [*_ADAPTER, PROJECTION_FILE, SETTINGS_FILE])
    folder = next((found for found in (folder, CellFolder(folder).weights) if _matching(found, _ADAPTER)), folder)
    try:
        config = json.loads((folder / _ADAPTER[0]).read_bytes())
    except (OSError, ValueError):
        raise InputError(
            f"model.adapter={where} has no readable {_ADAPTER[0]}. For a whole model, use model.id."
        ) from None
    if len(files := _matching(folder, _ADAPTER)) < 2:
        raise InputError(f"model.adapter={where} has no {_ADAPTER[1]}.")
    return Adapter(
        folder=folder.resolve(), digest=_content(files + _matching(folder, [PROJECTION_FILE])), config=config
    )


def _snapshot(key: str, repo: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):  # type: ignore[misc, unused-ignore]
        """Stays hidden unless there is something to wait for."""

        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(*args, **kwargs | {"delay": 3, "leave": False})

    try:
        found = snapshot_download(
            repo, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=LateBar
        )
    except Exception as error:
        # Offline, the hub's library refuses a copy that lacks any matching file, be it only a licence.
        if (cached := getattr(error, "snapshot_path", None)) and _matching(Path(cached), ["config.json", _ADAPTER[0]]):
            return Path(cached)
        raise InputError(explain_hub_error(f"{key}={repo}", repo, error)) from error
    return Path(found)


def _download(model: ModelSpec, repo: str) -> ModelFiles:
    for weights in _WEIGHT_FORMATS if model.pretrained else [[]]:
        folder = _snapshot("model.id", repo, model.revision, _patterns(model) + weights + [PROJECTION_FILE])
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
