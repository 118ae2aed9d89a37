"""Using the page in a real browser: its filter, limit, rows and history, on a desktop and a phone."""

import csv
import io
import re
import shlex
from itertools import combinations, pairwise
from urllib.parse import unquote

import pytest
from PIL import Image, ImageStat

from lexp.cli.main import dispatch
from support.browser import first_column, plotted, swipe_up
from support.results import write_cell, write_race

GIB, MIB = 2**30, 2**20
REASON = "RuntimeError: the LoRA shapes cannot be multiplied."
PLOT_BOXES = """() => [...document.querySelectorAll('.js-plotly-plot:not([hidden])')].map((plot) =>
    [plot, plot.querySelector('svg')].map((each) => each.getBoundingClientRect().toJSON()))"""


@pytest.fixture
def grid(tmp_path):
    """Quality costs memory, and a cell holds 1 GiB more than its peak. Both `dora` cells fail."""
    for method, loss, size, speed in (("full", 1, 8, 50), ("lora", 1.5, 3, 100), ("qlora", 2, 2, 70)):
        for batch in (1, 16):
            peak = size * GIB + batch * 32 * MIB
            costs = {
                "memory_peak_bytes": peak,
                "memory_reserved_max_bytes": peak + GIB,
                "tokens_per_sec": speed + batch,
            }
            folder = write_cell(tmp_path, method, batch=batch, loss=loss, metrics=costs, record={"notes": ["On LoRA."]})
            folder.write_result(folder.result().model_copy(update={"predicted_bytes": {"weights": peak}}))
    write_cell(tmp_path, "dora", batch=1, status="failed", error=REASON, name="lora")
    write_cell(tmp_path, "dora", batch=16, status="oom", error="No room.")


def names(page):
    return page.locator("#table .row button").evaluate_all("(all) => all.map((button) => button.title)")


def downloaded(page):
    with page.expect_download() as download:
        page.click("#csv")
    return download.value.path().read_bytes().decode("utf-8-sig")


def is_in_view(page, selector):
    box, screen = page.locator(selector).first.bounding_box(), page.viewport_size
    return 0 <= box["x"] <= screen["width"] - box["width"] and 0 <= box["y"] <= screen["height"] - box["height"]


def test_plots_keep_their_height_and_follow_the_width_after_a_sort(grid, open_report):
    page = open_report()
    page.get_by_role("button", name="tokens/s").click()
    for width in (1000, 700, 1200):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function(
            f"() => ({PLOT_BOXES})().every(([frame, drawn]) => Math.abs(frame.width - drawn.width) < 2)"
        )
        boxes = page.evaluate(PLOT_BOXES)
        assert len(boxes) == 6
        assert all(frame["height"] >= drawn["height"] > 200 for frame, drawn in boxes)
        assert boxes[0][1]["bottom"] < page.locator("#table").bounding_box()["y"]
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_filter(grid, tmp_path, open_report):
    page = open_report()
    cell = min(int(folder.name.removeprefix("cell-")) for folder in tmp_path.glob("multirun/*"))
    expected = {
        "lora": "lora lora",
        "QLo": "qlora qlora",
        "status=failed": "dora",
        "-status=ok": "dora dora",
        "method=lora,full batch=1": "full lora",
        "verdict=worse -qlora": "lora lora",
        "lr=2e-5": "full full",
        '"cannot be multiplied"': "dora",
        f"id={cell} batch=1": "full",
        "qlora batch=": "qlora qlora",
        "ora": "",
    }
    for text, methods in expected.items():
        page.fill("#filter", text)
        assert first_column(page) == methods.split(), text
    assert page.inner_text("#no-rows").startswith("No row matches.")
    page.fill("#filter", "colour=red")
    assert "knows no “colour”. It knows batch, " in page.inner_text("#no-rows")
    page.click("#clear")
    assert (page.inner_text("#count"), page.locator("#pareto .point").count()) == ("8 of 8 rows", 6)


def test_the_csv_has_the_rows_shown_in_their_order(tmp_path, open_report, capsys):
    write_race(tmp_path)  # Its table's order is not that of its cells.
    page = open_report()
    capsys.readouterr()
    assert dispatch(["export", "--format", "csv"]) == 0
    exported = capsys.readouterr().out
    assert sorted(downloaded(page).splitlines()) == sorted(exported.splitlines())

    page.fill("#filter", "status=ok")
    for _ in range(2):
        page.get_by_role("button", name="loss after").click()
    rows = list(csv.DictReader(io.StringIO(downloaded(page))))
    finished = [row for row in csv.DictReader(io.StringIO(exported)) if row["status"] == "ok"]
    assert rows == sorted(finished, key=lambda row: -float(row["eval_loss"]))
    assert [row["label"] for row in rows] == names(page)


def test_the_limit_changes_the_headline_as_in_the_terminal_and_marks_the_rows(grid, open_report, capsys):
    page = open_report()
    assert page.inner_text("#answer").startswith("Best quality: method=full")
    assert page.locator(".row", has_text="qlora").first.locator(".held").inner_text() == "3.03 GiB"
    shown = {}
    for limit, best, over in (("4.50", "lora batch=16", 2), ("4.49", "lora batch=1", 3), ("2.50", None, 6)):
        page.fill("#limit", limit)
        headline = f"Best quality within {float(limit)} GiB: method={best}," if best else "Nothing fits within 2.5 GiB."
        assert page.inner_text("#answer").startswith(headline)
        assert page.locator("tbody.over", has_text="over limit").count() == over
        assert page.locator(".tag.recommended").count() == bool(best)
        shown[limit] = page.locator("#headline p, #headline pre").all_inner_texts()
    assert "The nearest is method=qlora batch=1, with a held-out loss of 2.0000 in 3.03 GiB held." in shown["2.50"][0]

    page.select_option("#unit", "MiB")
    page.fill("#limit", "3200")
    page.fill("#filter", "fits=yes")
    assert (names(page), page.input_value("#x")) == (["method=qlora batch=1"], "memory_reserved_max_bytes")
    assert plotted(page, "pareto", "plot.layout.shapes[0].x0") == 3200
    for limit, lines in shown.items():
        capsys.readouterr()
        assert dispatch(["report", "--memory-limit", f"{limit}GiB"]) == 0
        said = [line.strip() for line in capsys.readouterr().out.splitlines()]
        assert all(line.replace(f"within {float(limit)} ", f"within {limit} ") in said for line in lines)


def test_back_and_a_reload_bring_back_the_controls_and_what_they_show(grid, open_report):
    def seen():
        controls = [page.input_value(f"#{name}") for name in ("filter", "limit", "x", "heat")]
        axis = plotted(page, "pareto", "[plot.layout.xaxis.title.text, plot.layout.xaxis.type]")
        return controls, page.is_checked("#log"), names(page), axis, page.inner_text("#answer")

    page = open_report("--memory-limit 12GiB")
    page.fill("#filter", "-full status=ok")
    page.fill("#limit", "4")
    page.select_option("#x", "tokens_per_sec")
    page.select_option("#heat", "tokens_per_sec")
    page.check("#log")
    page.get_by_role("button", name="tokens/s").click()
    before = seen()
    assert before[2:4] == (
        ["method=lora batch=16", "method=lora batch=1", "method=qlora batch=16", "method=qlora batch=1"],
        ["tokens/s, higher is better", "log"],
    )
    page.goto("data:text/html,elsewhere")
    page.go_back()
    assert seen() == before
    page.reload()
    assert seen() == before
    page.goto(page.url.partition("#")[0] + "#x=unknown&sort=-unknown&unit=constructor&limit=lots")
    page.wait_for_selector("#count:has-text('8 of 8')")
    assert (page.input_value("#x"), page.input_value("#limit")) == ("memory_peak_bytes", "")


@pytest.mark.parametrize("screen", ["desktop", "phone"])
def test_failures_are_at_the_top_and_their_reasons_in_view(grid, open_report, screen):
    page = open_report(screen=screen)
    assert page.inner_text("#failures").startswith("2 of 8 cells did not finish (1 failed, 1 ran out of memory).")
    assert is_in_view(page, "#failures")
    page.click("#show-failures")
    assert names(page) == ["method=dora batch=1", "method=dora batch=16"]
    assert page.locator(".reason").first.inner_text().startswith(REASON)
    assert is_in_view(page, ".reason .pinned")
    page.fill("#filter", "")
    page.locator(".reason").first.scroll_into_view_if_needed()
    page.evaluate("document.getElementById('table').parentNode.scrollLeft = 10000")
    assert is_in_view(page, ".reason .pinned")


def test_a_row_leads_to_its_folder_its_id_and_its_command(project, open_report):
    said = project.succeed("-m model=tiny steps=2 data.eval_size=4 method=full seed=0,1 'name=a #1?'").out
    cell = project.cell("seed=1")
    page = open_report()
    for file in ("report.html", re.search(r"The report is (.*)", said)[1]):
        page.goto((project.path / file).as_uri())
        page.locator("#pareto .point").click(force=True)
        facts = page.locator(".details dl", has_text="seed 1")
        folder, show, command = facts.locator("pre").all_inner_texts()
        assert project.path / folder == cell.path
        assert unquote(facts.locator("a").evaluate("(link) => link.href")) == f"file://{cell.path}/"
        assert show.endswith(f"lexp show {cell.result['cell']}")

    facts.get_by_role("button", name="Copy").last.click()
    page.focus("#filter")
    page.keyboard.press("ControlOrMeta+V")
    assert page.input_value("#filter") == command
    words = shlex.split(command)
    again = project.succeed(shlex.join(words[words.index("lexp") + 1 :]))
    assert (again.err.count("skipped"), len(project.cells())) == (1, 2)
    assert f"Results are in {folder}\n" in again.out


def test_the_page_works_in_a_sandboxed_frame_as_mlflow_shows_it(grid, tmp_path, open_report):
    page = open_report()
    (tmp_path / "host.html").write_text("<iframe sandbox='allow-scripts' width='1100' height='700'></iframe>")
    page.goto((tmp_path / "host.html").as_uri())
    show = "(frame, text) => { frame.src = URL.createObjectURL(new Blob([text], { type: 'text/html' })); }"
    page.locator("iframe").evaluate(show, (tmp_path / "report.html").read_text())
    frame = page.frame_locator("iframe")
    frame.locator("#count", has_text="8 of 8").wait_for()
    frame.locator("#filter").fill("qlora")
    frame.locator(".row button").first.click()
    assert (frame.locator("#count").inner_text(), frame.locator(".details a").count()) == ("2 of 8 rows", 0)


def test_a_finger_on_any_plot_scrolls_the_page_and_a_tap_names_a_point(grid, open_report):
    page = open_report(screen="phone")
    page.locator("#pareto").scroll_into_view_if_needed()
    point = page.locator("#pareto .point").first.bounding_box()
    page.touchscreen.tap(point["x"] + point["width"] / 2, point["y"] + point["height"] / 2)
    assert "method=full" in page.locator("#pareto .hovertext").text_content()
    for selector in ("#pareto", "#table", "#split", "#heatmap", "[data-curve=loss]"):
        page.locator(selector).evaluate("(plot) => plot.scrollIntoView({ block: 'center' })")
        box, start = page.locator(selector).bounding_box(), page.evaluate("scrollY")
        swipe_up(page, 200, box["y"] + box["height"] / 2)
        page.wait_for_function("(start) => scrollY > start + 100", arg=start)


def test_a_phone_shows_the_main_figures_and_labels_leave_the_plots_room(tmp_path, open_report):
    for number in range(35):
        size, method = (number + 1) * GIB, ("lora", "full", "ia3", "dora", "vera")[number % 5]
        costs = {"memory_peak_bytes": size, "memory_reserved_max_bytes": size}
        settings = {"label": f"a long name for the setting of number {number}", "warmup": number}
        record = {"predicted_bytes": {"weights": size}}
        write_cell(tmp_path, method, loss=3 - number / 20, metrics=costs, record=record, **settings)
    page = open_report(screen="phone")
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    for plot in ("#pareto", "#split", "[data-curve=loss]"):
        assert page.locator(f"{plot} .nsewdrag").bounding_box()["width"] > 280
    labels = [label.bounding_box() for label in page.locator("#pareto .textpoint text").all()]
    assert 1 <= len(labels) <= 3
    assert all(0 <= label["x"] <= 390 - label["width"] for label in labels)
    for a, b in combinations(labels, 2):
        assert abs(a["x"] - b["x"]) >= a["width"] or abs(a["y"] - b["y"]) >= a["height"]
    bars = [bar.bounding_box() for bar in page.locator("#split .annotation-text").all()]
    assert all(above["y"] + above["height"] < below["y"] for above, below in pairwise(bars))

    page.locator(".row").first.scroll_into_view_if_needed()
    assert is_in_view(page, ".row .held")
    assert page.locator(".row:visible").count() == 30
    page.click("#all-rows")
    assert page.locator(".row:visible").count() == 35


def test_the_page_and_its_plots_follow_the_systems_theme(grid, open_report):
    def brightness(selector):
        picture = Image.open(io.BytesIO(page.locator(selector).screenshot())).convert("L")
        return ImageStat.Stat(picture).median[0], picture.getextrema()

    page = open_report()
    assert brightness("#pareto")[0] > 240
    page.emulate_media(color_scheme="dark")
    page.wait_for_function("() => document.getElementById('pareto').layout.paper_bgcolor !== '#fff'")
    for part in ("header", "#pareto", "#table", "#split", "[data-curve=loss]"):
        background, (_, text) = brightness(part)
        assert background < 50 < 180 < text
