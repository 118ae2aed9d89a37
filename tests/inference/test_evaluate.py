"""`lexp eval` gives a cell's recorded figures on its own data, and stock Transformers' on new data."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lexp import load_results
from support.pictures import ENCODER
from support.saved import TEMPLATE, TINY, chat, chats, pairs, predictions, sums, tickets
from support.saved import write_rows as write
from support.vlms import write_chats, write_vlm

DATA = "data.path=train.jsonl data.test_path=test.jsonl"
NOT_MEASURED = ("_before", "_sec", "_bytes", "_params", "flops", "mfu", "train_loss", "shuffled", "_device")


def scored(project, command):
    return json.loads(project.succeed(f"eval --json {command}").out)


def assert_reproduced(row, cell, names=None):
    measured = (name for name, value in cell.metrics.items() if value is not None)
    names = names or [name for name in measured if not name.partition("/")[0].endswith(NOT_MEASURED)]
    assert {name: row["metrics"].get(name) for name in names} == pytest.approx(
        {name: cell.metrics[name] for name in names}, abs=2e-4
    )


def stock_loss(folder, examples):
    """The mean over the answers' tokens and EOS. Each character is a token."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = 0
    for prompt, answer in examples:
        ids = torch.tensor([tokenizer(prompt + answer + tokenizer.eos_token).input_ids])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)
        total += model(ids, labels=labels).loss.item() * (len(answer) + 1)
    return pytest.approx(total / sum(len(answer) + 1 for _, answer in examples), abs=1e-4)


def test_cells_on_their_own_data_and_on_new_files(project):
    write(project, "train.jsonl", sums(range(30)))
    write(project, "test.jsonl", sums(range(30, 36)))
    project.write("likeness.py", "def score(prediction, reference):\n    return float(prediction[:1] == reference[:1])")
    sizes = "data.eval_size=4 data.test_size=3 scorer=likeness.score data.completion=a"
    project.succeed(f"-m {TINY} {DATA} {TEMPLATE} {sizes} method=lora,full lr=0.01,1e-5")
    cells = project.cells()
    files = {file: file.read_bytes() for cell in cells for file in cell.path.rglob("*") if file.is_file()}
    every = " ".join(str(cell.path) for cell in cells)
    for row, cell in zip(scored(project, every), cells, strict=True):
        assert_reproduced(row, cell)
        assert predictions(Path(row["folder"])) == predictions(cell.path)

    new = sums([5, *range(100, 111)], "question", "answer")
    write(project, "new.jsonl", new)
    full = project.cell("method=full", "lr=0.01").path
    (row,) = scored(project, f"{full} data.test_path=new.jsonl")
    examples = [(f"Q: {each['question']}\nA: ", each["answer"]) for each in new]
    assert row["metrics"]["eval_loss"] == stock_loss(full / "weights", examples)
    assert [each["prompt"] for each in predictions(Path(row["folder"]))] == [prompt for prompt, _ in examples]
    assert "1 test row is also in the training data" in str(row["notes"])
    (row,) = scored(project, f"{full} data.test_path=new.jsonl data.test_size=5")
    assert len(predictions(Path(row["folder"]))) == 5

    said = project.succeed(f"eval {every} data.eval_path=new.jsonl scorer=none").out
    assert all(word in said for word in ("worse", "Best quality: ", "lr=1e-5 method=lora"))
    assert not [word for word in ("tokens/s", "untuned", "lr=auto", "learning rate", "other rate") if word in said]
    assert files == {file: file.read_bytes() for cell in cells for file in cell.path.rglob("*") if file.is_file()}
    assert len(load_results("multirun")) == 4


def test_other_forms_are_ranked_on_accuracy_and_never_on_loss(project):
    write(project, "chats.jsonl", chats(range(20)))
    write(project, "train.jsonl", sums(range(20)))
    project.succeed(f"-m {TINY} method=full data.path=chats.jsonl,train.jsonl scorer=none")
    talks, plain = (project.cell(f"data.path={name}.jsonl").path for name in ("chats", "train"))
    project.write("new.csv", "question,answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(50, 58)))
    rows = scored(project, f"{talks} {plain} data.eval_path=new.csv")
    assert [(row["verdict"], row["ranked_by"]) for row in rows] == [(None, None)] * 2
    assert "different tokens" in rows[0]["warnings"][0]
    asked = [(f"System: Be brief.\nUser: {n} + 1?\nAssistant:", f" {n + 1}") for n in range(50, 58)]
    assert rows[0]["metrics"]["eval_loss"] == stock_loss(talks / "weights", asked)
    rows = scored(project, f"{talks} {plain} data.test_path=new.csv")
    assert all(row["verdict"] and row["ranked_by"] == "accuracy" for row in rows)

    # A folder keeps its own form, and a model with none is asked as the first is.
    shutil.copytree(talks / "weights", "copy")
    shutil.copytree(plain / "weights", "stock", ignore=shutil.ignore_patterns("prompt.json"))
    copy, stock = scored(project, "copy stock data.eval_path=new.csv")
    assert copy["metrics"]["eval_loss"] == stock_loss("copy", asked)
    assert stock["metrics"]["eval_loss"] == stock_loss("stock", asked)
    assert copy["verdict"] == "best"

    write(project, "arc.jsonl", [{"query": f"{n}?", "choices": ["no", "yes"], "gold": n % 2} for n in range(8)])
    for row in scored(project, f"{talks} {plain} data.test_path=arc.jsonl"):
        assert (row["ranked_by"], row["metrics"]["accuracy"]) == ("accuracy", row["metrics"]["accuracy/arc"])
    write(project, "odd.jsonl", [{"x": "1", "y": "2"}])
    write(project, "chat.jsonl", [chat("a", "b")])
    assert "holds chats" in str(scored(project, f"{plain} data.eval_path=chat.jsonl")[0]["notes"])
    assert scored(project, f"{plain} data.eval_path=odd.jsonl data.prompt=x data.completion=y")[0]["status"] == "ok"
    for command, message in {
        f"{plain} data.eval_path=odd.jsonl": "not recognised",
        f"{plain} data.test_path=none.jsonl": "none.jsonl",
        f"{plain} data.path=new.csv": "data.test_path",
        f"{plain} lr=0.1": "trains nothing",
        f"{plain} seq_len=8,16": "one value",
        f"{plain} data.test_path=new.csv data.eval_size=3": "no rows to draw from",
        f"{plain} --limit 3": "--tasks",
        "copy": "has no data",
        "data.test_path=new.csv": "Name a cell",
        "multirun": "neither a cell nor a model",
    }.items():
        ran = project.lexp(f"eval {command}")
        assert (ran.status, message in ran.err) == (2, True), ran.err

    weights = AutoModelForCausalLM.from_pretrained("stock")
    torch.nn.init.constant_(weights.lm_head.weight, torch.nan)
    weights.save_pretrained("stock")
    ran = project.lexp("eval --json stock copy data.eval_path=new.csv")
    assert (ran.status, [row["status"] for row in json.loads(ran.out)]) == (1, ["failed", "ok"])


def test_seeds_share_a_row_and_a_header_is_no_example(project):
    project.write("train.csv", "".join(f"{n} + 1?,{n + 1}\n" for n in range(20)))
    project.succeed(f"-m {TINY} method=full seed=0,1 data.path=train.csv data.columns=[prompt,completion]")
    project.write("headed.csv", "question,answer\n1?,2\n3?,4\n")
    project.write("bare.csv", "1?,2\n3?,4\n")
    cells = [cell.path for cell in project.cells()]
    for name in ("headed", "bare"):
        rows = scored(project, f"{cells[0]} {cells[1]} {cells[0]}/weights data.eval_path={name}.csv")
        losses = [stock_loss(cell / "weights", [("1?", "2"), ("3?", "4")]) for cell in cells]
        assert [row["metrics"]["eval_loss"] for row in rows] == losses
    assert "over seeds" in project.succeed(f"eval {cells[0]} {cells[1]}").out

    configs = "configs:\n- config_name: main\n  data_files:\n  - split: test\n    path: test.jsonl"
    project.write("openai/gsm8k/README.md", f"---\n{configs}\n---\n")
    write(project, "openai/gsm8k/test.jsonl", sums(range(3), "question", "answer"))
    (row,) = scored(project, f"{cells[0]} data=gsm8k")
    assert predictions(Path(row["folder"]))[2]["prompt"] == "Question: 2 + 1?\nAnswer: "


@pytest.mark.sampled(1)
@pytest.mark.parametrize("settings", ["task=dpo", "task=kto method=full", "task=orpo method=qlora"])
def test_a_preference_cell_keeps_its_reference(project, settings):
    write(project, "train.jsonl", pairs(range(20)))
    write(project, "held.jsonl", pairs(range(20, 26)))
    project.succeed(f"{TINY} lr=1e-3 data.path=train.jsonl data.eval_path=held.jsonl {settings}")
    cell = project.cell()
    assert_reproduced(scored(project, "best")[0], cell)
    (cell.path / "reference.npz").unlink()
    (project.path / "train.jsonl").unlink()
    (project.path / "held.jsonl").rename("new.jsonl")
    assert_reproduced(scored(project, "best data.eval_path=new.jsonl")[0], cell)
    assert "preference" in project.succeed("eval best data.eval_path=new.jsonl").out


def test_a_classifier_keeps_its_labels_and_its_prompt(project):
    write(project, "train.jsonl", tickets(range(30), "body", "team"))
    write(project, "test.jsonl", tickets(range(30, 39), "body", "team"))
    columns = "data.prompt=body data.label=team \"data.template='Of {text}:'\""
    project.succeed(f"{TINY} {DATA} steps=30 task=classify {columns}")
    cell = project.cell()
    assert_reproduced(scored(project, "best")[0], cell)
    project.succeed("merge best merged --no-eval")
    write(project, "new.jsonl", tickets(range(30, 39), "sentence", "category"))
    for row in [*scored(project, "best data.test_path=new.jsonl"), *scored(project, "merged data.test_path=new.jsonl")]:
        assert_reproduced(row, cell, ["accuracy", "macro_f1"])
        assert predictions(Path(row["folder"])) == predictions(cell.path)
    write(project, "two.jsonl", [{"text": "card 1", "label": "cards"}, {"text": "tree", "label": "plants"}])
    (row,) = scored(project, "best data.test_path=two.jsonl")
    assert [note for note in row["notes"] if "always wrong" in note or "no row that trains" in note] == [
        "1 test row is always wrong: the training data has no 'plants' (two.jsonl line 2)."
    ]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        f"data=shapes {ENCODER} data.train_size=8 data.eval_size=2 data.test_size=2",
        "data.path=[train.jsonl,chats.jsonl] data.test_path={a:train.jsonl,b:chats.jsonl} model.new_tokens=[<x>]",
        "data.path=text.txt data.pack=true seq_len=32 method=full",
        "data=synthetic seq_len=16 method=full",
        "data.path=train.jsonl method=prefix_tuning scorer=exact_match",
        "data.path=train.jsonl method=full devices=2 strategy=fsdp batch=2",
    ],
)
def test_other_cells_are_reproduced(project, settings):
    write(project, "train.jsonl", sums(range(20)))
    write(project, "chats.jsonl", chats(range(20)))
    project.write("text.txt", "".join(f"Line {n} of a play.\n\n" for n in range(100)))
    project.succeed(f"{TINY} {settings}")
    assert_reproduced(scored(project, "best")[0], project.cell())


@pytest.mark.exhaustive
def test_a_vision_language_model_on_new_images(project):
    write_vlm("llava", project.path / "vlm")
    write_chats(project.path / "chats", copies=2)
    (file,) = (project.path / "chats").glob("*.jsonl")
    project.succeed(f"model.id=vlm precision=fp32 steps=2 data.path={file} data.eval_path={file}")
    (cell, base), metrics = scored(project, f"best vlm data.eval_path={file}"), project.cell().metrics
    assert cell["metrics"]["eval_loss"] == pytest.approx(metrics["eval_loss"], abs=1e-4)
    assert base["metrics"]["eval_loss"] == pytest.approx(metrics["eval_loss_before"], abs=1e-4)
    assert "lexp caption" in project.lexp("chat best Hi").err


@pytest.mark.sampled(1)
@pytest.mark.parametrize("method", ["lora", "prompt_tuning"])
def test_the_harness_agrees_with_lexps_own_multiple_choice(project, monkeypatch, method):
    pytest.importorskip("lm_eval")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", project.path / "datasets")
    rows = [{"query": f"Is {n} odd?", "choices": [f"{n % 7}", f"{n % 5}x", "no"], "gold": n % 3} for n in range(24)]
    write(project, "odd.jsonl", rows)
    project.write(
        "odd.yaml",
        """
        task: odd
        dataset_path: json
        dataset_kwargs: {data_files: {test: odd.jsonl}}
        test_split: test
        output_type: multiple_choice
        doc_to_text: "Question: {{query}}\\nAnswer:"
        doc_to_choice: choices
        doc_to_target: gold
        metric_list: [{metric: acc}, {metric: acc_norm}]
        """,
    )
    project.succeed(f"{TINY} method={method}")
    (row,) = scored(project, "best --tasks odd.yaml data.test_path=odd.jsonl")
    own = {"acc": row["metrics"]["accuracy/odd"], "acc_norm": row["metrics"]["accuracy_norm/odd"]}
    assert {score["metric"]: score["value"] for score in row["tasks"]} == pytest.approx(own)
    assert len(json.loads((Path(row["folder"]) / "lm_eval.json").read_text())["samples"]["odd"]) == 24
    assert f"{own['acc']:.4f}" in project.succeed("eval best --tasks odd.yaml").out
