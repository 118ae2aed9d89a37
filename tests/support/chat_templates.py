"""Real chat templates, read from the installed TRL, on a byte tokenizer that has their special tokens."""

import re
from functools import cache
from importlib.resources import files
from pathlib import Path

from lexp.models.tokenizer import byte_tokenizer

FOLDER = Path(files("trl")) / "chat_templates"
_TAGS = re.compile(
    r"<[|\uff5c][^<>\s{}]+>|<\w+\|>|</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant|user)>"
    r"|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
)


@cache
def real_tokenizer(name):
    tokenizer, template = byte_tokenizer(), (FOLDER / f"{name}.jinja").read_text()
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.add_tokens(sorted(set(_TAGS.findall(template))), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def calling(*calls, content="", **more):
    """Each call is a name and its arguments."""
    functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return assistant(content, tool_calls=[{"type": "function", "function": function} for function in functions], **more)


def result(content, **more):
    return {"role": "tool", "content": content, **more}
