"""Make a cell into a stock Transformers pipeline that prompts, decodes and stops as the cell did."""

from collections.abc import Callable
from typing import Any

from huggingface_hub import ModelCard
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, GenerationConfig, pipeline

from lexp.data.chat.template import prefix_tokens
from lexp.data.prompt_form import PromptForm
from lexp.data.tokenise import TextEncoder
from lexp.inference.load import load_full_model, merge_cell
from lexp.inference.saved import SavedModel
from lexp.inputs import ModelFiles
from lexp.results.record import Result
from lexp.tracking.registry import Servable
from lexp.utils.errors import InputError

_USUAL_NEW_TOKENS = 256
_STAND_IN = "lexp~question"


def servable(saved: SavedModel, form: PromptForm, fp32: bool, warn: Callable[[str], None]) -> Servable:
    assert saved.result is not None
    model = _whole_model(saved, saved.result, fp32)
    tokenizer = AutoTokenizer.from_pretrained(saved.folder, trust_remote_code=saved.model.trust_remote_code)
    _decode_greedily(model, tokenizer, saved.result.environment.get("max_new_tokens") or _USUAL_NEW_TOKENS)
    form = form.for_tokenizer(tokenizer)
    trained, _ = form.tokens(TextEncoder(tokenizer), text := form.text(dict.fromkeys(form.columns, _STAND_IN)))
    _add_nothing_after_prompts(tokenizer)

    template, adds_special = None, False
    if form.kind == "chat":
        tokenizer.chat_template = _with_defaults(tokenizer.get_chat_template(tools=form.tools or None), form)
        turn = {"role": "user", "content": text}
        prompt = tokenizer.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
    else:
        prompt = text if form.keeps_space else text.removesuffix(" ")  # Training put that space in the answer.
        start = prefix_tokens(tokenizer)
        adds_special = tokenizer(prompt, add_special_tokens=False).input_ids[: len(start)] != start
        if form.template and prompt.count(_STAND_IN) == 1:
            template = prompt.replace("{", "{{").replace("}", "}}").replace(_STAND_IN, "{prompt}")
    if template is None and (form.template or form.ending):
        shape = _shape(form, trims_space=form.kind != "chat" and not form.keeps_space)
        warn(f"MLflow passes this model's prompts on as they are, so write each as it was trained: {shape!r}.")
    if (served := tokenizer(prompt, add_special_tokens=adds_special).input_ids) != trained:
        warn(
            f"MLflow will prompt with {tokenizer.decode(served)!r} where training had {tokenizer.decode(trained)!r}, "
            "so its answers may differ from the cell's."
        )
    generator = pipeline("text-generation", model=model, tokenizer=tokenizer, device=model.device)
    card = saved.folder / "README.md"
    text_of_card = card.read_text(encoding="utf-8") if card.exists() else "---\n{}\n---\n"
    return Servable(generator, form.kind == "chat", template, adds_special, ModelCard(text_of_card))


def _whole_model(saved: SavedModel, result: Result, fp32: bool) -> Any:
    spec = saved.spec
    assert spec is not None
    if saved.is_adapter:
        try:
            model = merge_cell(saved, dequantize=True, fp32=fp32).model
        except InputError as why:
            raise InputError(f"A registered model has its adapter merged in. {why}") from None
    else:
        model = load_full_model(saved.model, saved.files).model
        model = model.float() if fp32 else model
    # MLflow takes the licence from the hub under this name, and the tokenizer for a request's `stop`.
    if spec.model.id and not ModelFiles(revision=result.environment.get("model_revision")).is_local:
        model.name_or_path = spec.model.id
    return model


def _decode_greedily(model: Any, tokenizer: Any, max_new_tokens: int) -> None:
    """Keep the saved stop tokens, and drop the base's sampling and penalties, as the cell's own scoring did."""
    own = model.generation_config.eos_token_id
    stops = list(
        dict.fromkeys([tokenizer.eos_token_id, *(own if isinstance(own, list) else [own] * (own is not None))])
    )
    model.generation_config = GenerationConfig(
        do_sample=False, max_new_tokens=max_new_tokens, eos_token_id=stops, pad_token_id=stops[0]
    )
    added = tokenizer.added_tokens_decoder
    # A pipeline leaves a stop token in its answer unless it is special, which one of `model.new_tokens` is not.
    tokenizer.add_tokens([added[n].content for n in stops if n in added and not added[n].special], special_tokens=True)


def _add_nothing_after_prompts(tokenizer: Any) -> None:
    """Some tokenizers end every text with EOS, which training does not put after a prompt."""
    start = prefix_tokens(tokenizer)
    if tokenizer.is_fast and tokenizer("a").input_ids != start + tokenizer("a", add_special_tokens=False).input_ids:
        names = tokenizer.convert_ids_to_tokens(start)
        only_start = TemplateProcessing([*names, "$A"], special_tokens=list(zip(names, start, strict=True)))
        tokenizer.backend_tokenizer.post_processor = only_start


def _with_defaults(chat_template: str, form: PromptForm) -> str:
    """Give a chat the system prompt and tools that all the training chats had, unless it brings its own."""
    system = [{"role": "system", "content": form.system}]
    defaults = [("messages[0]['role'] != 'system'", f"messages = {system!r} + messages")] * bool(form.system)
    defaults += [("not tools", f"tools = {form.tools!r}")] * bool(form.tools)
    statements = ("{% if " + when + " %}{% set " + what + " %}{% endif %}{{ '' }}" for when, what in defaults)
    return "".join(statements) + chat_template


def _shape(form: PromptForm, trims_space: bool) -> str:
    text = form.text({column: f"{{{column}}}" for column in form.columns})
    return text.removesuffix(" ") if trims_space else text
