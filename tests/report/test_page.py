"""What the page shows, in a real browser."""

import json
from itertools import combinations

import pytest

from lexp.interop.importing import identity, read_paths, store
from support import foreign
from support.browser import first_column, plotted
from support.results import (
    classified,
    on_sets,
    right,
    write_cell,
    write_preferences,
    write_race,
    write_scored,
    write_timed,
    write_tried,
)

GIB = 2**30


def test_answer_axes_filter_and_sorting(project, open_report):
    for method, count, size, speed in (("full", 80, 8, 50), ("lora", 60, 3, 100), ("qlora", 40, 2, 70)):
        for batch in (1, 16):
            held = {"memory_peak_bytes": size * GIB + batch, "memory_reserved_max_bytes": size * GIB}
            metrics = held | {"tokens_per_sec": speed + batch}
            write_cell(project.path, method, batch=batch, marks=right(count - (batch > 1)), metrics=metrics)
    write_cell(project.path, "dora", batch=16, status="oom", error="Memory reached 9 GiB")
    page = open_report("--memory-limit 4GiB")

    assert page.inner_text("#recommendation").startswith("Recommended within 4 GiB: method=lora batch=16.")
    assert page.inner_text("#recommendation pre").endswith("lexp method=lora batch=16")
    page.fill("#limit", "")
    best, _, fastest, smallest, *_ = page.locator("#answer p").all_inner_texts()
    assert best.startswith("Best quality: method=full batch=1, with an accuracy of 80.0% (tied within 2 points with")
    assert page.inner_text("#answer pre").endswith("lexp -m method=full,lora,qlora,dora batch=1,16 lr=auto search=race")
    assert page.is_hidden("#search")
    assert fastest.startswith("Fastest: method=lora batch=16, at 116 tokens/s")
    assert smallest.startswith("Smallest: method=qlora batch=1, at 2.00 GiB")
    assert "Memory reached 9 GiB" in page.inner_text("#table")
    assert plotted(page, "heatmap", "plot.data[0].z") == [[80, 79], [60, 59], [40, 39], [None, None]]

    assert plotted(page, "pareto", "plot.data[0].y") == [40, 60, 80]
    assert plotted(page, "pareto", "plot.data[1].error_y.array[0]") == pytest.approx(6.66, abs=0.01)
    page.select_option("#x", "tokens_per_sec")
    assert "tokens/s, higher is better" in page.inner_text("#pareto")
    assert plotted(page, "pareto", "plot.data[0].x") == [116, 101, 66, 51]

    page.fill("#filter", "batch=1")
    assert first_column(page) == ["full", "lora", "qlora"]
    assert plotted(page, "pareto", "plot.data[0].x") == [101, 51]
    assert plotted(page, "curves", "plot.firstChild.data.length") == 3
    page.get_by_role("button", name="tokens/s").click()
    assert first_column(page) == ["lora", "qlora", "full"]


def test_labels_of_close_points_do_not_overlap_and_no_button_uploads(project, open_report):
    for batch in (1, 2, 4):
        write_cell(project.path, batch=batch, loss=1.5, metrics={"memory_peak_bytes": GIB + batch * 2**26})
    write_cell(project.path, "full", batch=1, loss=1, metrics={"memory_peak_bytes": 4 * GIB})
    page = open_report()
    boxes = [label.bounding_box() for label in page.locator("#pareto .textpoint text").all()]
    assert len(boxes) == 4
    for a, b in combinations(boxes, 2):
        assert abs(a["x"] - b["x"]) >= a["width"] or abs(a["y"] - b["y"]) >= a["height"]
    assert page.locator("#pareto .modebar-btn").count() == 2


def test_users_text_stays_text(project, open_report):
    text = "</script><img src=x onerror=alert(1)><a href='x'>{{plotly}}<!--"
    write_cell(project.path, label=text, name=text, lr_scale=1)
    write_cell(project.path, "full", label="other", lr_scale=2, status="failed", error=text)
    write_tried(project.path, "lora", 0.1, label=text, name=text, stopped_at=12)
    page = open_report()
    assert page.locator("img, a[href=x], svg a").count() == 0
    parts = "h1", "#answer", "#recommendation", "#failures", "#table", "#rate-key", "#rate-table", "#curve-key"
    for part in parts:
        assert text in page.locator(part).text_content()
    for part in ("#pareto", "#heatmap"):  # These shorten a long label.
        assert text[:20] in page.locator(part).text_content()
    page.fill("#limit", "3")
    page.locator("#table .row button").first.click()
    assert all(text in page.locator(part).text_content() for part in ("#answer", "#recommendation"))
    assert "onerror=alert(1)" in page.inner_text(".details")
    page.fill("#filter", "<img/src=x>=1")
    assert "<img/src" in page.inner_text("#no-rows")
    assert page.locator("img, a[href=x], svg a").count() == 0


def test_a_search_shows_every_rate_and_where_each_cell_stopped(project, open_report):
    write_race(project.path)
    write_timed(project.path, write_tried(project.path, "lora", 0.1, stopped_at=12, loss=5), batch=1)
    page = open_report()
    assert page.inner_text("#count") == "50 of 50 rows"
    assert page.locator("#table tr", has_text="only timed").count() == 1
    winner, timed, runner_up = (row.split() for row in page.locator("#table .row").all_inner_texts()[:3])
    assert ("best" in winner, "timed" in timed, "worse" in runner_up) == (True, True, True)
    page.fill("#filter", "method=lora batch=4")
    assert page.locator("#table td", has_text="pruned at 48/96").count() == 1
    assert plotted(page, "rates", "plot.layout.xaxis.type") == "log"
    finished, stopped, diverged = plotted(page, "rates", "plot.data.map((trace) => [trace.x, trace.y])")
    assert finished == [[0.001, 0.003], [1.1, 1]]
    assert stopped == [[0.0001, 0.0003, 0.01, 0.1], [3, 2, 1.5, 5]]
    assert diverged[0] == [0.03]
    assert "1.5000 @48" in page.inner_text("#rate-table")
    *curves, stops = plotted(page, "race", "plot.data.map((trace) => [trace.x, trace.y])")
    assert [[12, 24, 48], [2.25, 2, 1.5]] in curves
    assert stops == [[12, 12, 48, 12], [3, 2, 1.5, 5]]


def test_a_search_in_which_nothing_has_finished_yet(project, open_report):
    for lr in (0.001, 0.003):
        write_tried(project.path, "lora", lr, stopped_at=12, loss=1 + lr, undecided=True)
    page = open_report()
    assert "the leader so far is lr=0.001" in page.inner_text("#answer")
    assert plotted(page, "rates", "plot.data[0].y") == [1.001, 1.003]


def test_a_sweep_in_which_nothing_finished(project, open_report):
    write_cell(project.path, status="oom", error="No room")
    page = open_report()
    assert page.inner_text("#answer").startswith("No cell finished")
    assert "No room" in page.inner_text("#table")


def test_a_thousand_cells_give_a_page_of_bounded_size(project, open_report):
    for number in range(1000):
        write_cell(project.path, batch=number % 40, warmup=number // 40, loss=1 + number / 1000, steps=100)
    page = open_report()
    assert page.inner_text("#count") == "1000 of 1000 rows"
    assert plotted(page, "curves", "plot.firstChild.data.length") == 10
    assert page.inner_text("#more-curves").startswith("The best 10 of 1000")
    assert (project.path / "report.html").stat().st_size < 10 * 2**20


def test_the_memory_split_stands_beside_the_measured_peak(project, open_report):
    for method, weights in (("lora", 2), ("qlora", 1), ("full", None)):
        folder = write_cell(project.path, method, metrics={"memory_peak_bytes": 9 * GIB})
        parts = {"weights": weights * GIB, "activations": 6 * GIB} if weights else {}
        folder.write_result(folder.result().model_copy(update={"predicted_bytes": parts}))
    page = open_report()
    drawn = plotted(page, "split", "plot.data.map((trace) => [trace.name, trace.x])")
    assert drawn == [["weights", [2048, 1024]], ["activations", [6144, 6144]], ["measured", [9216, 9216]]]
    assert plotted(page, "split", "plot.layout.yaxis.ticktext") == ["method=lora", "method=qlora"]


def test_the_front_of_pefts_study_is_the_one_found_by_brute_force(project, open_report, published):
    runs = [json.loads(file.read_text())["train_info"] for file in (published / "peft-results").iterdir()]
    points = [(run["accelerator_memory_max"] / 2**20, 100 * run["metrics"][-1]["test accuracy"]) for run in runs]
    front = sorted(p for p in points if not any(q != p and q[0] <= p[0] and q[1] >= p[1] for q in points))
    (project.path / "multirun").mkdir()
    for run in read_paths([published / "peft-results"], print):
        store(run, identity(run), project.path / "multirun", "lexp")
    page = open_report()
    assert (len(points), page.inner_text("#count")) == (26, "26 of 26 rows")
    for axis, values in zip("xy", zip(*front, strict=True), strict=True):
        assert plotted(page, "pareto", f"plot.data[0].{axis}") == pytest.approx(values, rel=1e-5)


@pytest.mark.parametrize("names", [*([name] for name in foreign.SAMPLES), list(foreign.SAMPLES)], ids=" ".join)
def test_imports_are_drawn(project, open_report, names):
    for name in names:
        project.write(f"logs/{name}.txt", foreign.SAMPLES[name]())
    project.succeed("import logs")
    page = open_report()
    assert len(first_column(page)) == len(project.cells())
    assert page.locator("#pareto .point").count() > 0


def test_a_mix_of_studies_opens_on_a_full_plot_and_says_how_to_report_on_one(project, open_report, published):
    (project.path / "logs").mkdir()
    for run in read_paths([published / "peft-results", published / "batch-grid.json"], print):
        store(run, identity(run), project.path / "logs", "lexp")
    page = open_report("logs")
    assert (page.input_value("#y"), page.locator("#pareto .point").count()) == ("accuracy", 26)
    assert page.inner_text("#more-curves").startswith("The first 10 of 26")
    assert page.inner_text("#failures").startswith("9 of 62 cells failed.")
    commands = page.locator("#answer pre").all_inner_texts()
    page.fill("#filter", "source=batch_grid")
    assert (page.input_value("#y"), page.locator("#pareto .point").count()) == ("images_per_sec", 27)
    assert "accuracy" not in page.inner_text("#table thead")

    page = open_report(commands[0].partition("lexp report ")[2])
    assert page.inner_text("#answer").startswith("Best quality: lora/llama-3.2-3B-rank64-rslora")
    assert page.inner_text("#more-curves").startswith("The best 10 of 26")


def test_the_losses_of_different_tasks_never_share_an_axis(project, open_report):
    auto = {"record": {"lr_auto": True}}
    write_preferences(project.path, "dpo", 0.2, lr=1e-3, pauses={12: 0.3}, **auto)
    write_preferences(project.path, "dpo", 0.4, lr=1e-4, pauses={12: 0.45}, status="pruned", **auto)
    write_preferences(project.path, "orpo", 0.3, loss=2, lr=1e-3, **auto)
    page = open_report()
    offered = page.locator("#y option").evaluate_all("(options) => options.map((option) => option.value)")
    assert not {"eval_loss", "eval_loss_before", "reward_margin"} & set(offered)
    assert (page.input_value("#y"), plotted(page, "pareto", "plot.data[1].y")) == ("preference_error", [20, 30])
    assert plotted(page, "rates", "plot.layout.yaxis.title.text") == "preference error (%)"
    assert plotted(page, "race", "plot.data.map((trace) => trace.y)") == [[30], [], [45], [45]]
    assert page.is_hidden("[data-curve=loss]")
    assert page.locator("#sides tbody tr").count() == 2
    page.fill("#filter", "task=orpo")
    assert page.is_visible("[data-curve=loss]")
    assert page.inner_text("#sides tbody").split()[-3:] == ["75.0%", "+20.000", "2.0000"]


def test_classes_confusions_and_named_sets_with_labels_that_look_like_markup(project, open_report):
    names, true = ["</script><img src=x onerror=alert(1)>", "<b>b</b>"], [0, 1] * 50
    before = on_sets(arc=right(60))
    for method, predicted, count in (("lora", true, 40), ("full", [0] * 100, 60)):
        scores = classified(names, true, predicted).model_copy(update={"sets": on_sets(arc=right(count)).sets})
        write_scored(project.path, method, scores, before)
    page = open_report()
    assert page.locator("#sides h2").all_inner_texts() == ["Test sets", "Classes", "Commonest confusions"]
    assert page.locator("img, b").count() == 0
    sets, _, confusions = page.locator("#sides tbody").all()
    assert "-20.0 ±8.0 loss" in sets.inner_text()
    assert confusions.locator("td").all_inner_texts() == [names[1], names[0], "0", "50"]
    assert "worse (-66.7 ±" in page.text_content("#table")
    page.select_option("#x", "accuracy/arc")
    assert plotted(page, "pareto", "[plot.data[0].x, plot.data[0].y]") == [[60, 40], [50, 100]]
