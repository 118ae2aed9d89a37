"""Memory held, limits and failures, as the terminal shows them."""

import io

import pytest
from rich.console import Console

from lexp.cli.main import dispatch
from lexp.report.answer import answer
from lexp.report.render import as_markdown, print_table
from support.results import compared, write_cell, write_race, write_timed, write_tried

MIB = 2**20


def costs(peak, held, speed=100):
    others = {"model_tflops": 0.0296, "mfu": 0.22, "trainable_params": 4.88e6, "tokens_per_sec": speed}
    return others | {"memory_peak_bytes": peak * MIB, "memory_reserved_max_bytes": held and held * MIB}


@pytest.fixture
def methods(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = {"full": (1, 2300, 2600, 150), "lora": (1.5, 645, 800, 100), "qlora": (2, 292, 450, 50)}
    for method, (loss, *figures) in table.items():
        for batch in (1, 4):
            write_cell(tmp_path, method, batch=batch, loss=loss, metrics=costs(*figures))
    return compared(tmp_path)


def test_a_limit_marks_rows_and_no_line_but_one_names_a_row_over_it(methods, capsys):
    assert dispatch(["report", "--memory-limit", "800MiB"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines if "!2.54 GiB" in line] == ["full", "full"]
    assert sum("!" in line for line in lines) == 3
    assert "! holds more memory than the limit of 800 MiB." in lines
    best, unlimited, *rest = answer(methods, limit=800 * MIB)
    assert best in lines
    assert best.startswith(
        "Best quality within 800 MiB: method=lora batch=1, with a held-out loss of 1.5000 in 800 MiB"
    )
    assert unlimited.startswith("Without the limit, the best is method=full batch=1, with a held-out loss of 1.0000")
    assert not [line for line in rest if "method=full batch" in line]


def test_when_nothing_fits_the_figure_that_decides_is_given(methods):
    assert "Smallest: method=qlora batch=1, at 292 MiB peak and 450 MiB held" in " ".join(answer(methods))
    first, *rest = answer(methods, limit=410 * MIB)
    assert first.startswith("Nothing fits within 410 MiB. The nearest is method=qlora batch=1, with")
    assert first.endswith("in 450 MiB held.")
    assert "292" not in " ".join(rest)


def test_the_best_that_fits_comes_with_its_doubts(tmp_path):
    for method, loss, held in (("full", 1, 900), ("lora", 1.02, 500), ("ia3", 1.03, 400), ("vera", 0.9, None)):
        write_cell(tmp_path, method, loss=loss, scatter=0.5, metrics=costs(100, held))
    best, rival, unlimited, *_ = answer(compared(tmp_path), limit=600 * MIB)
    assert best.startswith("Best quality within 600 MiB: method=lora,")
    assert rival == "There is too little evidence to tell it from method=ia3."
    assert (
        unlimited
        == "Without the limit, the best is method=vera, with a held-out loss of 0.9000. Its lead may be noise."
    )


def test_a_limit_on_rows_that_recorded_no_memory_says_so(tmp_path):
    write_cell(tmp_path, metrics=costs(100, None))
    unknown, best, *_ = answer(compared(tmp_path), limit=600 * MIB)
    assert unknown.startswith("Nothing is known to fit within 600 MiB")
    assert best.startswith("Best quality: ")


def test_a_row_that_was_only_timed_fits_with_the_quality_of_its_twin(tmp_path):
    write_timed(
        tmp_path, write_tried(tmp_path, "lora", 0.002, batch=4, metrics=costs(700, 900)), costs(300, 400), batch=1
    )
    best, *rest = answer(compared(tmp_path), limit=500 * MIB)
    assert best.startswith("Best quality within 500 MiB: lr=0.002 batch=1,")
    assert best.endswith("with a held-out loss of 1.0000 in 400 MiB held.")
    assert "Without the limit" not in " ".join(rest)


@pytest.mark.parametrize(
    ("width", "left_out"),
    [
        (120, None),
        (115, "TFLOPs"),
        (100, "loss before, TFLOPs, trainable params"),
        (80, "loss before, peak memory, TFLOPs, MFU, trainable params"),
    ],
)
def test_a_terminal_wraps_no_row_and_keeps_memory_held(methods, width, left_out):
    console = Console(file=(screen := io.StringIO()), force_terminal=True, color_system=None, width=width, height=25)
    print_table(methods, console)
    rows = [line for line in screen.getvalue().splitlines() if line.startswith("qlora")]
    assert [(len(row) <= width, "450 MiB" in row, "2.0000" in row) for row in rows] == [(True, True, True)] * 2
    assert (f"also shows: {left_out}.\n" if left_out else "4.88M") in screen.getvalue()


def test_a_file_gets_every_column_and_markdown_the_released_ones(methods):
    print_table(methods, Console(file=(file := io.StringIO()), width=80))
    assert all(figure in file.getvalue() for figure in ("3.0000", "292 MiB", "450 MiB", "0.0296", "22.0%", "4.88M"))
    assert as_markdown(methods).startswith(
        "| method | batch | lr | status | verdict | loss before | loss after | tokens/s | peak memory | TFLOPs | MFU "
        "| trainable params |\n"
    )


def test_the_answer_counts_failures_unless_a_search_expected_them(tmp_path):
    write_race(tmp_path)
    assert "diverged" not in " ".join(answer(compared(tmp_path)))
    write_cell(tmp_path, "oft", status="oom")
    assert answer(compared(tmp_path))[-1].startswith(
        "9 of 51 cells did not finish (1 ran out of memory, 8 diverged in the search for a learning rate): method=oft"
    )
