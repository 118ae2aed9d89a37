"""Accuracy in whole cells."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.faults import fault

PAIRS = {"a?": "one", "bb?": "two", "ccc?": "three", "dddd?": "four"}
LEARNS = "model=tiny method=full steps=60 lr=0.01 data.path=rows.jsonl data.eval_path=rows.jsonl"


def write_rows(project, name, pairs):
    project.write(name, "\n".join(json.dumps({"question": q, "answer": a}) for q, a in pairs.items()))


def test_validation_test_baseline_forgetting_and_predictions(project):
    write_rows(project, "rows.jsonl", PAIRS)
    write_rows(project, "test.jsonl", PAIRS | {"bb?": "2"})
    project.write("other.jsonl", json.dumps({"text": "Something else entirely."}))
    settings = "data.test_path=test.jsonl data.forgetting_path=other.jsonl eval_every=20 data.train_on_prompt=true"
    ran = project.succeed(f"-m {LEARNS} {settings} generation.batch=1,3")
    assert ran.err.count("Scoring the untrained model") == 1
    assert "Accuracy is by exact_match" in ran.err
    assert "0.0% [0.0, 49.0]" in next(line for line in ran.out.splitlines() if line.startswith("untrained"))

    cell, other = project.cells()
    assert [cell.metrics[key] for key in ("accuracy_before", "eval_accuracy", "accuracy")] == [0, 1, 0.75]
    assert cell.lines("predictions.jsonl") == other.lines("predictions.jsonl")
    wrong = {"split": "test", "prompt": "bb?", "reference": "2", "prediction": "two", "score": 0}
    assert [line for line in cell.lines("predictions.jsonl") if not line["score"]] == [wrong]

    client, run = project.mlflow(), cell.result["mlflow_run_id"]
    assert sorted(point.step for point in client.get_metric_history(run, "eval/accuracy")) == [20, 40, 60]
    assert client.get_run(run).data.metrics["accuracy"] == 0.75
    with open(client.download_artifacts(run, "predictions.json")) as file:  # noqa: PTH123
        assert list(wrong.values()) in json.load(file)["data"]

    model, tokenizer = (kind.from_pretrained(cell.path / "weights") for kind in (AutoModelForCausalLM, AutoTokenizer))
    ids = torch.tensor([tokenizer("Something else entirely." + tokenizer.eos_token).input_ids])
    before = json.loads((cell.path / "baseline.json").read_text())
    assert before["scores"]["unrelated_loss"] == pytest.approx(5.55, abs=0.1)
    expected = model(ids, labels=ids).loss.item() - before["scores"]["unrelated_loss"]
    assert cell.metrics["forgetting"] == pytest.approx(expected, abs=1e-4)


def test_chat_is_asked_through_its_template_and_scored_by_ones_own_function(project):
    project.write("rows.jsonl", "\n".join(json.dumps({"instruction": q, "output": a}) for q, a in PAIRS.items()))
    project.write("mine.py", "def half(prediction, reference):\n    return (prediction == reference) / 2\n")
    project.write("bad.py", "def words(prediction, reference):\n    return 'yes'\n")
    assert "returned 'yes'" in project.refuse(f"{LEARNS} scorer=bad.words")
    project.succeed(f"{LEARNS} steps=100 scorer=mine.half")
    assert project.cell().metrics["accuracy"] == 0.5
    assert project.cell().lines("predictions.jsonl")[0]["prompt"] == "User: a?\nAssistant:"


def test_scoring_changes_no_loss_and_survives_a_stop(project):
    command = "model=tiny steps=6 eval_every=2 lora.dropout=0.2 data.eval_size=2 data.test_size=2"
    project.succeed(f"{command} scorer=none output_dir=plain")
    project.with_faults().write("armed", "4")
    command += f" {fault('terminate', armed_by='armed')}"
    assert project.lexp(command).status == 1
    project.succeed(command)
    assert project.cell().series("loss") == project.cell(output_dir="plain").series("loss")
    assert [line["step"] for line in project.cell().lines("series.jsonl") if "eval/accuracy" in line] == [2, 4, 6]


def test_plain_text_has_no_questions(project):
    project.write("story.txt", "Once upon a time. " * 100)
    assert "Accuracy needs a prompt" in project.refuse("model=tiny data.path=story.txt scorer=exact_match")


def test_a_hang_while_scoring_the_untrained_model_ends_at_the_timeout(project):
    project.write("slow.py", "import time\ndef score(a, b):\n    return a == b or time.sleep(600)\n")
    ran = project.lexp("model=tiny steps=1 data.eval_size=2 generation.max_new_tokens=2 scorer=slow.score timeout=3")
    assert "no baseline. Still running at the timeout" in " ".join(ran.err.split())
    assert project.cell().result["status"] == "timeout"
