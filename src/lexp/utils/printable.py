"""Escape users' text for a terminal, a shell or Markdown."""

import re
import shlex
from collections.abc import Iterable

# Control characters, line separators, marks that reverse the direction of text, and bytes that were not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_MARKDOWN = re.compile(r"[\\`*|<>&~$]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])")
_MARKDOWN_OR_BRACKET = re.compile(rf"{_MARKDOWN.pattern}|[\[\]]")


def printable(text: str, keep: str = "") -> str:
    r"""Write each control character but those in `keep` as its escape, such as `\n` or `\x1b`."""
    return _UNPRINTABLE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def escape_markdown(text: str, every_bracket: bool = False) -> str:
    """Write text on one line, so that none of it becomes a link, HTML, emphasis or a table's border.

    `every_bracket` is for a link's own text, and for a page that may define links, where a bare `[name]` is one.
    """
    special = _MARKDOWN_OR_BRACKET if every_bracket else _MARKDOWN
    return special.sub(r"\\\g<0>", printable(" ".join(text.split())))


def shell_command(words: Iterable[str]) -> str:
    """Quote arguments as one printable line for bash or zsh."""
    return " ".join(_dollar_quoted(word) if _UNPRINTABLE.search(word) else shlex.quote(word) for word in words)


def _dollar_quoted(word: str) -> str:
    def as_bytes(found: re.Match[str]) -> str:
        return "".join(f"\\x{byte:02x}" for byte in found[0].encode(errors="surrogateescape"))

    return "$'" + _UNPRINTABLE.sub(as_bytes, re.sub(r"['\\]", r"\\\g<0>", word)) + "'"
