"""A plan, beside what the same cells measure."""

import pytest

from lexp.plan.forecast import PARTS

EXPERIMENT = """
    model: tiny
    model.architecture: {num_hidden_layers: 9, vocab_size: 3000}
    steps: 3
    data: {train_size: 12, eval_size: 2}
    cells:
      - {method: lora, batch: 2}
      - {method: qlora, memory: lean}
      - {method: lora, quantize: int8, fast: false}
      - {method: full, batch: 1, memory: recompute}
      - {method: full, optimizer: adamw8bit, precision: bf16_mixed}
      - {method: prompt_tuning, batch: 3}
      - {method: lora, method.args.layers_to_transform: [0, 1, 8], lora.targets: [q_proj, up_proj]}
"""


def test_counts_flops_and_peaks_are_those_that_the_cells_measure(project):
    project.write("conf/experiment/mix.yaml", EXPERIMENT)
    rows = project.plan("experiment=mix")
    assert not list(project.path.glob("multirun/*"))
    project.succeed("experiment=mix")
    assert len(rows) == len(project.cells()) == 7

    for row in rows:
        (cell,) = [cell for cell in project.cells() if cell.result["overrides"] == row["overrides"]]
        measured, tokens = cell.metrics, sum(cell.series("tokens"))
        assert row["memory_peak_bytes"] == pytest.approx(measured["memory_peak_bytes"], rel=0.02), row["overrides"]
        assert (row["trainable_params"], row["total_params"]) == (
            measured["trainable_params"],
            measured["total_params"],
        )
        assert (row["tokens"], row["steps"]) == (tokens, 3)
        assert row["flops_per_token"] == pytest.approx(measured["total_flops"] / tokens, rel=1e-6)
        at_peak = measured["model_tflops"] / measured["mfu"] * 1e12 / row["flops_per_token"]
        assert row["ideal_tokens_per_sec"] == pytest.approx(at_peak, rel=0.3)  # A CPU's peak is measured.
        assert row["fits"] is True

        assert measured["memory_predicted_bytes"] == row["memory_peak_bytes"]
        assert cell.result["predicted_bytes"] == {part: row[f"memory_{part}_bytes"] for part in PARTS}
        logged = project.mlflow().get_run(cell.result["mlflow_run_id"]).data.metrics
        assert logged["memory_predicted_bytes"] == sum(logged[f"predicted/{part}_bytes"] for part in PARTS)

    for row in project.plan("experiment=mix"):
        (cell,) = [cell for cell in project.cells() if cell.result["overrides"] == row["overrides"]]
        assert row["likely_time_sec"] == pytest.approx(
            cell.metrics["total_flops"] / cell.metrics["model_tflops"] / 1e12, rel=0.6
        )


def test_the_worst_micro_batch_decides_and_not_the_mean(project):
    lines = ['{"prompt": "a", "completion": "b"}'] * 39 + [f'{{"prompt": "a", "completion": "{"b" * 900}"}}']
    project.write("rows.jsonl", "\n".join(lines))
    project.write("held.jsonl", '{"prompt": "c", "completion": "d"}')
    common = "model=tiny data.path=rows.jsonl data.eval_path=held.jsonl data.shuffle=false"
    packed, padded = project.plan(f"-m {common} fast=true,false")
    (early,) = project.plan(f"{common} steps=9")
    assert packed["worst_micro_batch"] == padded["worst_micro_batch"] == [3, 3, 3, 902]
    assert early["worst_micro_batch"] == [3, 3, 3, 3]
    assert padded["memory_activations_bytes"] > 3.5 * packed["memory_activations_bytes"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_layouts_on_two_ranks(project):
    project.write(
        "conf/experiment/layouts.yaml",
        """
        model: tiny
        model.architecture: {num_hidden_layers: 6, hidden_size: 128, intermediate_size: 384, vocab_size: 2048}
        data: synthetic
        seq_len: 64
        method: full
        devices: 2
        batch: 1
        steps: 2
        cells: [{strategy: ddp}, {strategy: fsdp}, {tp: 2}, {pp: 2}, {strategy: deepspeed_z1}]
        """,
    )
    project.succeed("experiment=layouts")
    for cell in project.cells():
        spec, measured = cell.result["spec"], cell.metrics
        is_traced = spec["pp"] == 1 and spec["strategy"]["engine"] != "deepspeed"
        expected = pytest.approx(measured["memory_peak_bytes"], rel=0.02 if is_traced else 0.1)
        assert measured["memory_predicted_bytes"] == expected, cell.result["overrides"]
