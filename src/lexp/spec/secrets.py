"""Keep tokens and passwords out of everything that lexp writes."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

HIDDEN = "***"

_SECRET_NAME = re.compile(
    r"(^|[._-])(token|password|passwd|secret|(api|access|secret|private)_?key|credentials?)$", re.IGNORECASE
)
_TOKENIZER_SETTING = re.compile(r"(bos|eos|pad|unk|sep|cls|mask|stop|special|per|max)_token$")
_IN_TEXT = [
    re.compile(r"(?<=://)[^/\s@]+(?=@)"),
    re.compile(r"\bhf_[A-Za-z0-9]{30,}\b"),
    re.compile(r"(?:(?<=[?&]token=)|(?<=[?&]password=)|(?<=\bBearer ))[^\s&'\"]+", re.IGNORECASE),
]
# Anything shorter would blot out ordinary words and numbers.
_SHORTEST_SECRET = 6


@cache
def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) and not _TOKENIZER_SETTING.search(name)


def secrets_in(settings: Mapping[str, Any]) -> list[str]:
    found = []
    for name, value in settings.items():
        if isinstance(value, Mapping):
            found += secrets_in(value)
        elif isinstance(value, str) and is_secret(str(name)):
            found.append(value)
    return found


def redact(text: str, also: Iterable[str] = ()) -> str:
    """Hide credentials in URLs, hub tokens, the values of secret environment variables, and `also`."""
    return _without(text, [*secrets_in(os.environ), *also])


def _without(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN)
    for pattern in _IN_TEXT:
        text = pattern.sub(HIDDEN, text)
    return text


def redact_settings(settings: Any) -> Any:
    secrets = secrets_in(os.environ)

    def redacted(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                name: HIDDEN if is_secret(str(name)) and not isinstance(item, bool | None) else redacted(item)
                for name, item in value.items()
            }
        if isinstance(value, list):
            return list(map(redacted, value))
        return _without(value, secrets) if isinstance(value, str) else value

    return redacted(settings)


def redact_override(override: str) -> str:
    key, _, _ = override.partition("=")
    return f"{key}={HIDDEN}" if is_secret(key) else redact(override)
