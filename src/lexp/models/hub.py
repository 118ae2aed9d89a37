"""Download a repository's files into the hub's cache, whether or not the hub will list them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import tqdm

from lexp.inputs import CLASSIFIER_FILE, PROMPT_FILE, read_settings
from lexp.models.vision.saved import SETTINGS_FILE
from lexp.utils.errors import InputError, one_line

# The usual names of a model's files, for a hub that will not list them.
_MODEL = "config.json generation_config.json model.safetensors.index.json pytorch_model.bin.index.json"
_IMAGES = "preprocessor_config.json processor_config.json"
_TOKENIZER = """
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json
    chat_template.jinja chat_template.json vocab.json vocab.txt merges.txt tekken.json
    tokenizer.model tiktoken.model spiece.model spm.model spm_char.model sentencepiece.model sentencepiece.bpe.model
    bpe.codes byte_maps.json dict.txt emoji.json entity_vocab.json normalizer.json prophetnet.tokenizer source.spm
    target.spm target_vocab.json vocab-src.json vocab-tgt.json word_pronunciation.json word_shape.json
"""
USUAL_NAMES = frozenset(f"{_MODEL} {_IMAGES} {_TOKENIZER} {SETTINGS_FILE} {PROMPT_FILE} {CLASSIFIER_FILE}".split())


def named_in(file: Path) -> set[str]:
    """The files that a config or a model's own code may refer to. Not all of them exist."""
    if file.suffix == ".py":
        code = file.read_text(encoding="utf-8", errors="replace")
        modules = re.findall(r"^\s*(?:from|import)\s+\.(\w+)", code, re.MULTILINE)
    elif file.name in ("config.json", "tokenizer_config.json"):
        config = read_settings(file)
        code = json.dumps(config)
        modules = re.findall(r'"([\w-]+)\.\w+"', json.dumps(config.get("auto_map")))
    else:
        return set()
    return {*(f"{module}.py" for module in modules), *re.findall(r"""["'](\w[\w.-]*\.\w+)["']""", code)}


def snapshot(key: str, repo: str, revision: str | None, patterns: list[str]) -> Path | None:
    """Download one commit's matching files, and return their folder. None if the first pattern's file is absent."""
    try:
        if _refuses_listing(repo, revision):
            return _download_by_name(repo, revision, patterns)
        found = hub.snapshot_download(
            repo,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=["*/*"],
            local_files_only=hub.is_offline_mode(),
            tqdm_class=_DelayedBar,
        )
    except Exception as error:
        # Offline, the hub's library refuses a copy that lacks any matching file, be it only a licence.
        if (cached := getattr(error, "snapshot_path", None)) and Path(cached, patterns[0]).is_file():
            return Path(cached)
        if isinstance(error, errors.RemoteEntryNotFoundError):
            return None
        raise InputError(_explain(f"{key}={repo}", repo, revision, error)) from error
    return Path(found) if Path(found, patterns[0]).is_file() else None


def _refuses_listing(repo: str, revision: str | None) -> bool:
    """Ask first whether listing fails, since `snapshot_download` would then return a partial cache as complete."""
    try:
        commit = hub.model_info(repo, revision=revision, timeout=10).sha
        next(iter(hub.list_repo_tree(repo, revision=commit, recursive=True)), None)
    except Exception as error:
        return isinstance(error, errors.HfHubHTTPError) and not isinstance(error, errors.RevisionNotFoundError)
    return False


def _download_by_name(repo: str, revision: str | None, patterns: list[str]) -> Path:
    """Request each usual file name, and then the files that those refer to, as Transformers does."""
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(repo, patterns[0], revision=revision))
    except Exception:
        if isinstance(cached := hub.try_to_load_from_cache(repo, patterns[0], revision=revision), str):
            return Path(cached).parent
        raise
    folder = Path(hub.hf_hub_download(repo, patterns[0], revision=revision)).parent
    names = {*USUAL_NAMES, *(pattern for pattern in patterns if "*" not in pattern and "/" not in pattern)}
    asked: set[str] = set()
    with ThreadPoolExecutor(8) as pool:
        while wanted := {name for name in names - asked if any(fnmatchcase(name, pattern) for pattern in patterns)}:
            asked |= wanted
            for file in filter(None, pool.map(partial(_download_file, repo, revision), wanted)):
                if file.parent != folder:
                    raise OSError("The repository changed during the download. Try again.")
                names |= named_in(file)
    return folder


def _download_file(repo: str, revision: str | None, name: str) -> Path | None:
    """Download one file. Return None only if the hub says that it does not exist."""
    try:
        return Path(hub.hf_hub_download(repo, name, revision=revision, tqdm_class=_DelayedBar))
    except errors.EntryNotFoundError as error:
        if (_http_status(error) or _http_status(error.__cause__)) in (403, 404):  # A mirror may give only the status.
            return None
        raise


class _DelayedBar(tqdm):  # type: ignore[misc, unused-ignore]
    """A progress bar that shows only if the download takes a while."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs | {"delay": 3, "leave": False})


def _http_status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _explain(setting: str, repo: str, revision: str | None, error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(cause, errors.GatedRepoError):
        return f"{setting} is gated. Accept its terms at https://huggingface.co/{repo}, then {log_in}."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{setting} has no such revision on the hub."
    if _http_status(cause) in (401, 403, 404) or isinstance(cause, errors.HFValidationError):
        return (
            f"{setting} is not on this machine, and the hub does not offer it. "
            f"Check the name{' and the revision' if revision else ''}; if it is private or gated, {log_in}."
        )
    return f"{setting} is not in the cache, and the hub cannot be reached. {one_line(cause, 120)}"
