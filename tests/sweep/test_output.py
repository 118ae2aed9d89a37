import io
import re
from pathlib import Path

import pytest
from rich.console import Console

from lexp.cli.compose import composing
from lexp.cli.launch import launch
from lexp.display.display import Display
from lexp.report.render import print_table
from lexp.sweep.summary import compare
from lexp.sweep.sweep import Sweep


def test_the_table_shows_each_cells_metrics_and_what_to_do_next(project):
    ran = project.succeed("-m model=tiny method=lora,full lr=3e-3")
    for method in ("lora", "full"):
        metrics = project.cell(f"method={method}").metrics
        (row,) = [line for line in ran.out.splitlines() if line.startswith(f"{method} ")]
        assert f"{metrics['eval_loss_before']:.4f}" in row
        assert f"{metrics['mfu']:.1%}" in row
        assert (f"*{metrics['eval_loss']:.4f}" in row) == (method == "full")
        assert ("*32.8k" in row) == (method == "lora")
    assert "first look" in ran.out
    assert "method=lora,full lr=3e-3 data.train_size=4000" in ran.out
    assert re.search(r"MLflow: .*lexp ui", ran.out)
    report = project.path / re.search(r"The report is (.*)", ran.out)[1]
    attached = project.mlflow().download_artifacts(project.cell("method=full").result["mlflow_run_id"], "report.html")
    assert "Best quality: method=full" in report.read_text() == Path(attached).read_text()
    assert "hardware=auto chose" in ran.err
    assert "precision=auto chose" in ran.err
    assert "GPU available" in project.logs()
    assert "GPU available" not in ran.out + ran.err


def test_equal_losses_are_not_marked(project):
    ran = project.succeed("-m model=tiny precision=fp32 steps=2 batch=1,4")
    assert not re.search(r"\*5\.\d{4}", ran.out)


def test_cells_scored_on_other_tokens_are_not_ranked(project):
    ran = project.succeed("-m model=tiny steps=2 data.split_seed=0,1")
    assert "losses are not comparable" in ran.out


@pytest.mark.exhaustive
def test_a_terminal_gets_live_progress_and_a_narrow_one_whole_metrics(project, workers):
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, force_interactive=True, width=100, _environ={"TERM": "xterm"})
    display = Display(console)
    with composing(["model=tiny", "steps=200", "batch=2,4"]) as composer, Sweep(workers, display) as sweep, display:
        launch(composer, sweep)
    assert re.search(r"step \d+/200, loss [\d.]+, \d+s left", screen.getvalue())
    assert re.search(r"cell 1/2, [\dms ]+ left", screen.getvalue())

    narrow = io.StringIO()
    print_table(compare(sweep.outcomes), Console(file=narrow, width=30))
    assert f"{project.cell('batch=2').metrics['eval_loss']:.4f}" in narrow.getvalue()
