"""A typed text gets the very tokens that came before the answer in training."""

import json

import pytest
from transformers import AutoTokenizer

from lexp.data.chat.messages import make_turn
from lexp.data.prompt_form import PromptForm, form_of_files, saved_form, training_form
from lexp.data.resolve import resolve_files
from lexp.data.tokenise import TextEncoder, load_tokens
from lexp.inputs import ModelFiles
from lexp.models.tokenizer import byte_tokenizer
from support.chat_templates import real_tokenizer
from support.checkpoints import save_checkpoint
from support.corpora import spec_with
from support.saved import chat, chats, write_rows
from support.specs import asked


def trained(tmp_path, tokenizer, rows, spec=None, **data):
    """The form of some rows, and each one's tokens before its last answer."""
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    spec = spec or spec_with(path=str(file), **data)
    files = resolve_files(spec).train
    store = load_tokens(files, spec, ModelFiles(tokenizer=str(tmp_path)), lambda: tokenizer)
    return form_of_files(spec, files), [store.question(n)[0] for n in range(len(rows))]


def typed(form, tokenizer, text, history=()):
    return form.tokens(TextEncoder(tokenizer), form.text({form.columns[0]: text}), history)[0]


@pytest.mark.parametrize("reasoning", ["", "<think>\nWell.\n</think>\n\n"])
@pytest.mark.parametrize("template", [None, "llama3", "qwen2_5", "qwen3", "gemma", "gptoss", "deepseekv3"])
def test_a_chat_of_several_turns(tmp_path, template, reasoning):
    tokenizer = real_tokenizer(template) if template else byte_tokenizer()
    tools = {"tools": [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}]}
    rows = [chat("Hi", reasoning + "Hello") | tools, chat("Hi", "Hello", "2 + 2?", reasoning + "Four") | tools]
    form, (first, second) = trained(tmp_path, tokenizer, rows)
    assert typed(form, tokenizer, "Hi") == first
    assert typed(form, tokenizer, "2 + 2?", [make_turn("user", "Hi"), make_turn("assistant", "Hello")]) == second


def test_a_system_prompt_that_varies_is_not_assumed(tmp_path):
    form, _ = trained(tmp_path, byte_tokenizer(), [chat("a", "b"), chat("a", "b", system="Another.")])
    assert (form.kind, form.system) == ("chat", None)


@pytest.mark.hub
@pytest.mark.parametrize("answer", ["Paris", "42", " Paris", "$5"])
@pytest.mark.parametrize(("template", "ending"), [("Q: {question}\nA: ", ""), (None, "\n"), (None, " "), (None, "")])
def test_the_seam_between_prompt_and_answer(tmp_path, template, ending, answer):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    rows = [{"question": question + ending, "answer": answer} for question in ("Where is it?", "Say it:")]
    form, (first, _) = trained(tmp_path, tokenizer, rows, template=template)
    assert typed(form, tokenizer, "Where is it?") == first


def test_plain_text_is_continued_after_bos_and_with_no_eos(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.add_bos_token = True
    form, _ = trained(tmp_path, tokenizer, [{"text": "Once upon a time"}])
    assert tokenizer.decode(typed(form, tokenizer, "Once")) == "<bos>Once"


def test_a_preference_whose_template_makes_the_users_turn(tmp_path):
    rows = [{"topic": "tea", "chosen": [{"role": "assistant", "content": "Yes"}], "rejected": "No"}]
    spec = asked(f"model=tiny task=dpo data.path={tmp_path}/rows.jsonl \"data.template='On {{topic}}?'\"")
    form, (first,) = trained(tmp_path, tokenizer := real_tokenizer("qwen2_5"), rows, spec)
    assert form.kind == "chat"
    assert typed(form, tokenizer, "tea") == first


@pytest.mark.parametrize(("weights", "kind"), [("null", "prompt"), ("[5,1,2]", "chat"), ("[1,0,0]", "text")])
def test_a_mixture_takes_its_heaviest_source_with_prompts(tmp_path, weights, kind):
    rows = {"text": {"text": "a"}, "prompt": {"prompt": "a", "completion": "b"}, "chat": chat("a", "b")}
    for name, row in rows.items():
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(row))
    spec = asked(f"model=tiny data.path=[{','.join(f'{tmp_path}/{n}.jsonl' for n in rows)}] data.weights={weights}")
    assert training_form(spec, resolve_files(spec)).kind == kind


def test_a_saved_form_hides_secrets_with_a_warning_and_keeps_a_tools_schema(tmp_path):
    tools = [{"name": "list", "parameters": {"properties": {"page_token": {"type": "string"}}}}]
    (plain := PromptForm(kind="chat", system="Be brief.", tools=tools)).save(tmp_path)
    assert (saved_form(tmp_path), plain.warnings) == (plain, [])
    PromptForm(kind="chat", system="Call https://me:hunter22@example.org/api").save(tmp_path)
    assert "hunter22" not in (tmp_path / "prompt.json").read_text()
    assert "answers may differ" in saved_form(tmp_path).warnings[0]


@pytest.mark.parametrize("method", ["dora", "full"])
def test_bare_prompts_after_chats_are_warned_of_and_each_remedy_works(project, method):
    write_rows(project, "chats.jsonl", chats(range(12)))
    save_checkpoint(project.path / "base", "llama")
    short = "steps=1 data.eval_size=2"
    project.succeed(f"{short} model.id=base method={method} name=sft data.path=chats.jsonl")
    start = "model.id=sft/best"
    if method != "full":
        start = project.lexp(f"{short} {start}").err.partition("To train it further, write: ")[2]

    for column, kind in (("prompt", "prompt"), ("instruction", "chat")):
        pairs = ({column: f"{n}?", "chosen": f"{n}!", "rejected": "No."} for n in range(12))
        write_rows(project, f"{column}.jsonl", pairs)
        command = f"{short} {start} task=dpo data.path={column}.jsonl"
        previewed, ran = project.succeed(f"preview {command}"), project.succeed(command)
        cell = project.cell(f"data.path={column}.jsonl")
        assert saved_form(cell.path / "weights").kind == kind
        for said in (previewed.out, ran.err, " ".join(cell.result["notes"])):
            assert ("get no chat template" in said) == (kind == "prompt")
