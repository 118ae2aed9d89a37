import csv
import io

import pytest

from lexp.report.page import render_page
from lexp.report.render import as_csv, as_markdown
from lexp.sweep.stored_runs import load_comparison
from support.results import write_cell

FSDP = {"name": "fsdp", "engine": "fsdp"}


def test_efficiency_is_against_the_same_training_on_the_fewest_devices(tmp_path):
    for method, speed, layout in [
        ("lora", 100, {}),
        ("lora", 80, {"strategy": FSDP}),
        ("lora", 180, {"devices": 2, "global_batch": 8}),
        ("lora", 480, {"devices": 4, "nodes": 2, "strategy": FSDP}),
        ("lora", 150, {"devices": 2, "batch": 1}),
        ("full", 50, {"devices": 2}),
    ]:
        write_cell(tmp_path, method, metrics={"tokens_per_sec": speed}, **layout)
    comparison = load_comparison([tmp_path])
    found = [row["scaling_efficiency"] for row in csv.DictReader(io.StringIO(as_csv(comparison)))]
    assert [float(text) if text else None for text in found] == pytest.approx([None, None, 0.9, 0.75, None, None])
    assert "75.0%" in as_markdown(comparison)
    assert "scaling efficiency" in render_page(comparison)


def test_a_sweep_on_one_device_has_no_such_columns(tmp_path):
    write_cell(tmp_path)
    assert not {"scaling_efficiency", "tokens_per_sec_per_device"} & {*load_comparison([tmp_path]).metrics}
