"""What single PEFT types need beyond their config."""

from collections import Counter

import numpy as np
import pytest
import torch
from peft import PeftModel
from peft.tuners.adamss.utils import seg_locations
from transformers import AutoModelForCausalLM

from lexp.data.corpus import load_corpus
from lexp.data.micro_batch import MicroBatch
from lexp.evaluation.generate import generate
from lexp.inference.load import load_as_trained, merge_cell
from lexp.models.tokenizer import byte_tokenizer
from lexp.plan.predict import forecast
from lexp.results.corrections import why_step_is_outdated
from lexp.results.folder import CellFolder
from lexp.results.record import REVISION, Result
from lexp.train.assemble import build_method
from lexp.train.failures import classify
from lexp.utils.errors import InputError, UnsupportedError
from support.in_process import assembled, job_for, saved_by, train
from support.models import random_examples
from support.specs import resolved

TINY = "model=tiny model.architecture.initializer_range=0.15 data.train_size=12 data.eval_size=4 steps=4"
EXAMPLES = random_examples()

pytestmark = pytest.mark.filterwarnings("ignore")


def stock_base(job):
    return AutoModelForCausalLM.from_pretrained(CellFolder(job.folder).random_base)


def as_row(ids):
    return torch.tensor(np.array([ids]), dtype=torch.long)


@pytest.mark.parametrize("settings", ["fast=true", "fast=false", "memory=recompute"])
@pytest.mark.sampled(2)
def test_lily_gives_any_batch_what_peft_gives_each_example_alone(tmp_path, settings):
    job = job_for(f"{TINY} method=lily {settings}", tmp_path)
    forward, notes = assembled(job)
    assert len(notes) == 1
    assert "later tokens" in notes[0]
    with torch.no_grad():  # Far from an even mix, where a wrong mean shows.
        for name, parameter in forward.model.named_parameters():
            parameter *= 10 if "lily_router" in name else 1
    build_method(job.spec).save(forward.model, tmp_path / "weights")
    stock = PeftModel.from_pretrained(stock_base(job), tmp_path / "weights", is_trainable=True)

    expected = []
    for ids, trained in EXAMPLES:
        logits = stock(input_ids=as_row(ids)).logits[0, :-1]
        expected += torch.nn.functional.cross_entropy(logits, as_row(ids)[0, 1:], reduction="none")[trained[1:]]
    sum(expected).backward()
    with forward.active():
        losses = forward.losses(MicroBatch.of(EXAMPLES))
        losses.total.backward()
    torch.testing.assert_close(losses.per_token, torch.stack(expected).detach(), rtol=0, atol=1e-4)
    found, wanted = ({n: p.grad for n, p in each.named_parameters() if "lily" in n} for each in (forward.model, stock))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)
    assert Counter(name.split(".")[-3] for name in found) == {"lily_A": 7, "lily_B": 7, "lily_router": 14}

    assert not forward.can_share

    prompts = [ids.tolist() for ids, _ in EXAMPLES]
    alone = [stock.generate(input_ids=as_row(each), max_new_tokens=5, eos_token_id=257) for each in prompts]
    answers = [row[0, len(prompt) :].tolist() for row, prompt in zip(alone, prompts, strict=True)]
    reloaded = load_as_trained(saved_by(job)).model
    for model in (forward.model.eval(), reloaded):
        assert generate(model, forward.placement, prompts, [257], 5) == answers


@pytest.mark.parametrize("method", ["psoft", "adamss", "frod", "tinylora"])
@pytest.mark.sampled(1)
def test_a_basis_that_comes_out_otherwise_is_refused(tmp_path, monkeypatch, method):
    """As on another kind of device: other signs, or other clusters."""
    job = job_for(f"{TINY} method={method} steps=2 checkpoint_every=1", tmp_path)
    train(job)
    svd, eigh = torch.linalg.svd, torch.linalg.eigh

    def other_svd(*args, **kwargs):
        left, values, right = svd(*args, **kwargs)
        return -left, values, -right

    monkeypatch.setattr(torch.linalg, "svd", other_svd)
    monkeypatch.setattr(torch.linalg, "eigh", lambda matrix: (eigh(matrix)[0], -eigh(matrix)[1]))
    monkeypatch.setattr("peft.tuners.adamss.layer.seg_locations", lambda labels: seg_locations(labels.roll(1)))
    loads = [
        lambda: train(job),
        lambda: merge_cell(saved_by(job), dequantize=False),
        lambda: load_as_trained(saved_by(job)),
    ]
    for load in loads[:1] if method == "tinylora" else loads:  # Its adapter holds the basis.
        with pytest.raises(InputError, match="decomposed the base model differently"):
            load()


def test_the_commonest_tokens_train_and_no_others(tmp_path):
    job = job_for(f"{TINY} method=trainable_tokens 'method.args.token_indices=commonest 5'", tmp_path)
    train(job)
    examples = load_corpus(job.spec, job.inputs, byte_tokenizer).train
    counts = Counter(int(token) for n in range(len(examples)) for token in examples[n][0])
    before = stock_base(job).get_input_embeddings().weight
    after = PeftModel.from_pretrained(stock_base(job), tmp_path / "weights").merge_and_unload().get_input_embeddings()
    changed = (after.weight != before).any(1).nonzero().flatten().tolist()
    assert sorted(counts[token] for token in changed) == sorted(counts.values())[-5:]
    assert (after.weight - before).abs().max() < 4 * job.spec.learning_rate


def test_a_prefix_starts_as_if_its_text_came_first(tmp_path):
    job = job_for(f"{TINY} method=prefix_from_text steps=1 lr=1e-12", tmp_path)
    train(job)
    text, ids = byte_tokenizer()(job.spec.method.args["text"]).input_ids[:20], EXAMPLES[0][0].tolist()
    expected = stock_base(job)(input_ids=as_row(text + ids)).logits[:, 20:]
    found = PeftModel.from_pretrained(stock_base(job), tmp_path / "weights")(input_ids=as_row(ids)).logits
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ("method=pvera method.args.sample_at_inference=true", InputError, "noise in every score"),
        ("method=pvera method.args.generator_seed=1", InputError, "Set seed instead"),
        ("method=trainable_tokens method.args.token_indices=[3,258]", InputError, "ids below 258"),
        ("method=prefix_from_text method.args.text=Hello", InputError, "has 5 tokens, and the prefix 20"),
        ("method=osf method.args.effective_rank=64", UnsupportedError, "nothing to train"),
        ("method=oft method.args.module_dropout=0.1", UnsupportedError, "would ignore"),
        ("method=osf memory=offload", UnsupportedError, "needs the whole model"),
        ("method=glora precision=fp8", UnsupportedError, "not in fp8"),
        ("method=adamss method.args.use_asa=true", UnsupportedError, "would freeze nothing"),
        ("method=peft method.args.peft_type=ADAMSS method.args.use_asa=true", UnsupportedError, "Use method=adamss"),
    ],
)
def test_what_would_be_wrong_is_refused(tmp_path, settings, error, message):
    with pytest.raises(error, match=message) as refusal:
        assembled(job_for(f"{TINY} {settings}", tmp_path))
    assert error is InputError or classify(refusal.value)[0] == "unsupported"


@pytest.mark.parametrize("method", ["c3a", "gralora"])
@pytest.mark.sampled(1)
def test_adapters_that_add_in_place_train_over_fp8(tmp_path, method):
    metrics = train(job_for(f"{TINY} method={method} precision=fp8 steps=2", tmp_path))
    assert metrics["eval_loss"] < metrics["eval_loss_before"]


def test_an_earlier_releases_lily_is_outdated():
    lily, vera = (resolved(f"model=tiny method=peft method.args.peft_type={kind}") for kind in ("lily", "vera"))

    def why(spec, revision):
        return why_step_is_outdated(Result(spec=spec.model_dump(mode="json", by_alias=True), revision=revision))

    assert "mixed the examples" in why(lily, 2)
    assert (why(lily, REVISION), why(vera, 2)) == (None, None)


def test_a_plan_says_that_it_needs_values(tmp_path):
    with pytest.raises(UnsupportedError, match="can train, but a plan has no values"):
        forecast(job_for(f"{TINY} method=shira", tmp_path))


SPLIT = "beft c3a deft delora glora gralora hira peanut prefix_from_text pvera road trainable_tokens waveft"
WHOLE = "adamss frod lily osf psoft shira tinylora unilora"


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("layout", "methods"),
    [
        ("devices=2 strategy=fsdp", SPLIT),
        ("devices=2 strategy=deepspeed_z3", SPLIT),
        ("memory=offload", SPLIT.replace(" prefix_from_text", "")),
        ("devices=2 strategy=ddp", WHOLE),
        ("devices=2 strategy=deepspeed_z2", WHOLE),
    ],
    ids=["fsdp", "zero3", "offload", "ddp", "zero2"],
)
def test_a_layout_changes_no_loss(project, layout, methods):
    same = f"{TINY} optimizer=sgd lr_scale=0.1 warmup=0 batch=2"
    project.succeed(f"-m {same} {layout} method={','.join(methods.split())}")
    for method in set(methods.split()) - {"pvera"}:  # Each rank draws its own noise.
        expected = train(job_for(f"{same} method={method}", project.path / f"alone-{method}"))
        found = project.cell(f"method={method}").metrics
        drop = expected["eval_loss_before"] - expected["eval_loss"]
        assert found["eval_loss"] == pytest.approx(expected["eval_loss"], abs=2e-6 + 0.01 * abs(drop)), method
