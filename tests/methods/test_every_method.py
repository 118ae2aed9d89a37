"""Every method trains, resumes, reloads with stock PEFT, generates, and agrees on both paths."""

import shutil
from functools import partial

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lexp.cli.conf_folders import ConfFolders
from lexp.data.micro_batch import MicroBatch
from lexp.data.store import load_examples
from lexp.evaluation.generate import generate
from lexp.evaluation.losses import losses_on
from lexp.inference.load import merge_cell
from lexp.results import lines
from lexp.results.folder import CellFolder
from lexp.tasks.sft import CrossEntropy
from lexp.utils.errors import InputError, UnsupportedError
from support import faults
from support.in_process import assembled, job_for, saved_by, train
from support.models import gradients, random_examples

ADAPTERS = [name for name in ConfFolders().options("method") if name not in ("full", "qlora", "peft")]
BY_CONFIG = "peft method.args.peft_type=HRA method.args.r=4 method.args.target_modules=all-linear"
ASA = "method.args={use_asa:true,init_warmup:1,final_warmup:6,mask_interval:2,asa_target_subspaces:20}"
ALLOCATING = f"adamss {ASA}"
DROPOUTS = {name: f"method.args.{name}_dropout" for name in ("deft", "frod", "gralora", "hira", "psoft", "pvera")}
DROPOUTS |= {name: f"method.args.{name}_dropout" for name in ("tinylora", "unilora", "vera", "vblora", "randlora")}
DROPOUTS |= {name: f"method.args.{name}_dropout" for name in ("boft", "miss")}
DROPOUTS |= {"delora": "method.args.module_dropout"}
DROPOUTS |= dict.fromkeys(("loha", "lokr"), "method.args.rank_dropout")
DROPOUTS |= dict.fromkeys(("lora", "dora", "adalora"), "lora.dropout")
NOISY = [f"{method} {DROPOUTS[method]}=0.5" for method in ("lora", "frod", "loha")]
# Weights large enough that attention is far from uniform, and a mistake in it shows.
TINY = "model=tiny model.architecture.initializer_range=0.15 data.train_size=12 data.eval_size=4 steps=8"
PREFIXES = ("prefix_tuning", "prefix_from_text")
BATCH = MicroBatch.of(random_examples())

pytestmark = pytest.mark.filterwarnings("ignore")


def loss_and_gradients(forward):
    if forward.model.active_peft_config.peft_type == "PVERA":  # Its noise depends on the padding.
        for layer in forward.model.modules():
            layer.training = layer.training and not hasattr(layer, "pvera_lambda_d")
    with forward.active():
        loss = forward.losses(BATCH).total
        return loss.item(), gradients(forward.model, loss)


def stock_logits(model, tokens):
    return model(input_ids=torch.tensor(np.array([tokens]), dtype=torch.long)).logits[0, -len(tokens) :]


@pytest.mark.parametrize("method", [*ADAPTERS, BY_CONFIG, ALLOCATING, *NOISY])
@pytest.mark.slow
@pytest.mark.sampled(4)
def test_trains_resumes_reloads_and_merges(tmp_path, monkeypatch, method):
    monkeypatch.chdir(tmp_path)
    shutil.copy(faults.__file__, tmp_path)
    command = f"{TINY} method={method} checkpoint_every=3 {faults.fault('error', at=5, armed_by='armed')}"
    unbroken, resumed = (job_for(command, tmp_path / name) for name in ("unbroken", "resumed"))
    metrics = train(unbroken)
    assert metrics["eval_loss"] < metrics["eval_loss_before"]

    (tmp_path / "armed").touch()
    with pytest.raises(RuntimeError, match="a fault"):
        train(resumed)
    assert train(resumed)["eval_loss"] == metrics["eval_loss"]
    first, second = ([line["loss"] for line in lines.read(j.folder / "metrics.jsonl")] for j in (unbroken, resumed))
    assert first == second

    folder = CellFolder(resumed.folder)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder.random_base), folder.weights).eval()
    losses = []
    for ids, trained in load_examples(folder.held_out_tokens):
        targets = torch.tensor(ids[1:].astype(int))
        losses += torch.nn.functional.cross_entropy(stock_logits(model, ids)[:-1], targets, reduction="none")[
            trained[1:]
        ]
    reported = pytest.approx(metrics["eval_loss"], abs=1e-4)
    assert torch.stack(losses).mean().item() == reported

    merge = partial(merge_cell, saved_by(resumed), dequantize=False)
    if "prompt" in method or method in (*PREFIXES, "p_tuning", "lily", "beft"):
        with pytest.raises(InputError, match=r"cannot be merged|PEFT cannot merge"):
            merge()
    else:
        assert merge().held_out_loss(folder.held_out_tokens) == reported

    further = job_for(f"{TINY} method={method} steps=1 model.adapter={folder.path}", tmp_path / "further")
    if method == ALLOCATING:  # One step is too few to allocate in.
        return
    if method in ("adalora", "p_tuning"):
        with pytest.raises((InputError, UnsupportedError), match="continue_from"):
            train(further)
    else:
        assert train(further)["eval_loss_before"] == reported


@pytest.mark.parametrize("method", DROPOUTS)
@pytest.mark.slow
@pytest.mark.sampled(6)
def test_dropout_and_sampling_act_in_training_only(tmp_path, method):
    noisy, quiet = (job_for(f"{TINY} method={method} {DROPOUTS[method]}={p}", tmp_path) for p in (0.5, 0.0))
    forward, _ = assembled(noisy)
    with forward.active():
        assert len({forward.losses(BATCH).total.item() for _ in range(3)}) > 1
    without, _ = assembled(quiet)
    without.model.load_state_dict(forward.model.state_dict())
    forward.model.eval(), without.model.eval()
    found, expected = (losses_on(CrossEntropy(), each, [BATCH]) for each in (forward, without))
    assert found.losses == pytest.approx(expected.losses, rel=1e-5)


@pytest.mark.parametrize("method", ADAPTERS)
@pytest.mark.slow
def test_the_whole_fast_path_is_used_and_exact(tmp_path, method):
    plain, own_notes = assembled(job_for(f"{TINY} method={method} fast=false", tmp_path))
    expected_loss, expected = loss_and_gradients(plain)
    assert max(gradient.abs().max() for gradient in expected.values()) > 0
    for memory in ("default", "recompute")[: 1 if method in PREFIXES else 2]:
        fast, notes = assembled(job_for(f"{TINY} method={method} memory={memory}", tmp_path))
        assert notes == own_notes
        loss, found = loss_and_gradients(fast)
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        largest = max(gradient.abs().max().item() for gradient in expected.values())
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=max(1e-3, 1e-5 * largest))


@pytest.mark.parametrize("method", ["full", *(name for name in ADAPTERS if name != "lily")])  # Lily is not causal.
@pytest.mark.slow
def test_generation_is_greedy_decoding_at_any_batch_size(tmp_path, method):
    forward, _ = assembled(job_for(f"{TINY} method={method}", tmp_path))
    model, prompts = forward.model.eval(), [ids.tolist() for ids, _ in random_examples()]
    model.generation_config.update(do_sample=True, no_repeat_ngram_size=1, repetition_penalty=5.0)
    expected = []
    for prompt in prompts:
        tokens = list(prompt)
        for _ in range(5):
            tokens.append(int(stock_logits(model, tokens)[-1].argmax()))
        expected.append(tokens[len(prompt) :])
    unused = min(set(range(258)).difference(*expected))
    assert generate(model, forward.placement, prompts, [unused], 5) == expected
    assert generate(model, forward.placement, prompts[1:2], [unused], 5) == expected[1:2]
    stop = expected[0][3]
    assert generate(model, forward.placement, prompts, [stop], 5)[0] == expected[0][: expected[0].index(stop)]


NOT_QUANTISED = {"fourierft", "loha", "lokr", "vblora", "adamss", "beft", "c3a", "deft", "delora", "frod", "glora"}
NOT_QUANTISED |= {"gralora", "lily", "osf", "peanut", "psoft", "tinylora", "unilora", "waveft"}
# They train in a basis of the base's weights, which rounding changes.
OWN_BASIS = {"adamss", "frod", "osf"}
BOTH = ["quantize=nf4 precision=bf16", "quantize=int8 precision=bf16"]


@pytest.mark.parametrize("settings", ["quantize=nf4", "quantize=int8", "precision=bf16", "precision=bf16_mixed", *BOTH])
@pytest.mark.parametrize("method", ADAPTERS)
@pytest.mark.sampled(8)
def test_smaller_types_follow_fp32_or_say_why_not(tmp_path, method, settings):
    job = job_for(f"model=tiny method={method} {settings}", tmp_path)
    if (method in NOT_QUANTISED and "quantize" in settings) or (method, settings) == ("shira", BOTH[1]):
        with pytest.raises(UnsupportedError, match=r"Use quantize=(none|nf4)"):
            assembled(job)
        return
    if method == "adaption_prompt" and "bf16" in settings and torch.__version__ < "2.13":
        pytest.skip("PEFT draws the prompt in bf16, where this torch draws other values")
    forward, _ = assembled(job)
    loss, found = loss_and_gradients(forward)
    expected_loss, expected = loss_and_gradients(assembled(job_for(f"model=tiny method={method}", tmp_path))[0])
    assert loss == pytest.approx(expected_loss, rel=0.02)
    assert {gradient.dtype for gradient in found.values()} == {torch.float32}
    flat = [torch.cat([each[name].flatten() for name in expected]) for each in (found, expected)]
    if method in OWN_BASIS:
        assert flat[0].norm().item() == pytest.approx(flat[1].norm().item(), rel=0.3)
    else:
        assert torch.cosine_similarity(*flat, dim=0) > 0.9
    assert len(generate(forward.model.eval(), forward.placement, [[1, 2, 3], [4]], [257], 2)) == 2


OTHER_MODELS = {
    "gpt2": "{model_type:gpt2,n_embd:48,n_layer:2,n_head:4,vocab_size:258}",
    "gpt_neox": "{model_type:gpt_neox,hidden_size:48,intermediate_size:96,num_hidden_layers:2,num_attention_heads:4}",
}
# PEFT lacks these for GPT-2's transposed layers, or for the architecture.
NOT_ON = {"gpt2": {"loha", "lokr", "oft", "boft", "miss", "miss_bat"}, "gpt_neox": {"adaption_prompt", "beft"}}
NOT_ON["gpt2"] |= {"adamss", "beft", "c3a", "delora", "glora", "lily", "osf", "peanut", "psoft", "road", "shira"}


@pytest.mark.parametrize("kind", OTHER_MODELS)
@pytest.mark.parametrize("method", ADAPTERS)
@pytest.mark.sampled(4)
def test_targets_suit_other_architectures(tmp_path, monkeypatch, method, kind):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf" / "model").mkdir(parents=True)
    architecture = OTHER_MODELS[kind].replace(":", ": ")
    (tmp_path / "conf" / "model" / "other.yaml").write_text(f"pretrained: false\narchitecture: {architecture}")
    fast, plain = (job_for(f"model=other method={method} fast={choice}", tmp_path) for choice in ("true", "false"))
    if method in NOT_ON[kind]:
        with pytest.raises(UnsupportedError, match="PEFT cannot put"):
            assembled(fast)
        return
    found = []
    for job in (fast, plain):
        forward, _ = assembled(job)
        forward.model.eval()
        found.append(loss_and_gradients(forward))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
def test_on_a_gpu_every_method_trains_and_answers_on_both_paths(project):
    project.succeed(f"-m {TINY} scorer=final_number method={','.join(ADAPTERS)} fast=true,false")
    for method in set(ADAPTERS) - {"pvera"}:  # Its noise depends on the padding.
        fast, plain = (project.cell(f"method={method}", f"fast={choice}") for choice in ("true", "false"))
        assert fast.series("loss") == pytest.approx(plain.series("loss"), rel=0.02)
