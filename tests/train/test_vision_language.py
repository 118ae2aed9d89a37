"""Vision-language models, against their stock processors and forward passes, one example at a time."""

from functools import cache

import pytest
import torch
from peft import PeftModel
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForImageTextToText, AutoProcessor, ProcessorMixin

from lexp.callbacks import Workload
from lexp.data.batches import HeldOutBatches, Steps
from lexp.data.image_chats import tower_work
from lexp.evaluation.evaluator import Evaluator
from lexp.models.family import PACK_WITH_IMAGES
from lexp.models.structure import all_tower_modules, vision_modules
from lexp.models.tokenizer import decode
from lexp.train.assemble import assemble, build_method, load_examples
from lexp.utils.errors import InputError, UnsupportedError
from lexp.utils.printable import printable
from support import layouts
from support.faults import fault
from support.in_process import job_for
from support.models import gradients
from support.vlms import FAMILIES, write_chats, write_vlm

MAIN = ["qwen3_vl", "gemma3", "idefics3", "llava"]
EVERY = [*MAIN, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in FAMILIES if name not in MAIN)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("vlms")
    return root, write_chats(root), cache(lambda family: write_vlm(family, root / family))


class Case:
    def __init__(self, saved, family, settings, folder):
        self.root, self.chats, processor = saved
        self.processor, data = processor(family), self.root / "chats.jsonl"
        self.stock = AutoModelForImageTextToText.from_pretrained(self.root / family)
        common = f"model.id={self.root / family} data.path={data} data.eval_path={data} hardware=cpu precision=fp32"
        self.job, self.notes = job_for(f"{common} {settings}", folder), []
        self.corpus, self.tokenizer = load_examples(self.job)
        self.assembled = assemble(self.job, build_method(self.job.spec), self.corpus, self.notes.append)
        self.forward = self.assembled.strategy.forward

    def stock_inputs(self, chat, prompt=False):
        def located(part):
            return part | {"path": str(self.root / part["path"])} if "path" in part else part

        chat = [turn | {"content": list(map(located, turn["content"]))} for turn in chat]
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": prompt}
        return ProcessorMixin.apply_chat_template(self.processor, chat, **options)

    def stock_loss(self, model):
        total = 0
        for position, chat in enumerate(self.chats):
            inputs, trained = self.stock_inputs(chat), torch.tensor(self.corpus.train[position][1])
            logits = model(**inputs, use_cache=False).logits[0, :-1]
            total = total + cross_entropy(logits, inputs["input_ids"][0, 1:], reduction="none")[trained[1:]].sum()
        return total


@pytest.fixture
def case(saved, tmp_path, monkeypatch):
    # SmolVLM2's processor insists on this package, which it uses only for video.
    monkeypatch.setattr("transformers.models.smolvlm.processing_smolvlm.num2words", str)
    return lambda family, settings: Case(saved, family, settings, tmp_path / "cell")


def assert_same_loss_and_gradients(case, reference, batch):
    model, batches = case.forward.model, list(HeldOutBatches(case.corpus.train, batch))
    expected = case.stock_loss(reference)
    wanted = gradients(reference, expected)
    with case.forward.active():
        actual = sum(case.forward.losses(each).total for each in batches)
        found = gradients(model, actual)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)
    largest = max(float(gradient.abs().max()) for gradient in wanted.values())
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and name in wanted:
            torch.testing.assert_close(found[name], wanted[name], rtol=1e-3, atol=1e-4 * largest, msg=name)
    return found


def assert_same_answers(own):
    evaluator = Evaluator(own.job.spec, own.corpus, own.tokenizer())
    answers = evaluator.run(own.forward.model.eval(), own.forward.placement, "validation", lambda _: None)
    for chat, answer in zip(own.chats, answers, strict=True):
        inputs = own.stock_inputs(chat[:-1], prompt=True)
        new = own.stock.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        assert answer.prediction == decode(own.tokenizer(), new.tolist()).removesuffix(own.tokenizer().eos_token)
    assert len({answer.prediction for answer in answers}) > 1


@pytest.mark.parametrize("family", EVERY)
@pytest.mark.parametrize(
    ("fast", "batch"),
    [(True, 4), *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in ((False, 3), (True, 1)))],
)
def test_loss_and_gradients_are_those_of_transformers(case, family, fast, batch):
    own = case(family, f"method=full vision.train=all fast={fast}")
    found = assert_same_loss_and_gradients(own, own.stock, batch)
    encoder = {p for module in vision_modules(own.forward.model)["encoder"] for p in module.parameters()}
    assert any(found[name].any() for name, p in own.forward.model.named_parameters() if p in encoder and name in found)
    assert bool(own.forward.head) == fast, own.notes
    assert bool(own.forward.packed_attention) == (fast and family in PACK_WITH_IMAGES), own.notes
    assert any("Batches are padded" in note for note in own.notes) == (fast and family not in PACK_WITH_IMAGES)


def test_a_model_that_cross_attends_is_that_of_transformers_and_needs_one_image_in_each_row(saved, tmp_path):
    root = tmp_path / "data"
    data = root, write_chats(root, one_image=True), lambda family: write_vlm(family, root / family)
    settings = "method=full vision.train=all scorer=exact_match generation.max_new_tokens=4"
    own = Case(data, "mllama", settings, tmp_path / "cell")
    found = assert_same_loss_and_gradients(own, own.stock, 3)
    assert found["model.vision_model.patch_embedding.weight"].any()
    assert own.forward.head, own.notes
    assert_same_answers(own)

    (batch,) = HeldOutBatches(own.corpus.train, 4)
    own.stock.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        own.stock_loss(own.stock).backward()
    work = Workload(batch.lengths, sum(batch.lengths), tower=tower_work([batch.pixels]))
    assert own.assembled.flops.model(work) == pytest.approx(counter.get_total_flops(), rel=0.1)
    with pytest.raises(InputError, match=r"line 1: .* every row needs exactly one"):
        Case(saved, "mllama", "method=full", tmp_path / "other")


@pytest.mark.exhaustive
def test_a_model_that_cross_attends_trains_alike_though_a_rank_runs_out_of_rows(project):
    write_vlm("mllama", project.path / "model")
    write_chats(project.path / "chats", one_image=True)
    task = "model.id=model data.path=chats/chats.jsonl data.eval_path=chats/chats.jsonl method=lora"
    task += " data.train_size=3 data.eval_size=3 batch=1 global_batch=2 steps=4 lr=0.02"
    task += " scorer=exact_match generation.max_new_tokens=3 generation.batch=1"
    reference, *cells = layouts.sweep_layouts(project, ["", layouts.DDP, layouts.FSDP, "memory=lean"], task)
    for cell in cells:
        layouts.assert_same_training(cell, reference, tolerance=1e-3)
        assert cell.lines("predictions.jsonl") == reference.lines("predictions.jsonl")
    (planned,) = project.plan(f"{task} hardware=cpu precision=fp32")
    assert planned["total_flops"] == pytest.approx(reference.metrics["total_flops"], rel=1e-6)
    project.succeed(f"caption {reference.path} chats/0.png --prompt What?")


def test_noise_does_not_depend_on_which_batches_get_a_blank_image(case):
    own = case("llava", "method=full vision.train=all neftune=5")
    with own.forward.active():
        totals = [
            sum(own.assembled.strategy.task.loss(own.forward, batch).reported for batch in step.micro_batches)
            for size in (1, 4)
            for step in Steps(own.corpus.train, own.job.spec.model_copy(update={"batch": size, "global_batch": 4}))
        ]
    torch.testing.assert_close(*totals)


def test_every_family_that_is_packed_is_compared():
    assert set(PACK_WITH_IMAGES) <= set(FAMILIES)


@pytest.mark.parametrize("family", EVERY)
@pytest.mark.sampled(2)
def test_only_answers_are_trained(case, family):
    own = case(family, "method=full fast=false")
    for position, chat in enumerate(own.chats):
        answers = [answer for _, answer in own.corpus.train.store.questions(position)]
        texts = [own.tokenizer().decode(answer[:-1]).strip() for answer in answers]
        assert texts == [turn["content"][0]["text"] for turn in chat if turn["role"] == "assistant"]
    trained = {p for p in own.forward.model.parameters() if p.requires_grad}
    assert trained.isdisjoint(p for module in all_tower_modules(own.forward.model) for p in module.parameters())


@pytest.mark.parametrize(
    ("family", "train", "expected"),
    [("qwen3_vl", "null", []), ("qwen3_vl", "projector", ["projector"]), ("idefics3", "all", ["encoder", "projector"])],
)
def test_lora_reaches_what_is_asked_of_the_tower(case, tmp_path, family, train, expected):
    own = case(family, f"method=lora vision.train={train} memory.recompute=block")
    model = own.forward.model
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter += 0.03 * torch.randn_like(parameter)
    parts = vision_modules(model)
    assert [part for part in parts if any(hasattr(module, "lora_A") for module in parts[part])] == expected
    model.save_pretrained(tmp_path / "adapter")
    assert_same_loss_and_gradients(
        own, PeftModel.from_pretrained(own.stock, tmp_path / "adapter", is_trainable=True), 4
    )


def test_a_projector_trains_whole_beside_lora_only_if_both_keys_ask(case):
    settings = "method=lora lora.also_train=[multi_modal_projector]"
    with pytest.raises(InputError, match="multi_modal_projector"):
        case("gemma3", settings)
    own = case("gemma3", f"{settings} vision.train=projector")
    (batch,) = HeldOutBatches(own.corpus.train, 4)
    with own.forward.active():
        found = gradients(own.forward.model, own.forward.losses(batch).total)
    expected = gradients(own.stock, own.stock_loss(own.stock))["model.multi_modal_projector.mm_input_projection_weight"]
    (actual,) = (found[name] for name in found if name.endswith("mm_input_projection_weight"))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", MAIN)
def test_precisions_and_memory_options_train_alike_and_are_planned_for_a_gpu(project, family):
    write_vlm(family, project.path / "model")
    write_chats(project.path / "chats")
    data = "model.id=model data.path=chats/chats.jsonl data.eval_path=chats/chats.jsonl method=lora steps=2 lr=1e-3"
    memory = "memory=recompute" if family == "gemma3" else "memory=lean"  # Gemma has no SwiGLU.
    others = ["precision=bf16_mixed", "precision=bf16 quantize=nf4", memory, "model.new_tokens=[<new>]"]
    reference, *cells = layouts.sweep_layouts(project, ["", *others], data)
    for cell in cells:
        assert cell.result["status"] == "ok", cell.result["error"]
        assert cell.series("loss") == pytest.approx(reference.series("loss"), rel=0.05)
    assert [row["fits"] for row in project.plan(f"-m {data} hardware=a100-80gb vision.train=null,all")] == [True] * 2


@pytest.mark.parametrize(
    ("settings", "reason"),
    [("method=prompt_tuning", "learned prompts"), ("method=lora vision.train=projector", "reaches no layer")],
)
def test_what_cannot_work_is_unsupported(case, settings, reason):
    with pytest.raises(UnsupportedError, match=reason):
        case("gemma3", settings)


@pytest.mark.parametrize("family", EVERY)
def test_answers_in_a_batch_are_those_of_transformers(case, family):
    assert_same_answers(case(family, "method=full fast=false scorer=exact_match generation.max_new_tokens=4"))


@pytest.mark.parametrize(("family", "train"), [("qwen3_vl", "null"), ("idefics3", "all"), ("gemma3", "projector")])
@pytest.mark.sampled(2)
def test_the_towers_flops_are_torchs(case, family, train):
    own = case(family, f"method=full fast=false vision.train={train} model.config._attn_implementation=eager")
    (batch,) = HeldOutBatches(own.corpus.train, 4)
    with FlopCounterMode(display=False) as counter:
        features = own.forward.model.model.get_image_features(**batch.pixels.load().tensors).pooler_output
        if train != "null":
            sum(each.sum() for each in features).backward()
    counted = own.assembled.flops.model(Workload([], 0, tower=tower_work([batch.pixels])))
    assert counted == pytest.approx(counter.get_total_flops(), rel=0.1)


@pytest.mark.parametrize(
    ("family", "settings", "others"),
    [
        ("qwen3_vl", "method=full vision.train=all", [layouts.DDP, layouts.FSDP]),
        ("gemma3", "method=qlora", [layouts.DDP, layouts.FSDP]),
        ("llava", "method=lora vision.train=all", [layouts.DDP, layouts.FSDP]),
        ("idefics3", "method=full vision.train=projector", [layouts.FSDP, layouts.Z2, "memory=offload"]),
    ],
)
@pytest.mark.sampled(1)
def test_every_layout_trains_the_same_though_some_ranks_have_no_image(project, family, settings, others):
    write_vlm(family, project.path / "model")
    write_chats(project.path / "chats")
    data = "data.path=chats/chats.jsonl data.eval_path=chats/chats.jsonl batch=1 global_batch=2 lr=0.02"
    scoring = "scorer=exact_match generation.max_new_tokens=3 generation.batch=1"
    reference, *cells = layouts.sweep_layouts(project, ["", *others], f"model.id=model {data} {scoring} {settings}")
    assert reference.metrics["eval_loss_shuffled"] != pytest.approx(reference.metrics["eval_loss"], abs=1e-3)
    for cell in cells:
        layouts.assert_same_training(cell, reference, tolerance=1e-3)
        assert cell.metrics["eval_loss_shuffled"] == pytest.approx(reference.metrics["eval_loss_shuffled"], abs=1e-3)
        assert cell.lines("predictions.jsonl") == reference.lines("predictions.jsonl")


@pytest.mark.parametrize(
    ("family", "method"), [("idefics3", "lora"), ("qwen3_5", "qlora"), ("qwen3_5", "full"), ("qwen3_vl", "lora")]
)
@pytest.mark.sampled(1)
def test_a_cell_is_planned_resumed_merged_and_captions_as_it_answered(project, family, method):
    write_vlm(family, project.path / "model")
    options = "vision.processor.do_image_splitting=false" * (family == "idefics3")
    data = f"data=shapes data.train_size=8 data.eval_size=4 {options}"
    task = f"model.id=model hardware=cpu precision=fp32 method={method} {data} steps=4 lr=1e-3 scorer=exact_match"
    task += f" generation.max_new_tokens=6 checkpoint_every=2 {fault('error', armed_by='armed')}"
    project.with_faults().write("armed", "3")
    assert project.lexp(task).status == 1
    project.succeed(task)
    project.succeed(f"{task} output_dir=unbroken")
    cell, unbroken = project.cell(), project.cell(output_dir="unbroken")
    assert "Resuming after step 2" in project.logs()
    assert cell.series("loss") == unbroken.series("loss")
    assert cell.result["spec"]["vision"]["native"] is True

    (planned,) = project.plan(task)
    assert planned["memory_peak_bytes"] == pytest.approx(unbroken.metrics["memory_peak_bytes"], rel=0.1)
    for key in ("trainable_params", "total_params", "total_flops"):
        assert planned[key] == pytest.approx(unbroken.metrics[key], rel=1e-6)
    assert "<image: " in project.succeed(f"preview {task}").out

    project.succeed(f"merge {cell.path} merged")
    folder = job_for(task, project.path / "unused").inputs.held_out[0].path.parent
    files = [str(folder / f"{n}.png") for n in range(4)]
    said = [printable(line["prediction"].strip(), keep="\t\n") for line in cell.lines("predictions.jsonl")]
    assert len(set(said)) > 1 or family == "qwen3_5"  # That random model hardly heeds so small an image.
    for path in (cell.path, "merged"):
        out = project.succeed(f"caption {path} {' '.join(files)} --max-new-tokens 6").out
        assert out == "".join(f"{file}: {text}\n" for file, text in zip(files, said, strict=True))
    assert project.succeed(f"caption merged {files[0]} --prompt '<image>' --max-new-tokens 6").out.strip() == said[0]
    assert vision_modules(AutoModelForImageTextToText.from_pretrained(project.path / "merged"))["encoder"]
    if options:
        assert AutoProcessor.from_pretrained(project.path / "merged").image_processor.do_image_splitting is False
