"""Programs, configs and checkpoints that were made with a release work with this one."""

import json
import re
import shutil
from pathlib import Path

import pytest

from support import interface
from support.specs import resolved
from support.stored import CHECKPOINTED, MACHINE, RACE, checkpointed, write_inputs

RELEASES = sorted(Path(__file__).parent.glob("release-*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def released(release):
    return json.loads((release / "interface.json").read_text())


def test_public_names_and_targets_take_the_same_arguments(released):
    for path, before in released["parameters"].items():
        now = interface.parameters(path)
        assert [each for each in before if each not in now] == [], path
        assert [each for each in now if each not in before and re.fullmatch(r"(\*, )?\w+", each)] == [], path
        positional = [each for each in before if not each.startswith("*")]
        assert now[: len(positional)] == positional, path


def test_commands_take_the_same_flags(released):
    for command, before in released["flags"].items():
        assert set(before) <= set(interface.flags(command)), command


def test_a_method_sees_the_same_spec(released):
    for command, before in released["spec"].items():
        now = interface.attributes(resolved(command))
        assert {key: now.get(key) for key in before} == before, command


@pytest.mark.slow
def test_each_option_gives_the_same_cell(released):
    assert {command: interface.identity_of(command) for command in released["identities"]} == released["identities"]


def stored_as(*names):
    found = [release / name for release in RELEASES for name in names if (release / name).is_dir()]
    return pytest.mark.parametrize("folder", found, ids=lambda folder: f"{folder.parent.name}-{folder.name}")


@stored_as("race")
def test_a_race_stands_and_its_pruned_cell_finishes(project, workers, monkeypatch, folder):
    shutil.copytree(folder, project.path / "race")
    monkeypatch.setitem(vars(workers), "machine", MACHINE)
    (sweep,) = json.loads(project.succeed("ls race --json").out)
    assert (sweep["cells"], sweep["best"]) == ({"pruned": 1, "ok": 1}, "lr=1e-2")
    before = [cell.lines() for cell in project.cells("race")]
    project.succeed(RACE)
    assert [cell.lines() for cell in project.cells("race")] == before
    assert [each["id"] for each in json.loads(project.succeed("ls race --json").out)] == [sweep["id"]]

    pruned = project.cell("lr=1e-5", output_dir="race")
    stored, unbroken = pruned.lines(), json.loads((folder.parent / "unbroken_losses.json").read_text())["race"]
    project.succeed(f"{RACE} search=grid")
    assert pruned.lines()[: len(stored)] == stored
    assert pruned.series("loss") == pytest.approx(unbroken, rel=1e-4)


@stored_as(*CHECKPOINTED)
def test_a_checkpoint_resumes(project, workers, monkeypatch, folder):
    release, name = folder.parent, folder.name
    write_inputs(project)
    shutil.copytree(folder, project.path / name)
    monkeypatch.setitem(vars(workers), "machine", MACHINE)
    stored = project.cell(output_dir=name).lines()
    project.succeed(checkpointed(name))

    resumed, unbroken = project.cell(output_dir=name), json.loads((release / "unbroken_losses.json").read_text())[name]
    assert 0 < len(stored) < len(unbroken)
    assert resumed.lines()[: len(stored)] == stored
    assert resumed.series("loss") == pytest.approx(unbroken, rel=3e-3 if "bf16" in name else 1e-4)
