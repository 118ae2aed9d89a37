"""Small data for cells that are used after training, and ways to read what they answer."""

import io
import json
import shlex
from contextlib import chdir, redirect_stdout
from unittest.mock import patch

RUN = "precision=fp32 steps=6 lr=0.01 generation.max_new_tokens=8"
TINY = f"model=tiny {RUN}"
TEMPLATE = shlex.quote("data.template='Q: {q}\\nA: '")
SYSTEM = "Be brief."


def write_rows(project, name, rows):
    return project.write(name, "".join(json.dumps(row) + "\n" for row in rows))


def sums(numbers, question="q", answer="a"):
    return [{question: f"{n} + 1?", answer: str(n + 1)} for n in numbers]


def chat(*texts, system=SYSTEM):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def chats(numbers):
    return [chat(row["q"], row["a"]) for row in sums(numbers)]


def tickets(numbers, text="text", label="label"):
    return [
        {text: f"{('card', 'loan', 'cash')[n % 3]} {n}", label: ("cards", "loans", "other")[n % 3]} for n in numbers
    ]


def pairs(numbers):
    return [{"prompt": f"{n}? ", "chosen": f"{n}, please", "rejected": "No" + "!" * (n % 4)} for n in numbers]


def predictions(folder, split="test"):
    rows = map(json.loads, (folder / "predictions.jsonl").read_text().splitlines())
    return [row for row in rows if row["split"] == split]


def piped(project, command, text):
    with patch("sys.stdin", io.StringIO(text)):
        return project.succeed(command)


def run_card(folder):
    """Run the Python of a model card in its folder. Return its variables and what it printed."""
    code, variables = (folder / "README.md").read_text().split("```python\n")[1].split("\n```")[0], {}
    with chdir(folder), redirect_stdout(io.StringIO()) as printed:
        exec(code.replace("max_new_tokens=256", "max_new_tokens=8"), variables)
    return variables, printed.getvalue()
