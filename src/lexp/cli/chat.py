"""`lexp chat CELL`: answer typed or piped text, in the form that the model was trained on."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from lexp.cli.models import MODEL_HELP, model_name
from lexp.cli.output import remark
from lexp.cli.selection import add_output_dir
from lexp.data.prompt_form import PromptForm
from lexp.inference.saved import SavedModel, find_saved
from lexp.spec.groups import HardwareSpec, PrecisionSpec
from lexp.utils.errors import InputError
from lexp.utils.printable import printable

if TYPE_CHECKING:
    from lexp.inference.conversation import Conversation

_BLOCK = '"""'


def main(arguments: list[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    if options.max_new_tokens < 1:
        raise InputError("--max-new-tokens should be at least 1.")
    if not 0 <= options.temperature < math.inf:
        raise InputError("--temperature should be 0, for greedy answers, or above.")
    name = model_name(options.cell, options.output_dir)
    saved = find_saved(name, {"trust_remote_code": options.trust_remote_code})
    if saved.vision:
        raise InputError(f"{name} was trained on images. Ask it about one with lexp caption.")
    texts = _given_texts(options)

    import torch

    from lexp.inference.conversation import Conversation
    from lexp.inference.load import load_saved, on_this_machine, quiet_libraries
    from lexp.models.tokenizer import load_tokenizer

    with quiet_libraries():
        if not saved.files.has_tokenizer:
            raise InputError(f"{name} was trained on token ids, and has no tokenizer to read text with.")
        tokenizer = load_tokenizer(saved.model, saved.tokenizer_files)
        form = _form(saved, options, has_chat_template=bool(tokenizer.chat_template))
        for warning in form.warnings:
            remark(f"Warning: {warning}")
        asked = [_values(text, form) for text in texts or ()]
        _, placement = on_this_machine(HardwareSpec(), saved.spec.precision if saved.spec else PrecisionSpec())
        loaded = load_saved(saved, placement, saved.spec.quantization if saved.spec else "none")
        conversation = Conversation(saved, loaded, tokenizer, form)
        torch.seed() if options.seed is None else torch.manual_seed(options.seed)
        answer = partial(_answer, conversation, options)
        if texts is None:
            _talk(conversation, form, answer)
        for values in asked:
            conversation.history.clear()
            answer(values)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="lexp chat", description="Answer typed or piped text with a trained model.")
    parser.add_argument("cell", metavar="CELL", help=MODEL_HELP)
    parser.add_argument("text", nargs="?", metavar="TEXT", help="answer this and end; by default, read standard input")
    parser.add_argument("--lines", action="store_true", help="answer each piped line by itself, on one line")
    parser.add_argument("--system", metavar="TEXT", help="a chat's system prompt; by default the one of training")
    parser.add_argument("--form", choices=["chat", "prompt", "text"], help="ask in another form than that of training")
    parser.add_argument("--max-new-tokens", type=int, default=512, metavar="N", help="512 by default")
    parser.add_argument("--temperature", type=float, default=0, metavar="T", help="sample; 0, the default, is greedy")
    parser.add_argument("--seed", type=int, metavar="N", help="makes samples repeat")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code that comes with a model")
    add_output_dir(parser)
    return parser


def _given_texts(options: argparse.Namespace) -> list[str] | None:
    """The texts to answer, or None if they are to be typed."""
    if options.text is None and sys.stdin.isatty():
        return None
    try:
        given = options.text if options.text is not None else sys.stdin.read().removeprefix("\ufeff")
        given.encode()
    except UnicodeError:
        raise InputError("The text is not UTF-8. Convert it, as with iconv.") from None
    if not given.strip():
        raise InputError("There is no text to answer. Give it as an argument, pipe it in, or type it in a terminal.")
    if options.text is None:
        given = given.replace("\r\n", "\n").removesuffix("\n")
    return given.split("\n") if options.lines else [given]


def _form(saved: SavedModel, options: argparse.Namespace, has_chat_template: bool) -> PromptForm:
    form = saved.form
    if options.form and not (form and form.kind == options.form):
        form = PromptForm(kind=options.form)
    elif form is None:
        form = PromptForm(kind="chat" if has_chat_template else "text")
        if saved.cell:
            remark(f"This cell's data is gone, and its prompts' form is taken to be {form.kind}. --form sets another.")
    if options.system is None:
        return form
    if form.kind != "chat" or form.classifies:
        raise InputError("--system applies to a chat, and this model is not asked in one. Add --form chat.")
    return form.model_copy(update={"system": options.system})


def _values(text: str, form: PromptForm) -> Mapping[str, Any] | None:
    """Give a text to the template's one column, or read several columns from JSON. A blank line asks nothing."""
    if not text.strip():
        return None
    if len(form.columns) == 1:
        return {form.columns[0]: text}
    with suppress(ValueError):
        if isinstance(row := json.loads(text), dict):
            return row
    example = json.dumps(dict.fromkeys(form.columns, "..."), ensure_ascii=False)
    raise InputError(f"This model's template has several columns. Give them as JSON, as in {example}.")


def _answer(conversation: "Conversation", options: argparse.Namespace, values: Mapping[str, Any] | None) -> None:
    def write(piece: str) -> None:
        print(printable(piece, keep="\t" if options.lines else "\t\n"), end="", flush=True)

    answer = conversation.answer(values, options.max_new_tokens, options.temperature, write) if values else None
    print(flush=True)
    if answer and answer.cut_at:
        why = (
            "Raise --max-new-tokens." if answer.cut_at == options.max_new_tokens else "The model has no more positions."
        )
        remark(f"The answer was cut at {answer.cut_at:,} tokens. {why}")


def _talk(conversation: "Conversation", form: PromptForm, answer: Callable[[Mapping[str, Any]], None]) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  It gives `input` editing and history.

    is_chat = form.kind == "chat" and not form.classifies
    remark(_introduction(form) + " /clear forgets it." * is_chat)
    remark(f"{_BLOCK} opens and closes several lines. Ctrl-C stops an answer, and Ctrl-D ends.")
    while True:
        try:
            values = {}
            for column in form.columns:
                values[column] = text = _typed(f"{column if len(form.columns) > 1 else ''}> ")
                if text.strip() in ("/exit", "/quit", "/bye"):
                    return
        except (EOFError, KeyboardInterrupt):
            print()
            return
        try:
            if text.strip() == "/clear":
                conversation.history.clear()
            elif "".join(values.values()).strip():
                answer(values)
        except KeyboardInterrupt:
            print()
        except InputError as mistake:
            remark(str(mistake))


def _typed(prompt: str) -> str:
    line = input(prompt)
    return "\n".join(iter(partial(input, ". "), _BLOCK)) if line.strip() == _BLOCK else line


def _introduction(form: PromptForm) -> str:
    what = {"chat": "This is a chat", "prompt": "Each text is a prompt by itself", "text": "Each text is continued"}
    said = "Each text gets a label" if form.classifies else what[form.kind]
    said += f", in the template {form.template!r}" if form.template else ""
    return said + (f", with the system prompt {form.system[:200]!r}." if form.system else ".")
