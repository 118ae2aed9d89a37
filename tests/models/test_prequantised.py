"""A checkpoint that is stored quantised trains as it is stored, or is refused with the cause."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BitsAndBytesConfig

from lexp.models.quantize import import_bitsandbytes
from lexp.models.tokenizer import byte_tokenizer
from support.checkpoints import Trained, job_on, refusal, save_checkpoint, stock_model

BITS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

pytestmark = pytest.mark.filterwarnings("ignore")


def quantised(folder, bits, **options):
    import_bitsandbytes()
    save_checkpoint(folder / "plain", "llama")
    model = stock_model(folder / "plain", quantization_config=BitsAndBytesConfig(**BITS[bits], **options))
    model.save_pretrained(folder / bits)
    byte_tokenizer().save_pretrained(folder / bits)
    return folder / bits


def state_format(folder, **stated):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": stated}))


def in_mxfp4(folder):
    """Random experts, packed as gpt-oss's are. Returns the model that they stand for."""
    model, weights = save_checkpoint(folder, "gpt_oss"), load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
        exponents = torch.randint(-6, -3, codes.shape[:-1])
        weights[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        weights[f"{name}_scales"] = (exponents + 127).to(torch.uint8)
        model.get_parameter(name).data = (E2M1[codes.long()] * 2.0 ** exponents[..., None]).flatten(2).mT.contiguous()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    state_format(folder, quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn", "lm_head"])
    return model


def in_fp8(folder):
    model, weights = save_checkpoint(folder, "llama"), load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        scales = 2.0 ** torch.randint(-8, -4, [side // 32 for side in weights[name].shape])
        each = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)
        weights[name], weights[f"{name}_scale_inv"] = (weights[name] / each).to(torch.float8_e4m3fn), scales
        model.get_parameter(name).data = weights[name].float() * each
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    state_format(folder, quant_method="fp8", activation_scheme="dynamic", weight_block_size=[32, 32])
    return model


@pytest.mark.parametrize("bits", BITS)
def test_an_adapter_trains_on_the_stored_weights_and_merges(tmp_path, bits):
    cell = Trained(quantised(tmp_path, bits), "method=lora", tmp_path / "cell")
    assert cell.job.spec.quantization == bits
    assert f"stays in {bits}" in cell.notes
    # int8 also rounds each batch's activations.
    reported = pytest.approx(cell.loss, abs=5e-3 if bits == "int8" else 1e-5)
    assert cell.loss_of(cell.reloaded()) == reported
    assert cell.loss_of(cell.merged()) == reported


def test_the_precision_is_the_cells_and_not_the_checkpoints(tmp_path):
    base = quantised(tmp_path, "nf4", bnb_4bit_compute_dtype="bfloat16")
    cell = Trained(base, "method=lora", tmp_path / "cell")
    assert cell.loss_of(stock_model(base).dequantize(torch.float32)) == pytest.approx(
        cell.metrics["eval_loss_before"], abs=1e-5
    )


@pytest.mark.parametrize(
    ("stated", "settings", "cause"),
    [
        (BITS["nf4"], "method=full", "in nf4, so method=full cannot train"),
        (BITS["nf4"], "quantize=int8", "cannot be loaded in int8. Use quantize=nf4"),
        (BITS["fp4"], "method=qlora", "in fp4, and cannot be loaded in nf4"),
        (BITS["nf4"], "strategy=fsdp", "cannot be split"),
        ({"quant_method": "mxfp4"}, "method=qlora", "in mxfp4, and cannot be loaded in nf4"),
        ({"quant_method": "gptq", "bits": 4}, "method=lora", "in gptq, which lexp cannot train"),
        ({"bits": 4, "group_size": 64}, "method=lora", "an unnamed format"),
    ],
)
def test_what_the_stored_format_rules_out_is_unsupported(tmp_path, stated, settings, cause):
    save_checkpoint(tmp_path, "llama")
    state_format(tmp_path, **stated)
    assert cause in refusal(job_on(tmp_path, settings, tmp_path / "cell"))


def test_random_weights_are_not_quantised_by_their_config(tmp_path):
    cell = Trained(quantised(tmp_path, "nf4"), "method=full model.pretrained=false", tmp_path / "cell")
    assert cell.metrics["trainable_params"] == cell.metrics["total_params"]
    assert "quantization_config" not in (cell.folder.weights / "config.json").read_text()


@pytest.mark.parametrize("store", [in_mxfp4, in_fp8])
def test_a_format_with_no_backward_pass_is_dequantised(tmp_path, store):
    plain = store(tmp_path / "base")
    lora, full = (Trained(tmp_path / "base", f"method={name}", tmp_path / name) for name in ("lora", "full"))
    assert "dequantised to fp32" in lora.notes
    assert lora.metrics["eval_loss_before"] == pytest.approx(lora.loss_of(plain), abs=1e-5)
    assert lora.loss_of(lora.merged()) == pytest.approx(lora.loss, abs=1e-5)
    assert full.metrics["trainable_params"] == plain.num_parameters()
    assert lora.loss_of(stock_model(full.folder.weights)) == pytest.approx(full.loss, abs=1e-5)


def test_a_sweep_and_a_merge_say_what_is_stored(project):
    base = quantised(project.path, "fp4")
    project.succeed(f"-m model.id={base} data.train_size=4 data.eval_size=2 steps=2 method=lora,full")
    assert project.cell("method=full").result["status"] == "unsupported"
    lora = project.cell("method=lora")
    assert lora.result["spec"]["quantize"] == "fp4"
    assert "has no unrounded weights" in project.lexp(f"merge {lora.path} out --base original").err
    assert "0.0000)" in project.succeed(f"merge {lora.path} out").out
