"""Redact tokens and passwords from everything that lexp writes."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from typing import Any

# All that follows ://, up to a space or the next URL.
_AFTER_SCHEME = re.compile(r"(?<=://)(?:(?!://)\S)+")
_NO_PATH = re.compile(r"[^/]*(?=@)")
_USER_AND_PASSWORD = re.compile(r"[^/:\[]*:.*(?=@)")
# Hydra writes an override's : as \:.
_HOST_AND_PORT = re.compile(r"(?P<host>[^/:@\\]+)\\?:\d{1,5}[/?#]")
_SURELY_A_HOST = re.compile(r"localhost|[\d.]+|.+\.(com|org|net|io|co|ai|edu|local|internal)", re.IGNORECASE)
_BEFORE_A_HOST = re.compile(
    r".*(?=@(localhost|\d+(\.\d+){3}|[\w.-]+\.[a-z]{2,}|[\w.-]+\\?:\d+)(?![\w.-]))", re.IGNORECASE
)

HIDDEN = "***"

_SECRET_NAME = re.compile(
    r"(^|[._-])(token|password|passwd|secret|(api|access|secret|private)_?key|credentials?)$", re.IGNORECASE
)
_TOKENIZER_SETTING = re.compile(r"(bos|eos|pad|unk|sep|cls|mask|stop|special|per|max)_token$")
_IN_TEXT = [
    re.compile(r"\bhf_[A-Za-z0-9]{30,}\b"),
    re.compile(r"(?:(?<=[?&]token=)|(?<=[?&]password=)|(?<=\bBearer ))[^\s&'\"]+", re.IGNORECASE),
]
# Hydra writes an override's = as \=.
_PARAMETER = re.compile(r"(?<=[?&;#])(?P<name>[\w.-]+)\\?=(?=(?P<value>[^\s&'\"]+))")
_SECRET_PARAMETER = re.compile(r"((access|auth|api|id|refresh|session)token|secret|pwd|signature|jwt)$", re.IGNORECASE)
# These often hold something harmless, so their value must look like a key too.
_VAGUE_PARAMETER = re.compile(r"(^|[._-])(key|sig|auth)$", re.IGNORECASE)
_LIKE_A_KEY = re.compile(r"(?=.*\d)[\w%+=-]{16,}")
# An entry of a mapping in Hydra's grammar.
_ENTRY = re.compile(r"""(?<=[{,])\s*(?P<name>[\w.-]+)\s*:\s*(?=(?P<value>'[^']*'|"[^"]*"|[^,{}]+))""")
# Anything shorter would also match ordinary words and numbers.
_SHORTEST_SECRET = 6


def replace_credentials(text: str, replacement: Callable[[str], str]) -> str:
    """Replace the `user:password` or token that stands before the host of each URL in the text."""

    def replaced(url: re.Match[str]) -> str:
        end = _end_of_credentials(url[0])
        return replacement(url[0][:end]) + url[0][end:] if end else url[0]

    return _AFTER_SCHEME.sub(replaced, text)


def _end_of_credentials(url: str) -> int:
    """Find the @ that precedes the host, or return 0. A path may hold an @ too, as in `host:80/repo@main`."""
    if not (longest := _USER_AND_PASSWORD.match(url)):
        return _end_of(_NO_PATH.match(url))
    end = _end_of(_BEFORE_A_HOST.match(url))
    if address := _HOST_AND_PORT.match(url):  # Or a user, and a password that opens with digits. In doubt, it is that.
        is_path = not end and ("." in address["host"] or "/" not in url[longest.end() :])
        if is_path or _SURELY_A_HOST.fullmatch(address["host"]):
            return 0
    return _end_of(_NO_PATH.match(url, end)) if end else longest.end()


def _end_of(match: re.Match[str] | None) -> int:
    return match.end() if match else 0


@cache
def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _TOKENIZER_SETTING.search(name)


def secrets_in(settings: Any, name: str = "") -> list[str]:
    """Collect the values of settings named like secrets, and the passwords and keys in any URL among them."""
    if isinstance(settings, Mapping):
        return [secret for key, value in settings.items() for secret in secrets_in(value, str(key))]
    if isinstance(settings, list):
        return [secret for value in settings for secret in secrets_in(value, name)]
    if not isinstance(settings, str):
        return []
    keys = [found["value"] for found in _PARAMETER.finditer(settings) if _is_secret_parameter(found)]
    passwords = (url[: _end_of_credentials(url)].partition(":")[2] for url in _AFTER_SCHEME.findall(settings))
    return [settings] * is_secret(name) + list(filter(None, passwords)) + keys


def _is_secret_parameter(found: re.Match[str]) -> bool:
    name = found["name"]
    if found["value"].startswith("{"):  # A template's field.
        return False
    if _VAGUE_PARAMETER.search(name) and _LIKE_A_KEY.match(found["value"]):
        return True
    return is_secret(name) or bool(_SECRET_PARAMETER.search(name))


def _in_environment() -> tuple[str, ...]:
    return tuple(os.environ.get(name, "") for name in filter(is_secret, os.environ))


def redact(text: str, also: Iterable[str] = ()) -> str:
    """Hide credentials in URLs, hub tokens, the values of secret environment variables, and `also`."""
    return _redact_text(text, (*_in_environment(), *also))


@lru_cache(maxsize=1024)
def _redact_setting(text: str, secrets: tuple[str, ...]) -> str:
    """Cached, since a sweep's cells share most of their values."""
    return _redact_text(text, secrets)


def _redact_text(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    text = replace_credentials(text, lambda _: HIDDEN)
    for pattern in _IN_TEXT:
        text = pattern.sub(HIDDEN, text)
    return _hide_values(text, filter(_is_secret_parameter, _PARAMETER.finditer(text)))


def _hide_values(text: str, matches: Iterable[re.Match[str]]) -> str:
    kept, position = [], 0
    for start, end in (match.span("value") for match in matches):
        if start >= position:
            kept.append(text[position:start])
            position = end
    return HIDDEN.join([*kept, text[position:]])


def redact_settings(settings: Any, by_name: bool = True) -> Any:
    """Redact every text. `by_name` also hides the whole value of a setting that is named like a secret."""
    secrets = _in_environment()

    def redacted(value: Any) -> Any:
        if isinstance(value, str):
            return _redact_setting(value, secrets)
        if isinstance(value, dict):
            return {
                name: item if item is None or isinstance(item, bool) else entry(name, item)
                for name, item in value.items()
            }
        return list(map(redacted, value)) if isinstance(value, list) else value

    def entry(name: object, value: Any) -> Any:
        return HIDDEN if by_name and is_secret(str(name)) else redacted(value)

    return redacted(settings)


def redact_overrides(overrides: Iterable[str]) -> list[str]:
    secrets = _in_environment()
    return [_redact_override(override, secrets) for override in overrides]


def redact_override(override: str) -> str:
    return _redact_override(override, _in_environment())


def _redact_override(override: str, secrets: tuple[str, ...]) -> str:
    key, _, _ = override.partition("=")
    if is_secret(key):
        return f"{key}={HIDDEN}"
    entries = _ENTRY.finditer(override) if override.startswith((f"{key}={{", f"{key}=[")) else ()
    hidden = _hide_values(override, (entry for entry in entries if is_secret(entry["name"])))
    return _redact_setting(hidden, secrets)
