"""Find the credentials in a URL, even where they hold an unescaped @ or /."""

import re
from collections.abc import Callable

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


def replace_credentials(text: str, replacement: Callable[[str], str]) -> str:
    """Replace the `user:password` or token that stands before the host of each URL in the text."""

    def replaced(url: re.Match[str]) -> str:
        end = _end_of_credentials(url[0])
        return replacement(url[0][:end]) + url[0][end:] if end else url[0]

    return _AFTER_SCHEME.sub(replaced, text)


def passwords_in(text: str) -> list[str]:
    credentials = (url[: _end_of_credentials(url)] for url in _AFTER_SCHEME.findall(text))
    return [password for each in credentials if (password := each.partition(":")[2])]


def _end_of_credentials(url: str) -> int:
    """The place of the @ that opens the host, or 0. A path may hold an @ too, as in `host:80/repo@main`."""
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
