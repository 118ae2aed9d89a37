"""Bring ShareGPT's and OpenAI's turns into the form that chat templates take."""

import ast
import json
from contextlib import suppress
from typing import Any

from lexp.data.columns import cell, plain_name
from lexp.data.examples import Turn, as_text
from lexp.data.formats.row import RowError, check_nesting

MOST_TURNS = 10_000

_SPEAKERS = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bot model ai bing bard functioncall",
    "tool": "tool function observation ipython functionresponse",
}
_ROLES = {name: role for role, names in _SPEAKERS.items() for name in names.split()}
_KEPT = ("name", "tool_call_id", "reasoning_content", "thinking")


def as_list(value: Any, what: str) -> list[Any]:
    """A list, which a table's cell holds as JSON or as Python prints it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                value = parse(value.strip())
                break
        check_nesting(value)
    if not isinstance(value, list):
        raise RowError(f"{what} should be a list, and is {'null' if value is None else repr(str(value)[:40])}")
    return value


def read_turns(value: Any, what: str) -> list[Turn]:
    messages = as_list(value, what)
    if len(messages) > MOST_TURNS:
        raise RowError(f"the conversation has more than the limit of {MOST_TURNS:,} turns")
    return [_turn(message, f"turn {number}") for number, message in enumerate(messages, start=1)]


def said(role: str, content: str) -> Turn:
    return Turn({"role": role, "content": content}, trained=role == "assistant")


def _turn(message: Any, what: str) -> Turn:
    if not isinstance(message, dict) or (speaker := _first(message, "role", "from", "speaker")) is None:
        raise RowError(f"{what} should be an object with a role and content")
    name = plain_name(str(speaker))
    if name not in _ROLES:
        raise RowError(f"{what} has the unknown role '{speaker}'. Use system, user, assistant or tool")
    content = _first(message, "content", "value", "text", "refusal")
    calls = message.get("tool_calls") or message.get("function_call") or []
    if name == "functioncall":
        calls, content = _parsed(content), None
    calls = [_tool_call(call, what) for call in (calls if isinstance(calls, list) else [calls])]
    if _ROLES[name] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)

    turn = said(_ROLES[name], "" if content is None and calls else _content(content, what))
    turn.message.update({key: message[key] for key in _KEPT if message.get(key) is not None})
    if calls:
        turn.message["tool_calls"] = calls
    has_something = bool(calls or turn.message["content"].strip())
    return turn._replace(trained=turn.trained and has_something and message.get("weight") != 0)


def _first(message: dict[str, Any], *names: str) -> Any:
    return next((found for name in names if (found := cell(message, name, required=False)) is not None), None)


def _content(content: Any, what: str) -> str:
    parts = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict):
            if (text := _first(part, "text", "refusal")) is None:
                raise RowError(f"{what} has a part of type '{part.get('type')}', and only text can be trained")
            part = text
        parts.append(as_text(part, f"the content of {what}"))
    return "".join(parts)


def _tool_call(call: Any, what: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError(f"{what} has a tool call with no function's name")
    # OpenAI holds the arguments as JSON text, which a template would encode a second time.
    called = {"name": function["name"], "arguments": _parsed(function.get("arguments") or {})}
    return {**({"id": call["id"]} if call.get("id") else {}), "type": "function", "function": called}


def _parsed(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
        check_nesting(value)
    return value
