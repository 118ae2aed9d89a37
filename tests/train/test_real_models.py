import pytest

pytestmark = pytest.mark.hub


@pytest.mark.exhaustive
def test_the_default_model_learns_with_each_method_and_memory_is_ordered(project):
    project.succeed("-m method=lora,qlora,full steps=2 warmup=0 data.eval_size=4 precision=fp32")
    qlora, lora, full = (project.cell(f"method={method}") for method in ("qlora", "lora", "full"))
    for cell in (qlora, lora, full):
        assert cell.metrics["eval_loss"] < cell.metrics["eval_loss_before"] - 0.05
        assert cell.metrics["total_params"] - cell.metrics["trainable_params"] in (0, 134_515_008)
        assert 0 < cell.metrics["mfu"] < 1
        assert cell.result["notes"] == []
        assert len(cell.result["environment"]["model_revision"]) == 40
    assert lora.metrics["trainable_params"] == qlora.metrics["trainable_params"] == 4_884_480
    assert qlora.metrics["memory_peak_bytes"] < lora.metrics["memory_peak_bytes"] < full.metrics["memory_peak_bytes"]
    assert full.metrics["memory_peak_bytes"] > 16 * 134_515_008
    assert lora.result["spec"]["lr"] > full.result["spec"]["lr"]


@pytest.mark.exhaustive
def test_gsm8k_trains_and_loras_memory_grows_with_the_batch(project, public_data):
    data = f"data.path={public_data}/gsm8k/train.jsonl data.eval_size=8"
    project.succeed(f"-m model.id=EleutherAI/pythia-14m {data} steps=6 batch=1,2,4")
    cells = [project.cell(f"batch={batch}").metrics for batch in (1, 2, 4)]
    assert cells[0]["memory_peak_bytes"] < cells[1]["memory_peak_bytes"] < cells[2]["memory_peak_bytes"]
    assert all(cell["eval_loss"] < cell["eval_loss_before"] for cell in cells)


@pytest.mark.exhaustive
def test_an_int8_base_with_outliers_keeps_the_fast_path_and_is_predicted(project):
    project.succeed("quantize=int8 steps=1 data.eval_size=1 save_weights=false")
    (cell,) = project.cells()
    assert cell.result["notes"] == []
    assert cell.metrics["memory_predicted_bytes"] == pytest.approx(cell.metrics["memory_peak_bytes"], rel=0.02)
