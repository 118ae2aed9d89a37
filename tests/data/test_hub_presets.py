"""The presets for hub data sets, through `datasets`, on local folders with those repositories' names and layout."""

import json

import pytest

GSM8K_CARD = """\
---
configs:
- config_name: main
  data_files: [{split: train, path: main/train.jsonl}, {split: test, path: main/test.jsonl}]
- config_name: socratic
  data_files: socratic/train.jsonl
---
"""


@pytest.fixture
def repositories(project):
    project.write("openai/gsm8k/README.md", GSM8K_CARD)
    for name, count in (("main/train", 60), ("main/test", 3), ("socratic/train", 1)):
        rows = [{"question": f"{name} {n}?", "answer": f"#### {n}"} for n in range(count)]
        project.write(f"openai/gsm8k/{name}.jsonl", "\n".join(map(json.dumps, rows)))
    rows = [{"query": "q" * 1283, "response": f"The answer is: {n}", "original_question": "o"} for n in range(90, 110)]
    project.write("meta-math/MetaMathQA/MetaMathQA-395K.json", json.dumps(rows))


@pytest.mark.usefixtures("repositories")
def test_gsm8k_and_metamathqa(project):
    out = project.succeed("preview model=tiny data=gsm8k").out
    assert "Question: main/train 0?\nAnswer: ⟦#### 0<|eos|>⟧" in out
    assert [line.split()[1] for line in out.splitlines() if line.startswith(("training", "held-out", "test"))] == [
        *("54", "6", "3")
    ]
    out = project.succeed("preview model=tiny data=metamathqa seq_len=2000").out
    assert "q\nAnswer: ⟦The answer is: 90<|eos|>⟧" in out


@pytest.mark.usefixtures("repositories")
def test_the_published_studys_protocol_runs(project):
    small = "model=tiny precision=fp32 steps=2 generation.max_new_tokens=2 method=ia3 label=one lr=1e-3"
    project.write("conf/experiment/one.yaml", "defaults: [method_comparison]\ncells: [{}]")
    ran = project.succeed(f"experiment=one {small}")
    assert "10 training rows are dropped: over data.max_characters" in ran.err
    predictions = project.cell().lines("predictions.jsonl")
    assert [line["split"] for line in predictions] == ["validation"] * 50 + ["test"] * 3
    assert predictions[-1]["prompt"] == "Question: main/test 2? Think step by step.\nAnswer:"
