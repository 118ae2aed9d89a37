import csv
import io

import pytest
from scipy import stats

from lexp.report.answer import answer
from support.results import compared, right, verdicts, write_cell


def test_a_seed_from_before_a_key_existed_joins_later_ones(tmp_path):
    earlier = write_cell(tmp_path, seed=0)
    result = earlier.result()
    del result.spec["compile"], result.spec["cuda_graphs"], result.spec["precision"]["fp8"], result.spec["data"]["pack"]
    earlier.write_result(result)
    write_cell(tmp_path, seed=1)
    assert [len(entry.runs) for entry in compared(tmp_path).entries] == [2]


def test_seeds_collapse_and_their_spread_decides_what_is_real(tmp_path):
    losses = {"lora": [1.0, 1.2, 1.1], "dora": [1.2, 1.1, 1.3], "ia3": [2.0, 2.1, 1.9]}
    for method, own in losses.items():
        for seed, loss in enumerate(own):
            write_cell(tmp_path, method, loss=loss, seed=seed)
    write_cell(tmp_path, "ia3", seed=3, status="oom", error="No room")
    comparison = compared(tmp_path)
    close = dict.fromkeys(["method=lora", "method=dora"], "inconclusive")
    expected = close | {"method=ia3": "worse", "method=ia3 seed=3": None}
    assert verdicts(comparison) == expected
    interval = stats.ttest_1samp(losses["lora"], 0).confidence_interval()
    assert comparison.entries[0].estimates["eval_loss"] == pytest.approx((1.1, *interval))
    best, doubt, *_ = answer(comparison)
    assert best.startswith("Best quality: method=lora, with a held-out loss of 1.1000, but")
    assert doubt.startswith("There is too little evidence to tell it from method=dora.")


def test_of_rows_that_differ_only_by_rounding_the_fastest_is_recommended(tmp_path):
    for batch in (1, 4, 2):
        write_cell(tmp_path, batch=batch, loss=1.2 + batch * 1e-7, metrics={"tokens_per_sec": 50 * batch})
    assert answer(compared(tmp_path))[0].startswith("Best quality: batch=4,")


@pytest.mark.parametrize(("mfu", "marked"), [(0.4, True), (0.6, False)])
def test_mfu_is_compared_only_against_one_peak(tmp_path, mfu, marked):
    write_cell(tmp_path, "lora", metrics={"model_tflops": 1, "mfu": 0.2})
    write_cell(tmp_path, "full", metrics={"model_tflops": 2, "mfu": mfu})
    comparison = compared(tmp_path)
    assert bool(comparison.best["mfu"]) == marked
    assert any("different peak rates" in warning for warning in comparison.warnings) != marked


def test_pairing_separates_methods_whose_own_intervals_overlap(tmp_path):
    write_cell(tmp_path, "lora", marks=right(50))
    write_cell(tmp_path, "ia3", marks=right(42))
    write_cell(tmp_path, "vera", marks=right(42, starting=40))
    comparison = compared(tmp_path)
    assert verdicts(comparison) == {"method=lora": "inconclusive", "method=ia3": "worse", "method=vera": "inconclusive"}
    assert [(row.label, row.estimates["accuracy"].value) for row in comparison.untrained] == [("untrained", 0)]


def test_a_rate_is_chosen_by_validation_and_never_by_test(tmp_path):
    for scale, loss, count in ((0.3, 1.2, 90), (1, 1.0, 20), (3, 1.1, 80)):
        write_cell(tmp_path, "lora", lr_scale=scale, loss=loss, marks=right(count))
        write_cell(tmp_path, "ia3", lr_scale=scale, loss=2 - scale / 10, marks=right(50))
    comparison = compared(tmp_path)
    assert [entry.label for entry in comparison.ranking] == ["method=ia3 lr_scale=3", "method=lora lr_scale=1"]
    assert list(verdicts(comparison).values()).count("other rate") == 4
    (warning,) = comparison.warnings
    assert warning.endswith("a better one may exist: method=ia3 lr_scale=3.")


def test_a_sweep_over_the_rate_alone_is_ranked_by_validation(tmp_path):
    write_cell(tmp_path, lr=0.1, loss=2, marks=right(90))
    write_cell(tmp_path, lr=0.01, loss=1, marks=right(10))
    assert verdicts(compared(tmp_path)) == {"lr=0.1": "worse", "lr=0.01": "best"}


@pytest.mark.parametrize(
    ("condition", "said", "is_ranked"),
    [
        ("held_out", "not comparable", False),
        ("training_data", "differ in their training data", True),
        ("tokenizer", "differ in their tokenizer", True),
        ("budget", "number of examples", True),
    ],
)
def test_unlike_cells_are_never_ranked_without_a_warning(tmp_path, condition, said, is_ranked):
    write_cell(tmp_path, "lora", loss=1)
    write_cell(tmp_path, "full", loss=2, environment={condition: 7})
    comparison = compared(tmp_path)
    assert said in comparison.warnings[0]
    assert bool(comparison.ranking) == is_ranked


def test_rows_that_were_typed_alike_are_told_apart_and_a_repeat_is_no_new_seed(tmp_path):
    for device in ("A", "B", "B"):
        write_cell(tmp_path, environment={"device": device})
    assert [entry.label for entry in compared(tmp_path).entries] == ["device=A", "device=B", "device=B"]


HOSTILE = ['=HYPERLINK("x")', "+1+1", "-2+3", "@SUM(A1)", "\t=1", "a;=1+1", "a|b\n<img src=x> *c* [d](e)"]


def test_exports_keep_figures_exact_and_text_inert(project):
    for text in HOSTILE:
        write_cell(project.path, label=text, status="failed", error=text)
    write_cell(project.path, label="fine", loss=1.23456789, metrics={"forgetting": -0.25})
    rows = list(csv.DictReader(io.StringIO(project.succeed("export --format csv").out, newline="")))
    assert (rows[-1]["eval_loss"], rows[-1]["forgetting"], rows[-1]["accuracy"]) == ("1.23456789", "-0.25", "")
    assert [row["error"].replace("'", "") for row in rows[:-1]] == HOSTILE
    for cell in (cell for row in rows[:-1] for value in row.values() for cell in value.split(";")):
        assert not cell.startswith(("=", "+", "-", "@", "\t"))

    project.succeed("export multirun --format markdown --out out/table.md")
    from markdown_it import MarkdownIt

    page = MarkdownIt().enable("table").render((project.path / "out" / "table.md").read_text())
    assert page.count("<tr>") == len(HOSTILE) + 2
    assert "<td>a|b &lt;img src=x&gt; *c* [d](e)</td>" in page
    assert "<img" not in page


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("report nowhere", "no such folder"),
        ("report conf", "no finished cell"),
        ("report --memory-limit lots", "such as 12GiB"),
        ("report --out conf", "is a folder"),
    ],
)
def test_mistakes(project, command, message):
    write_cell(project.path)
    (project.path / "conf").mkdir()
    assert message in project.refuse(command)
