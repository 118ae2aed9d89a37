"""Find where a template puts each part of a conversation, by rendering it again with marks around the parts."""

import re
from typing import Any, NamedTuple

from lexp.data.chat_template import THINK, ChatTemplate
from lexp.data.formats.row import RowError
from lexp.data.messages import REASONING_KEYS, Message

# Plain ASCII, which comes through a template's escaping as it is.
_MARK = re.compile(r"~lexp~(\d+)~")
_REASONING_OPENS, _REASONING_CLOSES = ("<think>", "[THINK]", "<|channel>"), ("</think>", "[/THINK]", "<channel|>")
# Templates test for these and cut at them, so the marks go between them.
_TAG = re.compile(
    f"({'|'.join(map(re.escape, (*_REASONING_OPENS, *_REASONING_CLOSES, '<tool_response>', '</tool_response>')))})"
)
_CLOSING_TAG = re.compile(rf"\s*(?:{'|'.join(map(re.escape, _REASONING_CLOSES))})")


class Part(NamedTuple):
    turn: int
    kind: str
    """`text`, `reasoning`, or `call`, which covers the function's name."""
    start: int
    end: int


class Layout(NamedTuple):
    text: str
    parts: list[Part]
    """In the order of the text."""
    missing: list[tuple[int, str]]
    """The turn and kind of each part that the template leaves out."""


def lay_out(template: ChatTemplate, messages: list[Message], tools: list[Any]) -> Layout:
    marker = _Marker(template.copies_inline_reasoning)
    text = template.render_for_training(messages, tools)
    marked = template.render_for_training([marker.message(*each) for each in enumerate(messages)], tools)
    if _MARK.sub("", marked) != text:
        raise RowError("the model's chat template rewrites this conversation, so its turns cannot be told apart")
    places: dict[int, int] = {}
    removed = 0
    for found in _MARK.finditer(marked):
        places.setdefault(int(found[1]), found.start() - removed)  # A call's name may recur in its result.
        removed += len(found[0])
    parts, missing = [], []
    for number, (turn, kind) in enumerate(marker.parts):
        start, end = places.get(2 * number), places.get(2 * number + 1)
        if (start is None or end is None) and number not in marker.optional:
            missing.append((turn, kind))
        if ends := [place for place in (start, end) if place is not None]:
            tag = _CLOSING_TAG.match(text, ends[-1]) if kind == "reasoning" else None
            parts.append(Part(turn, kind, ends[0], tag.end() if tag else ends[-1]))
    return Layout(text, sorted(parts, key=lambda part: part.start), missing)


class _Marker:
    def __init__(self, copies_inline_reasoning: bool) -> None:
        self.parts: list[tuple[int, str]] = []
        self.optional: set[int] = set()
        """The parts that hold no text, and only show where a turn starts."""
        self._copies_inline_reasoning = copies_inline_reasoning

    def message(self, turn: int, message: Message) -> Message:
        pieces = _TAG.split(message["content"])
        for n in range(0, len(pieces), 2):
            is_reasoning = message["role"] == "assistant" and (
                (n + 1 < len(pieces) and pieces[n + 1] in _REASONING_CLOSES)
                or (n > 0 and pieces[n - 1] in _REASONING_OPENS)
            )
            pieces[n] = self._part(turn, "reasoning" if is_reasoning else "text", pieces[n])
        is_empty_result = message["role"] == "tool" and not message["content"].strip()
        opens_own_thought = message["role"] == "assistant" and message["content"].lstrip().startswith(THINK)
        if is_empty_result or (opens_own_thought and self._copies_inline_reasoning):
            self.optional.add(len(self.parts))
            pieces[0] += self._around(turn, "text", "")
        marked = message | {"content": "".join(pieces)}
        if message["role"] == "assistant":
            marked |= {key: self._part(turn, "reasoning", message[key]) for key in REASONING_KEYS if key in message}
        if "tool_calls" in message:
            marked["tool_calls"] = [
                call | {"function": call["function"] | {"name": self._part(turn, "call", call["function"]["name"])}}
                for call in message["tool_calls"]
            ]
        return marked

    def _part(self, turn: int, kind: str, text: str) -> str:
        """The marks go inside any white space, which many templates trim."""
        if not (core := text.strip()):
            return text
        before, _, after = text.partition(core)
        return before + self._around(turn, kind, core) + after

    def _around(self, turn: int, kind: str, text: str) -> str:
        number = 2 * len(self.parts)
        self.parts.append((turn, kind))
        return f"~lexp~{number}~{text}~lexp~{number + 1}~"
