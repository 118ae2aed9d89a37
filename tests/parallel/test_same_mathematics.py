"""Every layout trains as one process does. tests/train/test_fairness.py holds that to a loop of stock parts."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from lexp.results.corrections import why_step_is_outdated
from lexp.results.record import Result
from support.layouts import DDP, FSDP, PP, TP, TP_PP, Z1, Z2, Z3, assert_same_training, sweep_layouts, weights_of
from support.models import tiny_model

COMBINED = {
    "full": [TP_PP, "devices=4 tp=2 strategy=fsdp", "devices=4 pp=2", "devices=4 pp=2 strategy=fsdp"],
    "lora": [TP_PP, "devices=4 tp=2", "devices=4 tp=2 strategy=fsdp", "devices=4 pp=2 strategy=fsdp"],
}


def compare(project, layouts, settings, tolerance=1e-4):
    reference, *cells = sweep_layouts(project, ["", *layouts], settings)
    for cell in cells:
        assert_same_training(cell, reference, tolerance)
    return reference, cells


def stock_loss(project, model, folder):
    tokenizer, total, count = AutoTokenizer.from_pretrained(folder), 0.0, 0
    for row in map(json.loads, (project.path / "held_out.jsonl").read_text().splitlines()):
        prompt, whole = tokenizer(row["prompt"]).input_ids, tokenizer(row["prompt"] + row["completion"]).input_ids
        tokens = torch.tensor([[*whole, tokenizer.eos_token_id]])
        labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < len(prompt), -100)
        trained = tokens.shape[1] - len(prompt)
        total, count = total + model(tokens, labels=labels).loss.item() * trained, count + trained
    return total / count


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.sampled(1)
def test_every_strategy_and_their_combinations(project, method):
    reference, cells = compare(project, [DDP, FSDP, Z1, Z2, Z3, TP, PP, *COMBINED[method]], f"method={method}")
    assert reference.series("samples") == [8, 8, 1, 8]
    assert min(reference.series("grad_norm")) > reference.result["spec"]["clip"]

    assert len(project.runs()) == 1 + len(cells)
    loader = AutoModelForCausalLM if method == "full" else AutoPeftModelForCausalLM
    for cell in cells:
        assert not [note for note in cell.result["notes"] if "this model" in note.lower()], "the fast path is on"
        ranks, metrics = cell.result["ranks"], cell.metrics
        assert len(ranks) == cell.result["spec"]["devices"]
        assert metrics["tokens_per_sec_per_device"] == pytest.approx(metrics["tokens_per_sec"] / len(ranks))
        for name in ("memory_peak_bytes", "memory_reserved_max_bytes"):
            assert metrics[name] == max(rank[name] for rank in ranks)
        logged = project.mlflow().get_run(cell.result["mlflow_run_id"]).data.metrics
        assert logged["rank/1/memory_peak_bytes"] == ranks[1]["memory_peak_bytes"]
        saved = cell.path / "weights"
        assert stock_loss(project, loader.from_pretrained(saved), saved) == pytest.approx(
            metrics["eval_loss"], abs=1e-4
        )


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("method", ["full", "lora"])
def test_every_strategy_on_gpus(project, method):
    compare(project, [DDP, FSDP, Z1, Z2, Z3, TP, PP], f"method={method} hardware=auto", tolerance=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("method", ["full", "lora"])
def test_data_tensor_and_pipeline_parallel_together(project, method):
    layouts = [f"devices=8 tp=2 pp=2 strategy={strategy}" for strategy in ("ddp", "fsdp")]
    _, cells = compare(project, layouts, f"method={method}")
    assert [len(cell.result["ranks"]) for cell in cells] == [8, 8]


@pytest.mark.sampled(1)
@pytest.mark.parametrize("layouts", [[FSDP], [Z3, TP, PP]])
def test_a_frozen_part_of_an_adapter_is_saved(project, layouts):
    compare(project, layouts, "lora.init=mica")


def test_an_adapter_that_casts_its_own_weights_learns_under_fsdp(project):
    alone, sharded = sweep_layouts(project, ["", FSDP], "method=miss_bat precision=bf16_mixed lr=0.05")
    gain = alone.metrics["eval_loss_before"] - alone.metrics["eval_loss"]
    assert sharded.metrics["eval_loss"] == pytest.approx(alone.metrics["eval_loss"], abs=gain / 10)
    earlier = Result.model_validate(sharded.result | {"revision": 2})
    assert "MiSS" in why_step_is_outdated(earlier)


@pytest.mark.exhaustive
def test_qlora(project):
    compare(project, [DDP, FSDP, Z2, Z3, PP], "method=qlora")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"attention_bias": True, "tie_word_embeddings": False}),
        ("mistral", {"sliding_window": 9}),
    ],
)
@pytest.mark.sampled(1)
def test_a_pretrained_model_of_each_family_splits(project, family, changes):
    (start,) = sweep_layouts(project, [""], "method=full steps=1")
    model = tiny_model(family, vocab_size=259, num_hidden_layers=3, **changes)
    with torch.no_grad():
        for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
            vector += 0.1 * torch.randn_like(vector)
    model.save_pretrained("base")
    AutoTokenizer.from_pretrained(start.path / "weights").save_pretrained("base")
    (start.path / "result.json").unlink()
    compare(project, [TP_PP], "method=full model.id=base")


def test_a_deep_pipeline(project):
    compare(project, ["devices=4 pp=4"], "method=full model.architecture.num_hidden_layers=5")


@pytest.mark.exhaustive
def test_the_plain_path_and_the_memory_options(project):
    layouts = [
        f"{TP_PP} fast=false",
        f"{TP_PP} memory=recompute memory.offload=activations",
        f"{TP} memory=lean",
        f"{FSDP} memory=recompute strategy.shard_gradients=true",
        f"{FSDP} strategy.reshard=false",
        f"{DDP} memory.offload=optimizer",
        f"{Z2} memory.offload=optimizer",
        f"{Z3} memory=offload",
    ]
    compare(project, layouts, "method=full")


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.sampled(1)
def test_mixed_precision_differs_only_by_rounding(project, method):
    _, cells = compare(project, [FSDP, Z2, Z3, TP_PP], f"method={method} precision=bf16_mixed", tolerance=0.05)
    assert {weight.dtype for cell in cells for weight in weights_of(cell).values()} == {torch.float32}


def test_loss_scaling(project):
    compare(project, [DDP, FSDP], "method=full precision=fp16_mixed", tolerance=0.02)


@pytest.mark.parametrize(("method", "layouts"), [("prompt_tuning", [DDP, FSDP]), ("adalora", [DDP]), ("dora", [Z3])])
@pytest.mark.exhaustive
def test_methods_with_ways_of_their_own(project, method, layouts):
    compare(project, layouts, f"method={method} lr=0.02")


@pytest.mark.exhaustive
def test_every_question_is_answered_once_and_alike(project):
    asked = "scorer=exact_match generation.batch=2 generation.max_new_tokens=6 data.forgetting_path=text.txt seq_len=64"
    project.write("text.txt", "Words that have nothing to do with it. " * 4)
    reference, *cells = sweep_layouts(project, ["", DDP, FSDP, Z3, TP_PP], f"method=full lr=0.01 {asked}")
    expected = reference.lines("predictions.jsonl")
    assert len(expected) == 5
    assert len({row["prediction"] for row in expected}) > 2
    for cell in cells:
        assert cell.lines("predictions.jsonl") == expected, cell.result["spec"]["label"]
        assert cell.metrics["forgetting"] == pytest.approx(reference.metrics["forgetting"], abs=1e-4)


def test_the_untrained_model_is_scored_in_the_cells_own_layout(project):
    (cell,) = sweep_layouts(project, [PP], "method=lora seed=7 scorer=exact_match generation.max_new_tokens=3")
    scored = json.loads((cell.path / "baseline.json").read_text())["held_out"]
    assert sum(scored["losses"]) / sum(scored["tokens"]) == pytest.approx(cell.metrics["eval_loss_before"], abs=1e-5)
