"""Find by probing what a chat template writes before the assistant's turn, and which token ends it."""

import re
from itertools import takewhile
from typing import Any, NamedTuple

from lexp.data.chat_template import ANSWERING, ARGUMENT, ASKING, CALLING, END_THINK, RESULT, THINK, ChatTemplate
from lexp.data.messages import Message

_PIECE = re.compile(r"<[^<>]*>|\w+|.", re.DOTALL)


class Opening(NamedTuple):
    prompt: str
    """What the model is given at inference."""
    header: str
    """The beginning of the prompt that every turn has. The rest may open a thought."""
    filler: str
    """What follows the header in a turn with no reasoning, such as an empty thought."""


class Ending(NamedTuple):
    stop: re.Pattern[str]
    closing: str
    """Added to a last turn that the template leaves with no stop token."""
    next_header: str
    """What opens the turn that usually follows."""


def find_openings(template: ChatTemplate) -> list[Opening]:
    """After a question, and after a tool's result."""
    prompt = template.generation_prompt
    closing = _after(template.probe([ASKING], prompt=True), ASKING).removesuffix(prompt)
    shown = _between(template.probe([ASKING, ANSWERING, ASKING]), ASKING, ANSWERING)
    openings = [_opening(prompt, shown.removeprefix(closing))]
    if template.shows_results:
        called = [ASKING, CALLING if template.shows_calls else ANSWERING, RESULT]
        shown = _between(template.probe([*called, ANSWERING, ASKING]), RESULT, ANSWERING)
        openings.append(_opening(_after(template.probe(called, prompt=True), RESULT), shown))
    return [opening for opening in openings if opening.prompt]


def _opening(prompt: str, shown: str) -> Opening:
    pairs = zip(_PIECE.findall(prompt), _PIECE.findall(shown), strict=False)
    header = "".join(piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    header = header.partition(THINK)[0].partition(END_THINK)[0]
    return Opening(prompt, header or prompt, shown.removeprefix(header))


def find_endings(template: ChatTemplate, tokenizer: Any) -> tuple[Ending, Ending]:
    """Of an answer, and of a tool call."""
    eos: str = tokenizer.eos_token
    added = _any_of(
        {eos, *(token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip())}
    )

    def ending(stops: set[str], last: str, earlier: str) -> Ending:
        stop, next_header = _any_of({eos, *stops}), earlier.removeprefix(last)
        found = stop.search(next_header)
        return Ending(stop, next_header[: found.end()] if found else eos, next_header)

    last = _after(template.probe([ASKING, ANSWERING]), ANSWERING)
    earlier = _between(template.probe([ASKING, ANSWERING, ASKING]), ANSWERING, ASKING)
    own = added.findall(last)
    # With no token of its own, a turn ends with the next speaker's tag.
    stops = {own[-1]} if own and earlier.startswith(last) else {*own[:1], *added.findall(earlier)[:1]}
    of_answer = ending(stops, last, earlier)

    last = template.probe([ASKING, CALLING]).partition(ARGUMENT)[2]
    earlier = template.probe([ASKING, CALLING, RESULT]).partition(ARGUMENT)[2].partition(RESULT["content"])[0]
    if not of_answer.stop.search(last):
        stops = {*stops, *(added.findall(last)[-1:] if own else added.findall(earlier.removeprefix(last))[:1])}
    of_call = ending(stops, last, earlier if template.shows_results else last + of_answer.next_header)
    return of_answer, of_call


def _after(text: str, message: Message) -> str:
    return text.partition(message["content"])[2]


def _between(text: str, first: Message, second: Message) -> str:
    return _after(text, first).partition(second["content"])[0]


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))))
