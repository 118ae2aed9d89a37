"""`lexp register`, judged by MLflow's own loaders in a fresh process, against each cell's recorded answers."""

import json
import shutil
import subprocess
import sys

import pytest

LEARNS = (
    "model=tiny steps=40 warmup=0 schedule=constant data.eval_path=rows.jsonl data.path=rows.jsonl scorer=exact_match"
)
WORDS = {"cat": "chat", "dog": "chien", "house": "maison", "red": "rouge"}
TEMPLATE = r"""'data.template="{{fr}} {word}\nA: "' data.completion=french"""

ASK = """
import json, sys
import mlflow

answers = {}
for name, (request, prompts) in json.load(sys.stdin).items():
    served, pipeline = (flavor.load_model(f"models:/{name}/1") for flavor in (mlflow.pyfunc, mlflow.transformers))
    piped = [pipeline(prompt, return_full_text=False)[0]["generated_text"].strip() for prompt in prompts]
    if isinstance(request[0], str):
        answers[name] = served.predict(request), piped
    else:
        replies = [served.predict({"messages": chat})[0]["choices"][0]["message"]["content"] for chat in request]
        answers[name] = [reply.strip() for reply in replies], piped
assert "lexp" not in sys.modules and "peft" not in sys.modules
json.dump(answers, sys.stdout)
"""


def write_rows(project, rows):
    project.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def recorded(cell, key="prediction"):
    return [line[key] for line in cell.lines("predictions.jsonl")]


def words_asked(cell):
    return [next(word for word in WORDS if f" {word}\n" in prompt) for prompt in recorded(cell, "prompt")]


def test_registered_models_answer_as_their_cells_did_once_the_folders_are_gone(project):
    requests, expected = {}, {}
    write_rows(project, [{"word": word, "french": french} for word, french in WORDS.items()])
    project.succeed(f"-m {LEARNS} {TEMPLATE} method=full,lora,qlora lr=1e-2")
    for method in ("full", "lora", "qlora"):
        cell = project.cell(f"method={method}")
        assert f"as models:/{method}/1" in project.succeed(f"register {cell.result['cell'][:8]} {method}").out
        requests[method], expected[method] = (words_asked(cell), recorded(cell, "prompt")), recorded(cell)
    assert sorted(expected["full"]) == sorted(WORDS.values())  # So it has learned to stop.

    system = {"role": "system", "content": "It's {{ French }}, \"s'il vous plaît\"."}
    turns = [[{"role": "user", "content": w}, {"role": "assistant", "content": f}] for w, f in WORDS.items()]
    write_rows(project, [{"messages": [system, *each]} for each in turns])
    project.succeed(f"{LEARNS} method=full lr=1e-2 name=chats label=chats")
    assert "Warning" not in project.succeed("register chats/best chat").err
    cell = project.cell("label=chats")
    chats = [[{"role": "user", "content": word}] for word in words_asked(cell)]
    requests["chat"], expected["chat"] = (chats, chats), recorded(cell)

    version = project.mlflow().get_model_version("chat", "1")
    assert version.run_id == cell.result["mlflow_run_id"]
    logged = project.mlflow().get_logged_model(version.source.removeprefix("models:/"))
    assert {metric.key: metric.value for metric in logged.metrics}["eval_loss"] == cell.metrics["eval_loss"]
    assert len(project.mlflow().get_metric_history(version.run_id, "eval_loss")) == 1
    assert len(project.runs()) == 3

    shutil.rmtree(project.path / "multirun")
    ran = subprocess.run([sys.executable, "-c", ASK], input=json.dumps(requests), text=True, capture_output=True)
    assert ran.returncode == 0, ran.stderr
    stripped = {name: [answer.strip() for answer in answers] for name, answers in expected.items()}
    assert json.loads(ran.stdout) == {name: [answers, answers] for name, answers in stripped.items()}


def test_a_template_of_several_columns_is_left_to_the_caller_and_each_registration_is_a_version(project):
    write_rows(project, [{"a": n, "b": 1, "sum": n + 1} for n in range(9)])
    project.succeed("""model=tiny steps=2 data.path=rows.jsonl 'data.template="{a}+{b}="' data.completion=sum""")
    assert "write each as it was trained: '{a}+{b}='" in project.succeed("register best sums").err
    assert "models:/sums/2" in project.succeed("register best sums").out

    ran = project.lexp("register best a/b")
    assert (ran.status, "MLflow takes no model named 'a/b'" in ran.err) == (2, True)
    project.mlflow().delete_run(project.cell().result["mlflow_run_id"])
    ran = project.lexp("register best sums")
    assert (ran.status, "is deleted. Restore it" in ran.err) == (2, True)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("task=classify data.path=rows.jsonl", "is a classifier"),
        ("method=prompt_tuning", "holds a learned prompt"),
        ("save_weights=false", "save_weights=true"),
    ],
)
def test_what_would_not_answer_as_it_was_trained_is_refused(project, settings, reason):
    write_rows(project, [{"text": f"text {n}", "label": "ab"[n % 2]} for n in range(12)])
    project.succeed(f"model=tiny steps=2 data.eval_size=2 {settings}")
    ran = project.lexp(f"register {project.cell().path} mine")
    assert (ran.status, reason in ran.err) == (2, True), ran.err
    assert project.mlflow().search_registered_models() == []


def save_base(folder):
    """A tiny model that samples by default, and whose tokenizer puts BOS before a text and EOS after it."""
    from tokenizers.processors import TemplateProcessing
    from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM, set_seed

    from lexp.models.tokenizer import byte_tokenizer

    set_seed(0)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    ids = [("<s>", tokenizer.bos_token_id), ("<|eos|>", tokenizer.eos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A <|eos|>", special_tokens=ids)
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<end>\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes))
    model.generation_config = GenerationConfig(do_sample=True, temperature=9.0, repetition_penalty=5.0)
    for part in (model, tokenizer):
        part.save_pretrained(folder)


@pytest.mark.exhaustive
def test_one_bos_a_new_stop_token_and_no_sampling_whatever_the_base_says(project):
    from mlflow import pyfunc

    save_base(project.path / "base")
    learns = LEARNS.replace("model=tiny", "model.id=base") + " method=full lr=1e-2"
    write_rows(project, [{"word": word, "french": french} for word, french in WORDS.items()])
    project.succeed(f"{learns} {TEMPLATE} label=text")
    assert "Warning" not in project.succeed("register best text").err
    cell = project.cell("label=text")
    served = pyfunc.load_model("models:/text/1")
    assert served.predict(words_asked(cell)) == recorded(cell)
    assert set(recorded(cell)) & set(WORDS.values())

    write_rows(project, [{"instruction": word, "output": french} for word, french in WORDS.items()])
    project.succeed(f"{learns} 'model.new_tokens=[\"<end>\"]' label=chat")
    assert "Warning" not in project.succeed("register best chat").err
    cell, served = project.cell("label=chat"), pyfunc.load_model("models:/chat/1")
    for prompt, answer in zip(recorded(cell, "prompt"), recorded(cell), strict=True):
        (word,) = [word for word in WORDS if f" {word}<end>" in prompt]
        (reply,) = served.predict({"messages": [{"role": "user", "content": word}]})
        assert reply["choices"][0]["message"]["content"] == answer
    assert set(recorded(cell)) & set(WORDS.values())
    sampling = pyfunc.load_model("models:/chat/1", model_config={"do_sample": True})
    (reply,) = sampling.predict(
        {"messages": [{"role": "user", "content": word}], "temperature": 50.0, "max_tokens": 30}
    )
    assert reply["choices"][0]["message"]["content"] != answer
