"""Render conversations through a tokenizer's template, and see that it leaves nothing out."""

import json
from functools import cached_property
from typing import Any

from lexp.data.examples import Chat, Turn
from lexp.data.formats.row import RowError
from lexp.data.messages import said
from lexp.spec.errors import one_line

_PLAIN = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_PLAIN_NOTE = "The tokenizer has no chat template, so a plain one is used: 'User: ...\\nAssistant: ...', then EOS."

_SOUGHT = "lexp_probe"
# Some templates insist on ids of nine characters.
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": _SOUGHT, "arguments": {"x": 1}}}
_TOOL = {
    "type": "function",
    "function": {"name": _SOUGHT, "description": "d", "parameters": {"type": "object", "properties": {}}},
}
ASKING = {"role": "user", "content": "?"}
CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


def added_before(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before any text, such as BOS."""
    bare, whole = (tokenizer("a", add_special_tokens=add).input_ids for add in (False, True))
    return list(whole[: whole.index(bare[0])])


def give_plain_template(tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        tokenizer.chat_template = ("{{ bos_token }}" if added_before(tokenizer) else "") + _PLAIN


class ChatTemplate:
    def __init__(self, tokenizer: Any, notes: set[str]) -> None:
        if not tokenizer.chat_template or str(tokenizer.chat_template).endswith(_PLAIN):
            notes.add(_PLAIN_NOTE)
        give_plain_template(tokenizer)
        self._tokenizer, self._notes = tokenizer, notes

    def render(self, messages: list[dict[str, Any]], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=prompt, tokenize=False
            )
        except Exception as error:
            raise RowError(f"the model's chat template refuses this conversation. {one_line(error, 160)}") from None
        return text

    def probe(self, messages: list[dict[str, Any]], tools: list[Any] | None = None, prompt: bool = False) -> str:
        """Nothing, if the template refuses."""
        try:
            return self.render(messages, tools, prompt)
        except RowError:
            return ""

    def fitted(self, chat: Chat) -> Chat:
        """Whatever the template would drop or refuse, moved into turns that it shows."""
        turns, tools = [self._with_tools_shown(turn) for turn in chat.turns], chat.tools
        if tools and not self._shows["tools"]:
            self._notes.add("The chat template has no place for tools, so they are listed in the system turn.")
            listed, tools = "<tools>\n" + "".join(f"{_json(tool)}\n" for tool in tools) + "</tools>", []
            if turns[0].message["role"] == "system":
                listed = f"{turns.pop(0).message['content']}\n\n{listed}"
            turns.insert(0, said("system", listed))
        if len(turns) > 1 and turns[0].message["role"] == "system" and not self._shows["system"]:
            self._notes.add("The chat template has no system turn, so its text opens the user's first turn.")
            opening = turns.pop(0).message["content"]
            if turns[0].message["role"] == "user":
                opening += f"\n\n{turns.pop(0).message['content']}"
            turns.insert(0, said("user", opening))
        return Chat(turns, tools)

    def _with_tools_shown(self, turn: Turn) -> Turn:
        content, calls = turn.message["content"], turn.message.get("tool_calls")
        if calls and not self._shows["calls"]:
            self._notes.add("The chat template has no place for tool calls, so they are written as <tool_call> JSON.")
            written = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in calls]
            return said(turn.message["role"], "\n".join(filter(None, [content, *written])))._replace(
                trained=turn.trained
            )
        if turn.message["role"] == "tool" and not self._shows["results"]:
            self._notes.add("The chat template has no tool turn, so results are the user's, as <tool_response>.")
            return said("user", f"<tool_response>{content}</tool_response>")
        return turn

    @cached_property
    def _shows(self) -> dict[str, bool]:
        calls = _SOUGHT in self.probe([ASKING, CALLING])
        answering = CALLING if calls else {"role": "assistant", "content": "!"}
        result = {"role": "tool", "content": "lexp_result", "tool_call_id": _CALL["id"], "name": "f"}
        return {
            "calls": calls,
            "results": "lexp_result" in self.probe([ASKING, answering, result]),
            "tools": _SOUGHT in self.probe([ASKING], [_TOOL]),
            "system": _SOUGHT in self.probe([{"role": "system", "content": _SOUGHT}, ASKING]),
        }


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
