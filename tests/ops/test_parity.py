from contextlib import nullcontext

import pytest
import torch
from peft import LoHaConfig, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from lexp.devices.memory import LiveTensors
from lexp.devices.precision import Placement
from lexp.ops import lora, swiglu
from lexp.ops.fast_path import fast_forward
from lexp.ops.forward import Forward
from lexp.ops.lora import FusedLora
from lexp.ops.norm import LeanNorm
from lexp.ops.parity import ParityCheck
from lexp.ops.swiglu import LeanSwiGlu
from support.models import tiny_model, with_lora
from support.steps import CPU, model_for, trained

PLACEMENTS = {"fp32": Placement(CPU), "bf16": Placement(CPU, torch.bfloat16, mixed=True)}


def checked(model, precision):
    for parameter in model.parameters():
        parameter.data = parameter.data.to(PLACEMENTS[precision].weights(parameter.requires_grad))
    return fast_forward(Forward(model, PLACEMENTS[precision]), longest=64)


def has(model, kind):
    return any(isinstance(module, kind) for module in model.modules())


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_model_that_amplifies_rounding_keeps_the_fast_path(method):
    """Under LoRA its losses differ from the plain path's by more than 1%, all of it rounding."""
    model = model_for(method, num_hidden_layers=8, initializer_range=0.7)
    forward, reasons = checked(model, "bf16")
    assert reasons == []
    assert forward.packed_attention
    assert has(model, LeanNorm)


@pytest.mark.parametrize("precision", PLACEMENTS)
def test_a_wrong_gradient_under_a_right_loss_is_noticed(monkeypatch, precision):
    own = swiglu.swiglu
    monkeypatch.setattr(swiglu, "swiglu", lambda gate, *rest, **more: own(2 * gate - gate.detach(), *rest, **more))
    forward, (reason,) = checked(model := model_for("full"), precision)
    assert reason.startswith("This model keeps its own feed-forwards: a trial's gradient of ")
    assert not has(model, LeanSwiGlu)
    assert has(model, LeanNorm)
    assert forward.packed_attention


@pytest.mark.parametrize("precision", PLACEMENTS)
def test_a_wrong_gradient_of_a_is_noticed_while_b_is_zero(monkeypatch, precision):
    def without_alpha(ctx, *grads, own=lora._Adapted.backward):
        ctx.scale = 1
        return own(ctx, *grads)

    monkeypatch.setattr(lora._Adapted, "backward", staticmethod(without_alpha))
    model = model_for("lora")
    for name, weight in model.named_parameters():
        weight.data *= "lora_B" not in name
    _, (reason,) = checked(model, precision)
    assert "keeps its own adapters" in reason
    assert not has(model, FusedLora)


def test_a_fault_is_noticed_in_adapters_that_are_only_on_the_first_block(monkeypatch):
    own = lora._Adapted.backward
    monkeypatch.setattr(lora._Adapted, "backward", staticmethod(lambda c, *gs: own(c, *(2 * g for g in gs))))
    model = with_lora(tiny_model(num_hidden_layers=4), ["q_proj"], layers_to_transform=[0])
    assert "keeps its own adapters" in checked(model, "fp32")[1][0]


@pytest.mark.parametrize(("places", "refused"), [("aaa", True), ("aba", False), ("aab", False)])
def test_only_a_difference_in_the_same_place_on_every_batch_counts(monkeypatch, places, refused):
    check = ParityCheck(Forward(tiny_model().eval(), PLACEMENTS["fp32"]))
    monkeypatch.setattr(check, "noise_ratios", lambda _, seed: {"a": 1, "b": 1} | {places[seed]: 5})
    assert bool(check.why_different(nullcontext)) == refused


def test_the_checks_memory_does_not_grow_with_the_depth():
    def peak(blocks):
        model = get_peft_model(tiny_model(num_hidden_layers=blocks), LoHaConfig(target_modules="all-linear"))
        with LiveTensors(CPU) as live:
            before = live.now
            assert checked(model, "fp32")[1] == []
        return live.peak - before

    assert peak(12) < 1.1 * peak(3)


@pytest.mark.parametrize(("trains_on", "has_kernels", "backward"), [("cuda", 1, 1), ("cuda", 0, 0), ("cpu", 0, 1)])
def test_a_host_that_is_slow_in_half_precision_compares_only_losses(monkeypatch, trains_on, has_kernels, backward):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: has_kernels)
    model, gradients = tiny_model(), []
    model.model.norm.weight.register_hook(gradients.append)
    _, reasons = fast_forward(Forward(model, PLACEMENTS["bf16"]), 64, trains_on=torch.device(trains_on))
    assert (reasons, bool(gradients)) == ([], backward)


def test_a_faint_leak_between_examples_is_noticed_in_fp32():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 1e-3 * output.cumsum(1))
    assert checked(model, "fp32")[0].packed_attention is None


def test_the_check_leaves_no_trace():
    model = model_for("lora").train()
    first, *others = trained(model)
    first.grad = gradient = torch.ones_like(first)
    weights, state = {name: weight.clone() for name, weight in model.state_dict().items()}, torch.get_rng_state()
    assert checked(model, "fp32")[1] == []
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)
    assert first.grad is gradient
    assert all(parameter.grad is None for parameter in others)
    assert torch.get_rng_state().equal(state)
    assert model.training


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "distilgpt2"])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_real_model_keeps_every_fast_path_in_fp32(name, method):
    """A frozen head's tiles sum 50,000 logits more exactly than torch's softmax, which a trained head uses."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(0)
    if method == "lora":
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    assert checked(model, "fp32")[1] == []


@pytest.mark.hub
@pytest.mark.slow
def test_a_faint_fault_is_noticed_in_a_real_model_in_fp32(monkeypatch):
    own = lora._Adapted.backward
    monkeypatch.setattr(lora._Adapted, "backward", staticmethod(lambda c, *gs: own(c, *(1.0001 * g for g in gs))))
    model = AutoModelForCausalLM.from_pretrained("distilgpt2", dtype=torch.float32)
    torch.manual_seed(0)
    (reason,) = checked(get_peft_model(model, LoraConfig(target_modules="all-linear")), "fp32")[1]
    assert "keeps its own adapters" in reason
