"""`lexp clean` deletes only what it is told to, and never a result."""

import json
import os
import shutil
from pathlib import Path

import pytest

import lexp
from lexp.results.folder import CellFolder, cell_lock
from lexp.results.record import Progress
from lexp.results.sweeps import Member, SweepRecord, write_sweep
from lexp.sweep.cleaning import KINDS
from support.results import write_cell, write_tried

EVERYTHING = f"clean --delete {','.join(KINDS)}"


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("LEXP_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def fill(path, size=1000):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"x" * size)
    return path


def with_weights(folder):
    return fill(folder.weights / "model.safetensors")


def as_one_sweep(*folders, name="lexp"):
    """Give the folders the names and the record that a sweep would. Returns them."""
    folders = [CellFolder(f.path.rename(f.path.with_name(f"cell-{int(f.record().cell):012x}"))) for f in folders]
    cells = {f.path.name[-12:]: Member(overrides=f.record().overrides, settings={"name": name}) for f in folders}
    write_sweep(folders[0].path.parent, SweepRecord(id=name, last_run_at=0, has_ended=True, cells=cells))
    return folders


def files(root):
    return {file for file in root.rglob("*") if file.is_file() and ".locks" not in file.parts}


def test_each_kind_deletes_its_own_files_and_nothing_else(project, own_cache):
    winner, tied = write_cell(project.path, scatter=0), write_cell(project.path, batch=2, scatter=0)
    loser = write_cell(project.path, "ia3", loss=2)
    winner, tied, loser = as_one_sweep(winner, tied, loser)
    pruned = write_tried(project.path, "full", 1e-3, stopped_at=12)
    interrupted = write_cell(project.path, "dora", status="interrupted")
    for folder in (winner, tied):
        with_weights(folder)
    fill(own_cache / "tokens/notes/mine.txt")
    fill(project.path / "multirun/reports/mine.html")
    doomed = {
        "checkpoints": {fill(pruned.checkpoints / "step-12.ckpt")},
        "unfinished": {fill(interrupted.checkpoints / "step-3.ckpt")},
        "kept": {fill(winner.final_checkpoint)},
        "weights": {with_weights(loser), fill(loser.random_base / "model.safetensors")},
        "reports": {fill(project.path / "multirun/reports/lexp-0123abcd.html")},
        "cache": {fill(own_cache / "tokens" / ("a" * 24) / "ids.bin")},
    }
    table, left = lexp.load_results(), files(project.path) | files(own_cache)
    assert "Nothing was deleted" in project.succeed("clean").out
    offered = json.loads(project.succeed("clean --json").out)
    for kind, paths in doomed.items():
        assert files(project.path) | files(own_cache) == left
        assert sum(row["bytes"] for row in offered if row["kind"] == kind) == 1000 * len(paths)
        project.succeed(f"clean --delete {kind}")
        left -= paths
    assert files(project.path) | files(own_cache) == left
    assert lexp.load_results().equals(table)
    assert "nothing to free" in project.succeed("clean").out


def test_weights_stay_if_a_cell_starts_from_them_or_nothing_is_ranked(project):
    _, base = as_one_sweep(write_cell(project.path), write_cell(project.path, "full", loss=2))
    later = write_cell(project.path, name="later")
    result = later.result()
    later.write_result(
        result.model_copy(
            update={"spec": result.spec | {"model": result.spec["model"] | {"id": f"/moved/{base.path.name}/weights"}}}
        )
    )
    unranked = [write_cell(project.path, name="apart", loss=n, environment={"held_out": n}) for n in (1, 2)]
    unrecorded = [write_cell(project.path, name="old", loss=n, clip=n) for n in (1, 2)]
    kept = [with_weights(folder) for folder in (base, *as_one_sweep(*unranked, name="apart"), *unrecorded)]
    for selection in ("", "--name lexp", str(base.path)):
        project.succeed(f"{EVERYTHING} {selection}")
        assert all(file.exists() for file in kept)


def test_a_winner_keeps_its_weights_when_it_is_copied_or_its_rerun_fails(project):
    winner, _ = as_one_sweep(write_cell(project.path), write_cell(project.path, "ia3", loss=2))
    original = with_weights(winner)
    copy = shutil.copytree(winner.path, winner.path.with_name(f"keep_{winner.path.name}"))
    earlier = shutil.copytree(winner.path, Path(f"{winner.path}.earlier-1")) / "weights"
    result = winner.result()
    winner.write_result(result.model_copy(update={"status": "failed"}))
    project.succeed(EVERYTHING)
    assert (earlier / original.name).exists()
    winner.write_result(result)
    project.succeed(EVERYTHING)
    assert [path.exists() for path in (original, copy / "weights", earlier)] == [True, True, False]


def test_a_running_cell_and_a_linked_folder_are_left_alone(project):
    running = write_cell(project.path, "full", status="interrupted")
    running.write_progress(Progress(draft=running.result()))
    running.result_file.unlink()
    pruned = write_tried(project.path, "lora", 1e-3, stopped_at=12)
    kept = [fill(running.checkpoints / "step-3.ckpt"), fill(project.path / "scratch/step-12.ckpt")]
    pruned.checkpoints.symlink_to(project.path / "scratch")
    with cell_lock(running.path.parent, running.record().cell):
        project.succeed(EVERYTHING)
    assert all(file.exists() for file in kept)


def test_hard_links_count_once(project):
    page = fill(project.path / "multirun/reports/lexp-0123abcd.html", 2048)
    os.link(page, write_cell(project.path).report_file)
    assert "Freed 2.00 KiB" in project.succeed("clean --delete reports").out


def test_a_selection_touches_no_other_sweep(project):
    old, new = (write_tried(project.path, "full", 1e-3, stopped_at=12, name=name) for name in ("old", "new"))
    checkpoints = [fill(folder.checkpoints / "step-12.ckpt") for folder in (old, new)]
    project.succeed(f"{EVERYTHING} --name old")
    assert [file.exists() for file in checkpoints] == [False, True]
    assert "Did you mean 'weights'?" in project.refuse("clean --delete weight")


def test_a_cleaned_sweep_is_still_finished_and_its_winner_still_merges(project, monkeypatch):
    command = "-m model=tiny steps=4 data.eval_size=8 lr=1e-5,1e-2"
    project.succeed(command)
    before = [cell.result for cell in project.cells()]
    project.succeed("clean --delete weights,reports")
    loser = project.cell("lr=1e-5")
    assert not (loser.path / "weights").exists()
    project.succeed(command)
    assert [cell.result for cell in project.cells()] == before
    project.succeed("merge best out --no-eval")
    assert "rerun=true" in project.lexp(f"merge {loser.path} other").err
