"""How a cell's prompts are made, which is saved beside its weights so that they can be asked in the same way."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from os.path import commonprefix
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from lexp.data.chat.messages import REASONING_KEYS, make_turn, reasoning_of
from lexp.data.chat.template import END_THINK
from lexp.data.classes import template_of
from lexp.data.examples import Chat, Example, ImageChat, ImageExample, Pair, Sides, Text, Turn
from lexp.data.generated import SYNTHETIC_FILE
from lexp.data.reader import read_context
from lexp.data.row_parts import PLACEHOLDER, fill_template
from lexp.data.task_rows import read_for_task
from lexp.data.token_files import are_token_files
from lexp.data.tokenise import TextEncoder
from lexp.inputs import PROMPT_FILE, DataFile, DataFiles, Inputs
from lexp.results import atomic
from lexp.spec.schema import Spec
from lexp.utils.errors import InputError
from lexp.utils.secrets import HIDDEN, redact_settings

_SAMPLED_ROWS = 200


class PromptForm(BaseModel):
    kind: Literal["chat", "prompt", "text"]
    """Whether a text is the user's turn in a chat, a prompt to answer, or the start of a text to continue."""
    classifies: bool = False
    template: str | None = None
    system: str | None = None
    """The system prompt, if all the chats had the same."""
    tools: list[Any] = []
    """Likewise."""
    ending: str = ""
    """The white space that ended every prompt, where there is no template."""
    opening: str = "a"
    """A usual first character of an answer. It decides whether a prompt's last space joins the answer's first token."""
    keeps_space: bool = False
    """Whether such a space stays in the prompt, for those who tokenise it by itself."""
    reasons: bool = False
    """Whether most answers have reasoning. A chat template may open the answer differently for it."""
    is_redacted: bool = False

    @property
    def columns(self) -> list[str]:
        """The values that make a prompt."""
        return list(dict.fromkeys(filter(None, PLACEHOLDER.findall(self.template or "")))) or ["prompt"]

    def text(self, values: Mapping[str, Any]) -> str:
        """The prompt, or the user's turn."""
        if self.template:
            return fill_template(self.template, values)
        text = str(values["prompt"])
        return text if text.endswith(self.ending) else text.rstrip() + self.ending

    def chat(self, text: str, answer: Turn, history: Sequence[Turn] = ()) -> Chat:
        system = [make_turn("system", self.system)] if self.system else []
        earlier = [turn._replace(trained=False) for turn in history]
        return Chat([*system, *earlier, make_turn("user", text), answer], self.tools)

    def tokens(self, encoder: TextEncoder, text: str, history: Sequence[Turn] = ()) -> tuple[list[int], list[int]]:
        """Tokenise a text as training would, with a stand-in for its answer. Return the prompt and that answer."""
        answer = make_turn("assistant", f"{self.opening}a")
        answer.message.update({REASONING_KEYS[0]: "a"} if self.reasons else {})
        example: Example = self.chat(text, answer, history) if self.kind == "chat" else Pair(text, f"{self.opening}a")
        ((ids, trained),) = encoder.encode([encoder.render(Text(text, ends=False) if self.kind == "text" else example)])
        start = len(ids) if self.kind == "text" else trained.argmax()
        return ids[:start].tolist(), ids[start:].tolist()

    def for_tokenizer(self, tokenizer: Any) -> Self:
        if self.kind != "prompt" or self.classifies:
            return self
        prompt, _ = self.tokens(TextEncoder(tokenizer), self.text(dict.fromkeys(self.columns, "a")))
        return self.model_copy(update={"keeps_space": tokenizer.decode(prompt).endswith(" ")})

    def save(self, folder: Path) -> None:
        """The file is made to be shared, so secrets are hidden. A tool's parameter named `token` is none."""
        own = self.model_dump(mode="json", exclude_defaults=True)
        settings = redact_settings(own, by_name=False)
        settings |= {"is_redacted": True} if settings != own else {}
        atomic.write_text(folder / PROMPT_FILE, json.dumps(settings, indent=2) + "\n")

    @property
    def warnings(self) -> list[str]:
        is_hidden = self.is_redacted and HIDDEN in self.model_dump_json()
        hidden = f"{PROMPT_FILE} has {HIDDEN} where the training prompts had what looks like a secret"
        return [f"{hidden}, so answers may differ. Put it back there to ask as in training."] * is_hidden


def saved_form(folder: Path) -> PromptForm | None:
    try:
        return PromptForm.model_validate_json((folder / PROMPT_FILE).read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        raise InputError(f"{folder / PROMPT_FILE} is damaged, or is not lexp's.") from None


def training_form(spec: Spec, files: DataFiles) -> PromptForm:
    """Find the form of the training rows. A mixture's is that of its heaviest source with prompts, or its first."""
    sources = [(spec.model_copy(update={"data": each.data}), each.train) for each in files.sources if each.train]
    weights = spec.data.weights or [1] * (len(sources) or 1)
    ranked = sorted(zip(weights, sources or [(spec, files.train)], strict=True), key=lambda each: -each[0])
    forms = (form_of_files(*source) for weight, source in ranked if weight)
    return next((form for form in forms if form.kind != "text"), PromptForm(kind="text"))


def dropped_chat_warnings(spec: Spec, inputs: Inputs) -> list[str]:
    """Warn if a model that lexp trained on chats now trains on bare prompts, as a file's column names may decide."""
    start = inputs.adapter.folder if inputs.adapter else inputs.model.folder if spec.model.pretrained else None
    if start is None or spec.data.template or spec.task.classifies:
        return []
    with suppress(InputError):
        if (earlier := saved_form(start)) and (earlier.kind, training_form(spec, inputs).kind) == ("chat", "prompt"):
            return [
                "The starting model was trained on chats, but these prompts get no chat template. To keep it, call "
                "their column 'instruction', or write them as messages."
            ]
    return []


def form_of_files(spec: Spec, files: Sequence[DataFile]) -> PromptForm:
    """Find the form of some files, from the first rows of the first that has any."""
    if spec.task.classifies:
        is_chat = bool(spec.task.args.get("chat"))
        return PromptForm(
            kind="chat" if is_chat else "prompt", classifies=True, template=template_of(spec.data, is_chat)
        )
    if list(files) == [SYNTHETIC_FILE] or are_token_files(files):
        return PromptForm(kind="text")
    rows = (row for file in files for _, row in read_for_task(read_context(file.path, spec, False), spec))
    examples = list(map(_text_of, islice(rows, _SAMPLED_ROWS)))
    if chats := [each for each in examples if isinstance(each, Chat) and each.turns]:
        return _chat_form(chats, spec.data.template)
    if pairs := [each for each in examples if isinstance(each, Pair)]:
        shared = commonprefix([pair.prompt[::-1] for pair in pairs])[::-1]  # noqa: RUF071
        ending = "" if spec.data.template else shared[len(shared.rstrip()) :]
        opening = _usual_opening(pair.completion for pair in pairs)
        return PromptForm(kind="prompt", template=spec.data.template, ending=ending, opening=opening)
    return PromptForm(kind="text")


def _text_of(row: Example | ImageExample | ImageChat | Sides) -> Example:
    if isinstance(row, Sides):
        return row.answers[0][0]
    return row.text if isinstance(row, ImageExample | ImageChat) else row


def _chat_form(chats: Sequence[Chat], template: str | None) -> PromptForm:
    firsts, answers = ([chat.turns[place].message for chat in chats] for place in (0, -1))
    systems = {first["content"] if first["role"] == "system" else None for first in firsts}
    reasoned = sum(bool(reasoning_of(answer)) or END_THINK in answer["content"] for answer in answers)
    return PromptForm(
        kind="chat",
        template=template,
        system=systems.pop() if len(systems) == 1 else None,
        tools=chats[0].tools if all(chat.tools == chats[0].tools for chat in chats) else [],
        opening=_usual_opening(answer["content"].lstrip() for answer in answers),
        reasons=2 * reasoned > len(answers),
    )


def _usual_opening(answers: Iterable[str]) -> str:
    """The commonest first character of the commonest kind: letters, digits, white space or the rest."""
    kinds: dict[tuple[bool, ...], Counter[str]] = {}
    for first in (answer[0] for answer in answers if answer):
        kinds.setdefault((first.isalpha(), first.isdigit(), first.isspace()), Counter())[first] += 1
    return max(kinds.values(), key=Counter.total, default=Counter("a")).most_common(1)[0][0]
