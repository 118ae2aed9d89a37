"""The real command on a simulated accelerator, which raises when an operation mixes devices."""

import json
import os
from unittest.mock import patch

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from lexp.cli.conf_folders import ConfFolders
from lexp.models.quantize import keep_trainable
from lexp.runtime.workers import Workers
from support import simulated
from support.faults import fault
from support.pictures import ENCODER, write_folder
from support.simulated import KIND
from support.vlms import write_chats, write_vlm

pytestmark = pytest.mark.skipif(not simulated.IS_POSSIBLE, reason="needs a later torch")

# Weights large enough that attention is far from uniform, and a mistake in it shows.
TINY = "model=tiny model.architecture.initializer_range=0.15 data.eval_size=4 global_batch=4 steps=3 lr=3e-3"
SHORT = "steps=2 global_batch=2 batch=2"
ROWS = [{"prompt": f"Say {n}:", "completion": " ha" * n} for n in range(1, 5)]
SHORT_LINK = """
    from lightning.pytorch import Callback
    from lexp.ops.offload import copier

    class ShortLink(Callback):
        def __init__(self):
            copier.IN_FLIGHT_BYTES = 100_000  # Or the whole of so small a model would be in flight.
"""


@pytest.fixture(scope="module")
def workers(isolated_environment):
    """A fork server whose workers have the device."""
    with Workers() as own:
        with patch.dict(os.environ, simulated.environment()):
            own.warm_up()
            assert [device.kind for device in own.machine.devices] == [KIND, "cpu"]
        yield own


def assert_same_training(cell, reference, tolerance=1e-4):
    """`cell` ran on the device, and fell back from nothing that the reference kept."""
    assert (cell.result["status"], cell.result["environment"]["device"]) == ("ok", simulated.NAME)
    assert cell.metrics["memory_peak_bytes"] > 0
    assert set(cell.result["notes"]) <= set(reference.result["notes"])
    assert cell.series("loss") == pytest.approx(reference.series("loss"), rel=tolerance)
    assert cell.series("grad_norm") == pytest.approx(reference.series("grad_norm"), rel=10 * tolerance)
    for key in ("eval_loss_before", "eval_loss"):
        assert cell.metrics[key] == pytest.approx(reference.metrics[key], rel=tolerance)


def on_both(project, settings, tolerance=1e-4):
    project.succeed(f"-m {TINY} {SHORT} hardware=auto,cpu precision=fp32 {settings}")
    cells = project.cell("hardware=auto"), project.cell("hardware=cpu")
    assert_same_training(*cells, tolerance)
    return cells


def test_the_main_sweep_gives_the_cpus_losses_and_saves_what_a_cpu_reloads(project):
    project.write("rows.jsonl", "\n".join(map(json.dumps, ROWS)))
    sweep = f"-m {TINY} data.path=rows.jsonl data.eval_path=rows.jsonl precision=fp32 method=lora,qlora,full"
    project.succeed(f"{sweep} batch=2,4")
    project.succeed(f"{sweep} hardware=cpu output_dir=cpu")
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    for method, options in (("lora", {}), ("qlora", {"quantization_config": nf4}), ("full", None)):
        for batch in (2, 4):
            cell = project.cell(f"method={method}", f"batch={batch}")
            assert_same_training(cell, project.cell(f"method={method}", output_dir="cpu"))
        assert stock_loss(cell.path / "weights", options) == pytest.approx(cell.metrics["eval_loss"], rel=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        "task=kto method=full",
        "task=dpo method=lora memory.offload=activations",
        "task=ipo method=qlora",
        "task=simpo fast=false",
        "task=orpo task.args.nll_over=sequence",
    ],
)
@pytest.mark.sampled(1)
def test_pairs_give_the_cpus_losses(project, settings):
    pairs = [{"prompt": f"Say {n}:", "chosen": " ha" * n, "rejected": " ho" * (n % 3 + 1)} for n in range(1, 9)]
    project.write("pairs.jsonl", "\n".join(map(json.dumps, pairs)))
    on_both(project, f"data.path=pairs.jsonl {settings}")


def stock_loss(weights, base_options):
    if base_options is None:
        model = AutoModelForCausalLM.from_pretrained(weights)
    else:
        base = json.loads((weights / "adapter_config.json").read_text())["base_model_name_or_path"]
        keep_trainable(model := AutoModelForCausalLM.from_pretrained(base, **base_options))
        model = PeftModel.from_pretrained(model, weights)
    tokenizer = AutoTokenizer.from_pretrained(weights)
    texts = [row["prompt"] + row["completion"] + tokenizer.eos_token for row in ROWS]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    labels[:, : len("Say 1:")] = -100
    return model.eval()(**batch, labels=labels).loss.item()


@pytest.mark.parametrize(
    "settings",
    [
        "method=lora",
        "method=full memory.offload=[master,optimizer,gradients]",
        "method=full precision=fp16_mixed keep_best=true eval_every=2",
        "method=qlora",
        "method=full precision=bf16 optimizer=adamw_bf16",
        "method=lora memory=offload",
        "method=adalora",
    ],
)
@pytest.mark.sampled(2)
def test_killed_and_resumed_as_if_unbroken(project, settings):
    """Dropout draws from the device's own generator."""
    dropout = "lora.dropout=0.2 model.config.attention_dropout=0.2"
    command = f"{TINY} steps=4 batch=2 {dropout} {settings} checkpoint_every=2 {fault('kill', at=3, armed_by='armed')}"
    project.with_faults().write("armed", "")
    assert project.lexp(command).status == 1
    project.succeed(command)
    project.succeed(f"{command} output_dir=unbroken")
    assert "Resuming after step 2" in (project.cell().path / "cell.log").read_text()
    assert_same_training(project.cell(), project.cell(output_dir="unbroken"), tolerance=0)


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.sampled(1)
def test_each_offload_changes_no_loss(project, method):
    kinds = ("activations", "optimizer", "master", "gradients", "weights")
    project.write("short.py", SHORT_LINK)
    command = f"{TINY} method={method} batch=2 steps=2 callbacks.short._target_=short.ShortLink"
    project.succeed(f"{command} output_dir=resident")
    project.succeed(f"-m {command} memory.offload={','.join(kinds)}")
    project.succeed(f"{command} memory=offload")
    resident = project.cell(output_dir="resident")
    assert len(project.cells()) == len(kinds) + 1
    for cell in project.cells():
        assert cell.series("loss") == pytest.approx(resident.series("loss"), rel=1e-6), cell.result["overrides"]
        assert cell.metrics["eval_loss"] == pytest.approx(resident.metrics["eval_loss"], rel=1e-6)
    for cell in project.cells() if method == "full" else [project.cell("memory=offload")]:
        assert cell.metrics["memory_peak_bytes"] < resident.metrics["memory_peak_bytes"], cell.result["overrides"]


@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
@pytest.mark.sampled(1)
def test_mixed_precision_stays_near_fp32(project, method):
    project.succeed(f"-m {TINY} method={method} precision=auto,fp16_mixed")
    project.succeed(f"{TINY} method={method} hardware=cpu")
    assert project.cell("precision=auto").result["spec"]["precision"]["name"] == "bf16_mixed"
    tolerance = 1e-2 if method == "qlora" else 5e-3  # Weights that are rounded first fall into other 4-bit codes.
    for precision in ("auto", "fp16_mixed"):
        assert_same_training(project.cell(f"precision={precision}"), project.cell("hardware=cpu"), tolerance)


@pytest.mark.parametrize(
    "settings",
    [
        "method=lora",
        "method=prefix_tuning",
        "method=prompt_tuning",
        "memory=offload memory.offload=[activations,optimizer,gradients,weights]",
    ],
)
@pytest.mark.sampled(1)
def test_generation_gives_the_cpus_answers(project, settings):
    cell, reference = on_both(project, f"{settings} scorer=exact_match eval_every=1 generation.max_new_tokens=3")
    answers = cell.lines("predictions.jsonl")
    assert len(answers) == 4
    assert answers == reference.lines("predictions.jsonl")


@pytest.mark.exhaustive
@pytest.mark.parametrize("setting", ["fast=false", "memory=recompute", "memory=lean"])
def test_each_memory_option_gives_the_cpus_losses(project, setting):
    on_both(project, setting)


@pytest.mark.exhaustive
def test_an_int8_base_scores_as_on_the_cpu_and_trains_nearly_so(project):
    """On a CPU, bitsandbytes rounds activations to int8 only in evaluation."""
    cell, reference = on_both(project, "quantize=int8", tolerance=2e-3)
    assert cell.metrics["eval_loss_before"] == pytest.approx(reference.metrics["eval_loss_before"], rel=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("init", ["pissa", "olora", "eva"])
def test_each_initialisation_gives_the_cpus_losses(project, init):
    on_both(project, f"method.args.init_lora_weights={init}")


@pytest.mark.exhaustive
@pytest.mark.parametrize("init", ["corda", "lora_ga", "loftq quantize=nf4"])
def test_calibration_whole_modules_and_new_tokens_give_the_cpus_losses(project, init):
    on_both(project, f"lora.init={init} data.train_size=8 lora.also_train=all-norms 'model.new_tokens=[\" + \"]'")


@pytest.mark.exhaustive
def test_every_method_gives_the_cpus_losses(project):
    need_sparse_kernels, draw_on_the_device = ("frod", "shira"), ("adamss", "adaption_prompt", "pvera")
    left_out = ("lora", "qlora", "full", "peft", *need_sparse_kernels)
    methods = [name for name in ConfFolders().options("method") if name not in left_out]
    project.succeed(f"-m {TINY} {SHORT} hardware=auto,cpu precision=fp32 method={','.join(methods)}")
    for method in methods:
        cell, reference = (project.cell(f"method={method}", f"hardware={kind}") for kind in ("auto", "cpu"))
        if method in draw_on_the_device:  # Their first loss does not depend on what they draw.
            assert cell.series("loss")[0] == pytest.approx(reference.series("loss")[0], rel=1e-4)
            assert cell.metrics["eval_loss"] == pytest.approx(reference.metrics["eval_loss"], rel=2e-3)
        else:
            assert_same_training(cell, reference)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_vision_language_model_gives_the_cpus_losses_and_answers(project, family):
    write_vlm(family, project.path / "model")
    write_chats(project.path / "chats", copies=2)
    settings = f"model.id=model data.path=chats/chats.jsonl data.eval_size=4 vision.train=all {SHORT} precision=fp32"
    project.succeed(f"-m {settings} hardware=auto,cpu scorer=exact_match generation.max_new_tokens=3")
    cell, reference = project.cell("hardware=auto"), project.cell("hardware=cpu")
    assert_same_training(cell, reference)
    assert cell.lines("predictions.jsonl") == reference.lines("predictions.jsonl")


@pytest.mark.exhaustive
def test_images_give_the_cpus_losses_and_captions(project):
    write_folder(project.path / "images", rows=8)
    settings = f"{ENCODER} data.path=images scorer=exact_match generation.max_new_tokens=4"
    cell, reference = on_both(project, settings)
    assert cell.lines("predictions.jsonl") == reference.lines("predictions.jsonl")
    assert cell.metrics["eval_loss_shuffled"] == pytest.approx(reference.metrics["eval_loss_shuffled"], rel=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["muon", "adafactor", "lion", "schedule_free", "galore"])
def test_an_optimizer_resumes_on_the_device(project, name):
    settings = f"method=full optimizer={name} steps=3 warmup=0 eval_every=1 checkpoint_every=1"
    settings += f" {fault('error', at=2, armed_by='armed')}"
    project.with_faults().write("armed", "")
    assert project.lexp(f"{TINY} {SHORT} hardware=auto precision=fp32 {settings}").status == 1
    project.succeed(f"-m {TINY} {SHORT} hardware=auto,cpu precision=fp32 {settings}")
    assert_same_training(project.cell("hardware=auto"), project.cell("hardware=cpu"), tolerance=1e-3)
