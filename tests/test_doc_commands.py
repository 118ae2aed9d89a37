"""Run every command of the manual, at tiny size."""

import json
import re
from pathlib import Path

import pytest
import yaml
from PIL import Image

from lexp.cli.compose import Composer
from lexp.cli.main import SUBCOMMANDS
from support import foreign
from support.checkpoints import save_checkpoint
from support.results import write_cell

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = sorted({c for page in PAGES for c in re.findall(r"(?m)^    (?:python -m )?lexp (.*)", page.read_text())})

ENCODER = (
    "vision.architecture={model_type:dinov2,hidden_size:16,num_hidden_layers:1,num_attention_heads:2,image_size:56}"
)
TINY = "model=tiny steps=2 seq_len=256 data.train_size=8 data.eval_size=2 generation.max_new_tokens=2 tune_budget=3"
# What needs a download, a cluster or hours gives way to what does the same here.
SMALLER = {
    r"model(\.id)?=\S+|hydra[/.]launcher\S+|nodes=2": "",
    r"vision\.id=\S+": ENCODER,
    r"data=gsm8k": "data.path=quiz.csv data.test_path=quiz.csv",
    r"data\.path=banking77": "data.path=tickets.csv",
    r"'lora\.targets=\S+": "",
    r"(experiment=batch_grid_small)": r"\1 lora.targets=[q_proj]",
    r"(experiment=optimizers)": r"\1 lr=null batch=2 global_batch=2",
    r"devices=8": "devices=2",
    r"global_batch=1024": "global_batch=16",
    r"(tp|pp)=1,2,4,8": r"\1=1,2",
    r"(experiment=method_comparison(_2026)?)$": r"\1 data.path=quiz.csv data.eval_path=quiz.csv "
    "data.test_path=quiz.csv data.eval_config=null data.eval_split=null data.test_config=null eval_every=1",
    r"(experiment=single_gpu_pretrain)": r"\1 batch=2 global_batch=2 compile=false",
    r"(experiment=parallel_layouts)( hardware=\S+|_small)": r"\1 devices=2 nodes=1 tp=1 pp=1 batch=2 global_batch=4",
}
NEED_A_CELL = ("report", "export", "merge", "caption", "ls", "show", "clean", "chat", "eval", "register")


def write_files(project, command):
    chats = [[{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}!"}] for n in range(20)]
    rows = {
        "chats.jsonl": [{"messages": chat} for chat in chats],
        "pairs.jsonl": [{"prompt": f"{n}?", "chosen": f"{n}, please.", "rejected": "No."} for n in range(20)],
        "arc-easy.jsonl": [{"query": f"Is {n} odd?", "choices": ["no", "yes"], "gold": n % 2} for n in range(20)],
    }
    for name, lines in rows.items():
        project.write(name, "".join(json.dumps(line) + "\n" for line in lines))
    project.write("tickets.csv", "text,label\n" + "".join(f"Ticket {n},{('card', 'loan')[n % 2]}\n" for n in range(20)))
    project.write("quiz.csv", "topic,question,answer\n" + "".join(f"sums,{n} + 1?,{n + 1}\n" for n in range(20)))
    project.write("tinyshakespeare.txt", "".join(f"Line {n} of a play.\n\n" for n in range(2000)))
    project.write("their_results/run.json", foreign.peft())
    project.write("old/trainer_state.json", foreign.trainer_state())
    project.write(
        "emoji-captions/metadata.csv", "file_name,text\n" + "".join(f"../photo.jpg,a {n}\n" for n in range(20))
    )
    Image.new("RGB", (40, 30), "red").save(project.path / "photo.jpg")
    if command.startswith(NEED_A_CELL):
        project.succeed(TINY + f" data=shapes {ENCODER}" * command.startswith("caption"))
        write_cell(project.path / "other_results")


def at_tiny_size(command, project):
    word = command.split()[0]
    if word in SUBCOMMANDS and word not in ("plan", "tune", "preview"):
        return command.replace("multirun/CELL", str(project.cell().path)) if "CELL" in command else command
    for large, small in SMALLER.items():
        command = re.sub(large, small, command)
    return f"{command} {TINY}"


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[:60])
def test_a_command(project, monkeypatch, command):
    every_job = Composer.jobs
    monkeypatch.setattr(Composer, "jobs", lambda composer: every_job(composer)[:1])
    write_files(project, command)
    ran = project.succeed(at_tiny_size(command, project))
    assert ran.out or ran.err or (project.path / command.rpartition("--out ")[2]).stat().st_size


def test_the_worked_example_runs_in_order_and_registers_the_model_that_answered(project, capsys):
    page = (ROOT / "docs/example.md").read_text()
    chat, pair = re.findall(r"```json\n(.*)", page)
    for name, line, numbers in (("chats", chat, range(12)), ("pairs", pair, range(12)), ("new", chat, range(12, 16))):
        project.write(f"{name}.jsonl", "".join(line.replace("2 + 2", f"{n} + 2") + "\n" for n in numbers))
    save_checkpoint(project.path / "base", "llama")
    smaller = {"HuggingFaceTB/SmolLM2-135M-Instruct": "base", "method=lora,full lr=auto": "method=full lr=0.003,0.01"}
    smaller["name=sft"] = "name=sft steps=30"
    printed = {}
    for command in re.findall(r"(?m)^lexp (.*)", page):
        for large, small in smaller.items():
            command = command.replace(large, small)
        ran = project.succeed(command)
        assert "get no chat template" not in ran.err
        printed[command.split()[0]] = ran.out
    capsys.readouterr()
    exec(page.split("```python\n")[1].split("```")[0], {})
    served = capsys.readouterr().out.strip()
    assert served
    assert printed["chat"].strip().startswith(served)  # It allows a longer answer.


def test_the_example_experiment_has_its_six_cells(project):
    project.write("conf/experiment/ranks.yaml", (ROOT / "docs/configuration.md").read_text().split("```")[1][4:])
    project.succeed("experiment=ranks steps=1")
    assert len(project.cells()) == 6


def test_the_example_gpu_gets_a_plan(project):
    card = (ROOT / "docs/hardware.md").read_text().split("```")[1][4:]
    project.write("conf/hardware/my_card.yaml", card)
    assert f"{yaml.safe_load(card)['capacity'][:2]}.0 GiB" in project.succeed("plan hardware=my_card model=tiny").out


def test_the_example_method_trains(project):
    code, option = (ROOT / "docs/configuration.md").read_text().split("```")[5:8:2]
    project.write("my_module.py", code.removeprefix("python"))
    project.write("conf/method/norms.yaml", option.removeprefix("yaml"))
    project.succeed(f"method=norms {TINY}")
    assert project.cell().metrics["trainable_params"] == 5 * 64
