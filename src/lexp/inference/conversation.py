"""Ask a loaded model in the form that it was trained on, and stream its answers."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from transformers.utils import GENERATION_CONFIG_NAME

from lexp.data.chat.messages import make_turn
from lexp.data.class_store import ClassifierForm
from lexp.data.examples import Turn
from lexp.data.formats.row import RowError
from lexp.data.prompt_form import PromptForm
from lexp.data.row_parts import fill_template
from lexp.data.tokenise import TextEncoder
from lexp.evaluation.generate import generate, new_token_limits
from lexp.evaluation.label_tree import LabelTree
from lexp.inference.load import LoadedModel
from lexp.inference.saved import SavedModel
from lexp.inputs import read_settings
from lexp.models.tokenizer import decode, stop_tokens
from lexp.utils.errors import InputError


class Answer(NamedTuple):
    text: str
    cut_at: int | None = None
    """The limit of new tokens, if it was reached."""


class Conversation:
    """A chat remembers its turns. Any other form takes each text by itself."""

    def __init__(self, saved: SavedModel, loaded: LoadedModel, tokenizer: Any, form: PromptForm) -> None:
        self.history: list[Turn] = []
        self._loaded, self._tokenizer, self._form = loaded, tokenizer, form
        self._encoder = TextEncoder(tokenizer)
        self._classifier = ClassifierForm.model_validate(saved.classifier) if form.classifies else None
        own = read_settings(saved.folder / GENERATION_CONFIG_NAME).get("eos_token_id")
        stops = own or loaded.model.generation_config.eos_token_id or []
        self._stops = set(stops if isinstance(stops, list) else [stops])

    def answer(self, values: Mapping[str, Any], limit: int, temperature: float, write: Callable[[str], None]) -> Answer:
        """`values` are those of the form's columns. `write` is given each piece of the answer as it comes."""
        try:
            if self._classifier:
                write(label := self._classify(values))
                return Answer(label)
            prompt, stand_in = self._form.tokens(self._encoder, text := self._form.text(values), self.history)
        except RowError as cause:
            raise InputError(f"This text cannot be asked: {cause}.") from None
        (allowed,) = new_token_limits(self._loaded.model, [prompt], limit)
        if not allowed:
            remedy = "Start again with /clear." if self.history else "Shorten it."
            raise InputError(f"The prompt has {len(prompt):,} tokens, and the model has no position left. {remedy}")
        stops = sorted({*self._stops, *stop_tokens(self._tokenizer, [stand_in] if stand_in else [])})
        streamer = _Streamer(self._tokenizer, stops, write)
        (new,) = generate(*self._loaded, [prompt], stops, allowed, temperature=temperature, streamer=streamer)
        said = decode(self._tokenizer, new)
        if self._form.kind == "chat":
            self.history += [make_turn("user", text), make_turn("assistant", said.strip())]
        return Answer(said, allowed if len(new) == allowed else None)

    def _classify(self, values: Mapping[str, Any]) -> str:
        form = self._classifier
        assert form is not None
        ids = self._tokenizer(fill_template(form.prompt, values), add_special_tokens=False, verbose=False).input_ids
        tree = LabelTree(form.labels)
        (new,) = generate(*self._loaded, [form.fitted(form.start + ids)], tree.stops, tree.depth, allowed=tree.allowed)
        return tree.label(new)


class _Streamer:
    """For `generate`. It decodes the whole answer each time, since a token's text may depend on those before it."""

    def __init__(self, tokenizer: Any, stops: list[int], write: Callable[[str], None]) -> None:
        self._tokenizer, self._stops, self._write = tokenizer, stops, write
        self._tokens: list[int] | None = None
        self._written = 0

    def put(self, tokens: Any) -> None:
        if self._tokens is None:  # The prompt comes first.
            self._tokens = []
            return
        self._tokens += [token for token in tokens.flatten().tolist() if token not in self._stops]
        self._write_up_to(decode(self._tokenizer, self._tokens).rstrip("\N{REPLACEMENT CHARACTER}"))

    def end(self) -> None:
        self._write_up_to(decode(self._tokenizer, self._tokens or []))

    def _write_up_to(self, text: str) -> None:
        if len(text) > self._written:
            self._write(text[self._written :])
            self._written = len(text)
