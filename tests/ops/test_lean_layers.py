import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model

from lexp.ops.lora import FusedLora
from lexp.ops.norm import LeanNorm
from lexp.ops.swiglu import LeanSwiGlu
from support.models import tiny_model
from support.steps import DEVICES, arranged, assert_same_run, bytes_kept, model_for, run, run_stock


def kinds(model):
    return {
        kind for kind in (LeanNorm, LeanSwiGlu, FusedLora) for module in model.modules() if isinstance(module, kind)
    }


def with_uneven_norms(model):
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += torch.linspace(-0.5, 0.5, len(weight))
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_they_train_as_the_libraries_own_do_and_keep_less(model_type, method, device):
    forward = arranged(with_uneven_norms(model_for(method, model_type)), device)
    assert kinds(forward.model) == {LeanNorm, LeanSwiGlu, *([FusedLora] if method == "lora" else [])}
    assert_same_run(run(forward), run_stock(with_uneven_norms(model_for(method, model_type))))
    plain = arranged(model_for(method, model_type), device, fast=False)
    assert not kinds(plain.model)
    assert bytes_kept(forward, [(60, 1)]) < 0.85 * bytes_kept(plain, [(60, 1)])


def test_layers_that_only_look_alike_are_left_alone():
    # Gemma's norm adds 1 to its weight, and its gate is a GELU.
    assert not kinds(arranged(tiny_model("gemma")).model)
    dora = get_peft_model(tiny_model(), LoraConfig(target_modules="all-linear", use_dora=True))
    assert FusedLora not in kinds(arranged(dora).model)


def test_a_users_callback_can_still_pickle_the_model():
    tokens, model = torch.tensor([[5, 6, 7]]), arranged(model_for("full"), recompute=["block"]).model
    copy = pickle.loads(pickle.dumps(model))
    assert not kinds(copy)
    torch.testing.assert_close(copy(input_ids=tokens).logits, model(input_ids=tokens).logits)


def test_pefts_switches_still_work():
    tokens, base, model = torch.tensor([[5, 6, 7]]), tiny_model(), arranged(model_for("lora")).model
    adapted = model(input_ids=tokens).logits
    with model.disable_adapter():
        torch.testing.assert_close(model(input_ids=tokens).logits, base(input_ids=tokens).logits)
    model.merge_adapter()
    torch.testing.assert_close(model(input_ids=tokens).logits, adapted, atol=1e-4, rtol=1e-4)


def test_adapter_dropout_draws_pefts_masks():
    def outcome(fast):
        model = tiny_model()
        model = get_peft_model(
            model, LoraConfig(target_modules="all-linear", lora_dropout=0.3, init_lora_weights=False)
        )
        return run(arranged(model, fast=fast), shapes=[[(30, 2)]])

    assert_same_run(outcome(fast=True), outcome(fast=False))


@pytest.mark.parametrize("device", DEVICES)
def test_examples_of_one_length_attend_as_a_batch(device):
    shapes = [[(20, 1)] * 3]
    forward = arranged(model_for("full"), device, fixed_shapes=True)
    assert_same_run(run(forward, shapes=shapes), run_stock(model_for("full"), shapes))
