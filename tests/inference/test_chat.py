"""`lexp chat` answers as the cell did when it was scored, and the model card's code asks in the same way."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lexp.inference.conversation import _Streamer
from lexp.models.tokenizer import byte_tokenizer
from lexp.utils.printable import printable
from support.saved import SYSTEM, TEMPLATE, TINY, chat, chats, pairs, piped, predictions, run_card, sums, tickets
from support.saved import write_rows as write

QUESTIONS = "".join(f"{row['q']}\n" for row in sums(range(20, 24)))
DATA = "data.path=train.jsonl data.test_path=test.jsonl"
SENSITIVE = "model.architecture.initializer_range=0.3 lr=1e-3"
"""Large weights, so that an answer depends on every token of its prompt."""


def answers(project, model, questions=QUESTIONS):
    return piped(project, f"chat {model} --lines --max-new-tokens 8", questions).out.split("\n")[:-1]


def recorded(cell):
    return [printable(row["prediction"], keep="\t") for row in predictions(cell.path)]


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (chats, "method=lora model.new_tokens=[<brief>]"),
        (sums, f"method=qlora {TEMPLATE}"),
        (sums, f"method=prompt_tuning {TEMPLATE}"),
        (chats, "method=prefix_tuning"),
        (chats, "method=full"),
        (sums, f"method=lora quantize=int8 generation.batch=1 {TEMPLATE}"),
        (sums, f"method=full precision=bf16_mixed generation.batch=1 {TEMPLATE}"),
    ],
)
def test_answers_are_the_cells_own(project, rows, settings):
    write(project, "train.jsonl", rows(range(20)))
    write(project, "test.jsonl", rows(range(20, 24)))
    project.succeed(f"{TINY} {DATA} {SENSITIVE} {settings}")
    cell = project.cell()
    assert answers(project, "best") == recorded(cell)
    assert len(set(recorded(cell))) > 1
    if "mixed" in settings:
        return

    def assert_card_asks_alike(folder):
        variables, printed = run_card(folder)
        asked = variables["tokenizer"].decode(variables["inputs"]["input_ids"][0])
        own = "Your prompt" if rows is chats else "Your q"
        assert asked == predictions(cell.path)[0]["prompt"].replace("20 + 1?", own)
        said = project.succeed(f"chat {cell.path} '{own}' --max-new-tokens 8").out
        assert printable(printed, keep="\t\n") == said

    assert_card_asks_alike(cell.path / "weights")
    if "tuning" not in settings and "int8" not in settings:
        project.succeed("merge best merged --no-eval")
        (project.path / "train.jsonl").unlink()
        assert answers(project, "merged") == recorded(cell)
        assert_card_asks_alike(project.path / "merged")


def test_a_typed_chat_remembers_its_turns(project):
    write(project, "train.jsonl", [chat("Hi", "Yes", f"{n}?", "No") for n in range(20)])
    project.succeed(f"{TINY} steps=30 method=full data.path=train.jsonl")
    weights = project.cell().path / "weights"
    lines = ["Hi", "", '"""', "1", "2?", '"""', "/clear", "Hi", EOFError()]
    with patch("sys.stdin.isatty", return_value=True), patch("builtins.input", side_effect=lines):
        ran = project.succeed("chat best --max-new-tokens 8")
    assert SYSTEM in ran.err

    model, tokenizer = AutoModelForCausalLM.from_pretrained(weights), AutoTokenizer.from_pretrained(weights)

    def stock(*texts):
        ids = tokenizer.apply_chat_template(chat(*texts)["messages"], add_generation_prompt=True, return_tensors="pt")
        return tokenizer.decode(model.generate(**ids, max_new_tokens=8)[0, ids["input_ids"].shape[1] :], True)

    first = stock("Hi")
    assert first != (second := stock("Hi", first.strip(), "1\n2?"))
    assert ran.out.split("\n")[:3] == [first, second, first]

    def sampled(seed):
        return project.succeed(f"chat best Hi --temperature 5 --max-new-tokens 8 --seed {seed}")

    assert sampled(1).out == sampled(1).out != sampled(2).out
    assert "cut at 1 tokens" in project.succeed("chat best Hi --max-new-tokens 1").err
    with patch("sys.stdin.isatty", return_value=False), patch("sys.stdin.read", return_value=" \n"):
        assert "no text" in project.lexp("chat best").err
    assert "no position left" in project.lexp(f"chat best {'a' * 5000}").err
    for mistake in ("best Hi --temperature -1", "best Hi --max-new-tokens 0", "multirun Hi", "multirun/none Hi"):
        assert project.lexp(f"chat {mistake}").status == 2


@pytest.mark.sampled(1)
@pytest.mark.parametrize("settings", ["method=lora", "method=full task.args.chat=true"])
def test_a_classifier_gives_its_own_labels(project, settings):
    rows = [row | {"from": "shop"} for row in tickets(range(36))]
    write(project, "train.jsonl", rows[:30])
    write(project, "test.jsonl", rows[30:])
    project.succeed(f"{TINY} {DATA} {SENSITIVE} task=classify \"data.template='{{from}}: {{text}} ='\" {settings}")
    cell = project.cell()
    assert len(set(recorded(cell))) > 1
    assert answers(project, "best", "".join(json.dumps(row) + "\n" for row in rows[30:])) == recorded(cell)
    assert '{"from": "...", "text": "..."}' in project.lexp("chat best card").err
    own = json.dumps({"from": "Your from", "text": "Your text"})
    assert run_card(cell.path / "weights")[1] == project.succeed(f"chat best '{own}'").out


def test_a_preference_cell_and_one_of_an_earlier_release(project):
    write(project, "train.jsonl", pairs(range(20)))
    write(project, "test.jsonl", [{"prompt": f"{n}? ", "completion": "a"} for n in range(20, 24)])
    project.succeed(f"{TINY} {DATA} {SENSITIVE} lr=1e-4 task=dpo")
    cell, questions = project.cell(), "".join(f"{n}?\n" for n in range(20, 24))
    assert answers(project, "best", questions) == recorded(cell)
    shutil.copytree(cell.path / "weights", "loose")
    assert answers(project, "loose", questions) == recorded(cell)

    (cell.path / "weights/prompt.json").unlink()
    (cell.path / "weights/README.md").write_text("PEFT's blank form")
    assert answers(project, "best", questions) == recorded(cell)
    project.succeed("merge best merged --no-eval")
    assert "preference error" in (project.path / "merged/README.md").read_text()
    (project.path / "train.jsonl").unlink()
    assert answers(project, "merged", questions) == recorded(cell)
    assert "data is gone" in project.succeed("chat best 1? --max-new-tokens 1").err


def test_a_character_is_streamed_once_it_is_whole():
    tokenizer, pieces = byte_tokenizer(), []
    streamer = _Streamer(tokenizer, [tokenizer.eos_token_id], pieces.append)
    for token in [0, *tokenizer("a€b<|eos|>").input_ids]:
        streamer.put(torch.tensor([token]))
    assert pieces == ["a", "€", "b"]
