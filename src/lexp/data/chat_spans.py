"""Find the assistant's turns in a rendered conversation, with no help from the template.

The conversation is rendered a second time with a mark at each turn's end, which shows where the turns lie.
A trained span is what the model must write: from the end of the generation prompt through the stop token.
"""

import re
from typing import Any

from lexp.data.chat_template import ASKING, CALLING, ChatTemplate
from lexp.data.examples import Chat
from lexp.data.formats.row import RowError

Span = tuple[int, int]

# Private-use characters, which no template acts on.
_OPEN, _CLOSE = "\U0010fff0", "\U0010fff1"
_MARK = re.compile(f"{_OPEN}(start|end)(\\d+){_CLOSE}")


class ChatSpans:
    def __init__(self, tokenizer: Any, notes: set[str]) -> None:
        self._template = template = ChatTemplate(tokenizer, notes)
        self._eos: str = tokenizer.eos_token
        asked, prompted = (template.probe([ASKING], prompt=prompt) for prompt in (False, True))
        added = prompted.removeprefix(asked) if prompted.startswith(asked) else ""
        self._header = added or prompted.rpartition(ASKING["content"])[2]

        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()}
        any_special = _any_of(special | {self._eos})
        answer = {"role": "assistant", "content": _OPEN}
        endings = [template.probe([ASKING, answer, *more]).partition(_OPEN)[2] for more in ([], [ASKING])]
        stops = {found[0] for ending in endings if (found := any_special.match(ending.lstrip()))}
        self._stop = _any_of(stops | {self._eos})
        self._stop_of_call = _any_of({*stops, self._eos, *any_special.findall(template.probe([ASKING, CALLING]))[-1:]})
        self._has_stop = bool(stops)

    def __call__(self, chat: Chat) -> tuple[str, list[Span]]:
        if not any(turn.trained for turn in chat.turns):
            return "", []
        turns, tools = self._template.fitted(chat)
        text = self._template.render([turn.message for turn in turns], tools)
        marks = self._marks(text, self._template.render([_marked(t.message, n) for n, t in enumerate(turns)], tools))
        spans, after = [], 0
        for number, turn in enumerate(turns):
            if turn.message["role"] == "assistant":
                later = (marks.get(("end", other)) for other in range(number + 1, len(turns)))
                region = after, next((mark for mark in later if mark is not None), len(text))
                span = self._span(text, region, marks.get(("start", number)), marks.get(("end", number)), turn.message)
                if span is None and turn.trained:
                    raise RowError(f"turn {number + 1} cannot be found in what the model's chat template writes")
                spans += [span] if span and turn.trained else []
                after = span[1] if span else after
            else:
                after = max(after, marks.get(("end", number), 0))
        if not self._has_stop and turns[-1].trained:
            text += self._eos
            spans[-1] = spans[-1][0], len(text)
        return text, spans

    def _span(
        self, text: str, region: Span, start: int | None, end: int | None, message: dict[str, Any]
    ) -> Span | None:
        header = text.find(self._header, region[0], region[1] if start is None else start) if self._header else -1
        if header >= 0:
            start = header + len(self._header)
        if start is None:
            return None
        if message.get("tool_calls"):
            stop = self._stop_of_call.search(text, end or start, region[1])
            return (start, stop.end()) if stop else None
        if end is None:
            return None
        while end < len(text) and text[end].isspace():
            end += 1
        stop = self._stop.match(text, end)
        return start, stop.end() if stop else end

    @staticmethod
    def _marks(text: str, marked: str) -> dict[tuple[str, int], int]:
        if _MARK.sub("", marked) != text:
            raise RowError("the model's chat template rewrites this conversation, so its turns cannot be told apart")
        marks, removed = {}, 0
        for found in _MARK.finditer(marked):
            marks[found[1], int(found[2])] = found.start() - removed
            removed += len(found[0])
        return marks


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))


def _marked(message: dict[str, Any], number: int) -> dict[str, Any]:
    """The marks go inside any white space, which many templates trim."""
    content = message["content"]
    if not (core := content.strip()):
        return message
    before, _, after = content.partition(core)
    start = f"{_OPEN}start{number}{_CLOSE}" if message["role"] == "assistant" else ""
    return message | {"content": f"{before}{start}{core}{_OPEN}end{number}{_CLOSE}{after}"}
