"""`ls`, `show`, short names for cells, and selecting by name or sweep."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest

import lexp
from lexp.results.folder import cell_lock
from lexp.results.record import Progress
from lexp.sweep.lookup import find_cell
from lexp.sweep.search import driver
from support.results import write_cell, write_race

STORED = Path(__file__).parents[1] / "stored"
TINY = "model=tiny steps=3 data.eval_size=4"


def listed(project, arguments=""):
    return json.loads(project.succeed(f"ls --json {arguments}").out)


def shown(project, cell):
    (about,) = json.loads(project.succeed(f"show --json {cell}").out)
    return about


def lowest_loss(cells):
    return min(cells, key=lambda cell: cell.metrics["eval_loss"])


def test_two_sweeps_that_share_a_cell(project):
    first = f"-m {TINY} method=lora,full lr=1e-2 name=first"
    project.succeed(first)
    project.succeed(f"-m {TINY} method=lora,ia3 lr=1e-2 name=second")
    lora, full, ia3 = (project.cell(f"method={method}") for method in ("lora", "full", "ia3"))
    assert [cell.path.name for cell in (lora, full)] == [
        f"{m}-{c.result['cell']}" for m, c in (("lora", lora), ("full", full))
    ]
    assert {run.info.run_name for run in project.runs("first")} == {"method=lora", "method=full"}

    sweeps = listed(project)
    assert [(sweep["name"], sweep["cells"]) for sweep in sweeps] == [("first", {"ok": 2}), ("second", {"ok": 2})]
    ids = [sweep["id"] for sweep in sweeps]
    assert {row["folder"] for row in listed(project, ids[1][:5])} == {str(lora.path), str(ia3.path)}
    assert shown(project, lora.result["cell"][:6])["sweeps"] == sorted(ids)
    winners = {"first": lowest_loss([lora, full]), "second": lowest_loss([lora, ia3])}
    assert winners["first"] != winners["second"]
    for name, winner in (("best", "second"), ("first/best", "first"), (f"{ids[0]}/best", "first")):
        assert shown(project, name)["folder"] == str(winners[winner].path)

    for selection in ("--name second", f"--sweep {ids[1]}", "--sweep latest"):
        rows = csv.DictReader(io.StringIO(project.succeed(f"export --format csv {selection}").out))
        assert {row["method"] for row in rows} == {"lora", "ia3"}
    assert "method=full" not in project.succeed("report --name second").out
    frame = lexp.load_results(name="second")
    assert (list(frame.name), list(frame.method)) == (["second"] * 2, ["lora", "ia3"])
    assert list(frame.sweep) == ids
    assert set(lexp.load_results(sweep=ids[1]).sweep) == {ids[1]}
    assert list(frame.label) == ["method=lora", "method=ia3"]
    assert frame.date[0].timestamp() == pytest.approx(lora.result["started_at"])
    assert list(lexp.load_results("first/best").folder) == [str(winners["first"].path)]

    project.succeed(first)
    assert [sweep["id"] for sweep in listed(project)] == ids[::-1]
    assert shown(project, "best")["folder"] == str(winners["first"].path)


def test_a_run_that_starts_from_best_means_the_same_when_repeated(project):
    project.succeed(f"-m {TINY} lr=1e-4,1e-2")
    start = lowest_loss(project.cells())
    command = f"{TINY} model.adapter=best"
    assert f"best is multirun/{start.path.name}" in project.succeed(command).err
    continued = project.cell(f"model.adapter='multirun/{start.path.name}'")
    assert continued.metrics["eval_loss_before"] == pytest.approx(start.metrics["eval_loss"], abs=1e-6)
    project.succeed("best/config.yaml")
    project.succeed(f"{command} timeout=1h")
    assert len(project.cells()) == 3
    assert shown(project, "best")["folder"] == str(continued.path)


def test_a_whole_model_and_a_checkpoint_go_by_short_names(project):
    project.succeed(f"{TINY} method=full lr=1e-2 keep_checkpoints=true name=base")
    start = project.cell()
    project.succeed("steps=1 data.eval_size=4 model.id=base/best")
    project.succeed(f"{TINY} steps=5 method=full lr=1e-2 continue_from={start.result['cell'][:8]}")
    assert project.cell("steps=1").metrics["eval_loss_before"] == pytest.approx(start.metrics["eval_loss"], abs=1e-6)
    assert project.cell("steps=1").result["spec"]["model"]["name"] == start.path.name
    assert project.cell("steps=5").result["spec"]["continue_from"] == f"multirun/{start.path.name}"


def test_searches_that_begin_alike_are_different_sweeps(project, monkeypatch):
    monkeypatch.setattr(driver, "_ONLY_TIMED", driver._ONLY_TIMED | {"trial": 0.1})
    for rates in ("1e-3", "1e-2"):
        project.succeed(f"-m {TINY} search=race batch=2,4 lr={rates}")
    assert len({(sweep["id"], sweep["best_folder"]) for sweep in listed(project)}) == 2


def test_a_cell_under_two_names_a_dev_run_and_an_inherited_label(project):
    project.succeed(f"-m {TINY} name=a,b label=mine")
    assert shown(project, "a/best") == shown(project, "b/best")
    project.succeed(f"{TINY} name=a trainer.fast_dev_run=true")
    assert list(lexp.load_results(name="a").label) == ["mine"]
    project.succeed("-m b/best/config.yaml lr=1e-3,1e-2 name=c")
    assert list(lexp.load_results(name="c").label) == ["lr=1e-3", "lr=1e-2"]


def test_long_commands_leave_short_names_that_keep_what_varies(project):
    fixed = f"{TINY} data.train_size=8 warmup=0 weight_decay=0.1 schedule=constant clip=2 seq_len=128 lora.alpha=8"
    project.succeed(f"-m {fixed} lora.rank=2,4")
    project.succeed(f"{fixed} 'label=Ünï ../wide one' lora.rank=8")
    project.succeed(f"{fixed} lora.rank=1")
    names = {cell.path.name.rpartition("-")[0] for cell in project.cells()}
    assert names == {
        "lora_lora.rank=2",
        "lora_lora.rank=4",
        "n-..-wide-one",
        "lora_model=tiny_steps=3_data.eval-size=4",
    }
    assert {"lora.rank=2", "lora.rank=4", "Ünï ../wide one"} < {run.info.run_name for run in project.runs()}


def test_show_gives_the_stored_answers_and_figures(project):
    project.write("half.py", "def even(prediction, reference):\n    return int(reference.split()[-1]) % 2 == 0\n")
    project.succeed(f"{TINY} data.eval_size=12 scorer=half.even generation.max_new_tokens=2 neftune=5")
    cell, about = project.cell(), shown(project, "best")
    answers = cell.lines("predictions.jsonl")
    for kind, rest in (("right", 0), ("wrong", 1)):
        assert about[kind] == [each for each in answers if int(each["reference"].split()[-1]) % 2 == rest][:2]
    text = project.succeed("show").out
    assert [line.split()[-1] for line in text.splitlines() if line.startswith(("  eval_loss ", "  neftune "))] == [
        "5.0",
        f"{cell.metrics['eval_loss']:.4f}",
    ]
    assert f"multirun/{cell.path.name}/config.yaml rerun=true" in about["command"]


def test_a_sweep_with_no_winner_does_not_fall_back_to_an_earlier_one(project):
    write_cell(project.path, name="good")
    write_cell(project.path, name="bad", status="failed", error="It broke.")
    assert "none of its cells has trained to the end" in project.refuse("show best")
    assert shown(project, "good/best")["status"] == "ok"
    write_cell(project.path, name="mixed")
    write_cell(project.path, "full", name="mixed", environment={"held_out": "other"})
    assert "scored on different tokens" in project.refuse("merge best out")
    assert [sweep["best"] for sweep in listed(project)] == ["method=lora", None, None]


def test_the_winner_is_the_first_seed_at_the_best_rate(project):
    write_race(project.path)
    about = shown(project, "best")
    assert [about["settings"][key] for key in ("method", "lr", "seed")] == ["lora", 3e-3, 0]
    rows = listed(project, "latest")
    assert [row["is_best"] for row in rows] == [True] + [False] * 49
    assert {row["stopped_at_step"] for row in rows if row["status"] == "pruned"} == {12, 24, 48}
    assert "pruned at step 12" in project.succeed("ls latest").out


def test_unfinished_cells_are_told_apart(project):
    running, killed, damaged = (write_cell(project.path, method) for method in ("lora", "full", "ia3"))
    for folder in (running, killed):
        folder.write_progress(Progress(draft=folder.result().model_copy(update={"status": "interrupted"})))
        folder.result_file.unlink()
    damaged.result_file.write_text("{")
    with cell_lock(running.path.parent, running.record().cell):
        assert [row["status"] for row in listed(project, "latest")] == ["running", "interrupted"]
        assert "running: starting" in project.succeed(f"show {running.path}").out
    assert "is damaged" in project.refuse(f"show {damaged.path}")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("show abcd", "starts the ids of 2 cells"),
        ("show ffff", "No cell in multirun has an id that starts with 'ffff'"),
        ("show lexq/best", "There is no sweep 'lexq'. Did you mean 'lexp'?"),
        ("show multirun", "is not a cell"),
        ("show best --output-dir elsewhere", "no such folder"),
        ("show ~nobody-here", "is not a cell"),
        ("model=tiny data.path=~nobody-here/rows.csv", "nobody-here"),
        ("ls nothing", "There is no sweep 'nothing'"),
        ("report --name other", "No results have the name 'other'. These have lexp."),
        ("export --format csv --source peft", "No results have the source 'peft'"),
        ("model=tiny continue_from=other/best", "There is no sweep 'other'"),
    ],
)
def test_a_name_that_finds_nothing(project, command, message):
    for ending in ("abcd00000000", "abcd11111111"):
        (folder := write_cell(project.path)).path.rename(folder.path.with_name(f"lora-{ending}"))
    assert message in project.refuse(command)


def test_an_existing_path_and_a_hub_id_are_left_alone(project):
    write_cell(project.path)
    assert "id: someone/best" in project.succeed("--cfg job model.id=someone/best").out
    (project.path / "best").mkdir()
    assert find_cell("best", project.path / "multirun").path.resolve() == project.path / "best"


def test_an_empty_project_has_no_sweeps(project):
    assert listed(project) == []
    assert "no sweeps" in project.succeed("ls").out


def test_results_of_the_first_release_are_listed_and_shown(project):
    shutil.copytree(STORED / "schema-1/results", project.path / "multirun")
    own = next(sweep for sweep in listed(project) if not sweep["source"])
    assert own["cells"] == {"ok": 1, "interrupted": 1}
    assert shown(project, "best")["folder"] == own["best_folder"]
    for cell in project.cells():
        assert cell.path.name in project.succeed(f"show {cell.result['cell'][:6]}").out
    assert lexp.load_results().label.str.len().min() > 0


def test_control_characters_in_names_are_escaped(project):
    folder = write_cell(project.path, name="a\x1b[31m[bold]", label="b\x1b[2J", record={"notes": ["c\x1b[H"]})
    for command in ("ls", "ls latest", f"show {folder.path}"):
        out = project.succeed(command).out
        assert "\x1b" not in out
        assert "[bold]" in out
