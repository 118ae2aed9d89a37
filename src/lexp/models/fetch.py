"""Find a model's files, on disk or on the hub, so that a worker needs no network."""

import json
from functools import partial
from pathlib import Path

from lexp.inputs import NEW_TOKENS_FILE, ROUGH_TOKENIZER, Adapter, ModelFiles, Pins, pin, read_settings
from lexp.models.vision.saved import ENCODER_FOLDER, PROJECTION_FILE, SETTINGS_FILE, saved_vision
from lexp.results.folder import CellFolder
from lexp.spec.groups import ModelSpec, VisionSpec
from lexp.utils.digest import digest
from lexp.utils.errors import InputError
from lexp.utils.locations import user_path
from lexp.utils.printable import shell_command

_CONFIG_AND_TOKENIZER = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_RARE_VOCABULARIES = ["bpe.codes", "*.spm", "prophetnet.tokenizer"]
_ADAPTER = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"]
_WEIGHTS = ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"]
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
        files.tokenizer = _content_hash(pin(_matching(files.folder, _patterns(model))))
        files.config = read_settings(files.folder / "config.json")
    return files


def fetch_outline(model: ModelSpec, needs_tokenizer: bool = True) -> ModelFiles:
    """Fetch what a plan needs: no weights, and no files at all if `model.architecture` is enough."""
    files = _outline(model, needs_tokenizer)
    # With no weights and no commit to tell two models apart, their settings have to.
    if model.pretrained and (files.revision is None or files.is_local):
        files.revision = f"{files.revision or 'outline'}-{digest([model.id, model.revision, model.architecture])[:16]}"
    return files


def _outline(model: ModelSpec, needs_tokenizer: bool) -> ModelFiles:
    has_architecture = "model_type" in model.architecture
    if has_architecture and not needs_tokenizer:
        return ModelFiles(has_tokenizer=False, config=model.architecture)
    try:
        return fetch_model(model.model_copy(update={"pretrained": False}))
    except InputError:
        if not has_architecture:
            raise
        return ModelFiles(tokenizer=ROUGH_TOKENIZER, config=model.architecture)


def fetch_encoder(vision: VisionSpec, with_weights: bool, start: Path | None = None) -> ModelFiles | None:
    """Fetch a vision encoder, or return None if it is random. It must be the one that `start`'s projection had."""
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


def _content_hash(pins: Pins) -> str:
    return digest({file.name: known for file, known in pins.items()})[:16]


def _find(model: ModelSpec) -> ModelFiles:
    if model.id is None:
        return ModelFiles()
    folder = user_path(model.id)
    if folder.exists():
        return _local(model, folder.resolve())
    if model.id.startswith((".", "/", "~")) or model.id.count("/") > 1:
        raise InputError(f"model.id={model.id}: no such folder.")
    return _download(model, model.id)


def _patterns(model: ModelSpec) -> list[str]:
    return _CONFIG_AND_TOKENIZER + (["*.py"] if model.trust_remote_code else [])


def _matching(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted(file for pattern in patterns for file in folder.glob(pattern))


def _local(model: ModelSpec, folder: Path) -> ModelFiles:
    if (CellFolder(folder).weights).is_dir() and not (folder / "config.json").exists():
        folder = CellFolder(folder).weights
    if (folder / _ADAPTER[0]).is_file():
        raise InputError(f"model.id={model.id} is an adapter. {_how_to_start_from(model.id, folder)}")
    if not (folder / "config.json").is_file():
        raise InputError(f"model.id={model.id} should be a folder with a config.json, as save_pretrained writes.")
    weights = [file for patterns in _WEIGHT_FORMATS for file in _matching(folder, patterns) if model.pretrained]
    if model.pretrained and not weights:
        raise InputError(f"model.id={model.id} holds no model.safetensors or pytorch_model.bin.")
    files = _matching(folder, _patterns(model)) + weights + _matching(folder, [PROJECTION_FILE] * model.pretrained)
    pins = pin(files)
    return ModelFiles(folder=folder, revision=f"local-{_content_hash(pins)}", pins=pins)


def _how_to_start_from(given: str | None, adapter: Path) -> str:
    result = CellFolder.holding(adapter).result()
    if result is None or not result.spec.get("model", {}).get("pretrained"):
        return "Give it as model.adapter, and its base as model.id."
    base, method = result.spec["model"]["id"], result.spec["method"]["name"]
    settings = [f"model.id={base}", f"model.adapter={given}", f"method={method}"]
    return f"To train it further, write: {shell_command(settings)}"


def fetch_adapter(where: str, with_tokenizer: bool = False) -> Adapter:
    """Find an adapter in a cell, in a folder or on the hub, from which its tokenizer and settings may come too."""
    folder = user_path(where)
    if not folder.exists():
        if where.startswith((".", "/", "~")) or where.count("/") != 1 or folder.parent.exists():
            raise InputError(f"model.adapter={where}: no such folder.")
        from lexp.models.hub import snapshot

        wanted = [*_ADAPTER, PROJECTION_FILE, SETTINGS_FILE, NEW_TOKENS_FILE, *_CONFIG_AND_TOKENIZER * with_tokenizer]
        folder = snapshot("model.adapter", where, None, wanted) or folder
    folder = next((found for found in (folder, CellFolder(folder).weights) if _matching(found, _ADAPTER)), folder)
    try:
        config = json.loads((folder / _ADAPTER[0]).read_bytes())
    except (OSError, ValueError):
        raise InputError(
            f"model.adapter={where} has no readable {_ADAPTER[0]}. For a whole model, use model.id."
        ) from None
    if len(files := _matching(folder, _ADAPTER)) < 2:
        raise InputError(f"model.adapter={where} has no {_ADAPTER[1]}.")
    pins = pin(file.absolute() for file in files + _matching(folder, [PROJECTION_FILE]))
    new_tokens = read_settings(folder / NEW_TOKENS_FILE).get("new_tokens", [])
    return Adapter(folder=folder.resolve(), digest=_content_hash(pins), config=config, new_tokens=new_tokens, pins=pins)


def _download(model: ModelSpec, repo: str) -> ModelFiles:
    from lexp.models.hub import snapshot  # Slow to import, and a local model does not need it.

    fetch = partial(snapshot, "model.id", repo, model.revision)

    def has(folder: Path, names: list[str]) -> bool:
        return all((folder / name).is_file() for name in names)

    if folder := fetch(["config.json", *_patterns(model), *_RARE_VOCABULARIES, PROJECTION_FILE]):
        for weights in weight_choices(folder) if model.pretrained else [[]]:
            if has(folder, weights) or (fetch(["config.json", *weights]) and has(folder, weights)):
                return ModelFiles(folder=folder, revision=folder.name)
    raise InputError(f"model.id={repo} is not a Transformers model: it lacks config.json or weights.")


def weight_choices(folder: Path) -> list[list[str]]:
    """Each set of files that would hold all the weights, in the order that Transformers tries them."""
    named = read_settings(folder / "config.json").get("transformers_weights")
    names = [str(named)] if named else _WEIGHTS
    choices = [_shards(folder / name) if name.endswith(".index.json") else [name] for name in names]
    return [choice for choice in choices if choice]


def _shards(index: Path) -> list[str]:
    shards = read_settings(index).get("weight_map")
    return sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
