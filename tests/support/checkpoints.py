"""Tiny random checkpoints on disk, saved as the published ones of their families are, and cells trained on them."""

import json
import signal

import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from lexp.cell.inputs import InputFinder
from lexp.cell.legality import why_unsupported
from lexp.cell.resolve import resolve
from lexp.data.store import load_examples
from lexp.inference.load import merge_cell
from lexp.models.quantize import keep_trainable
from lexp.models.tokenizer import byte_tokenizer
from lexp.results.folder import CellFolder
from lexp.results.record import Progress, Result
from lexp.runtime.job import Job
from lexp.train import cell
from lexp.train.status import CellStatus
from support.in_process import saved_by
from support.models import one_by_one
from support.specs import CPU, asked

_TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "pad_token_id": 257,
    "bos_token_id": 256,
    "eos_token_id": 256,
}
# Larger than the language model, whose blocks must still be the ones that are found.
_VISION = {"hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP = _VISION | {"image_size": 16, "patch_size": 4}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
_QWEN_VISION = {"hidden_size": 64, "intermediate_size": 512, "depth": 2, "num_heads": 2, "out_hidden_size": 64}
_GEMMA4 = {
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 320,
    "hidden_size_per_layer_input": 8,
    "layer_types": ["sliding_attention", "full_attention"],
}

TEXT_MODELS = {
    "llama": {},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _EXPERTS,
    "qwen2_moe": _EXPERTS | {"shared_expert_intermediate_size": 64, "num_hidden_layers": 3},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "jamba": {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4},
}
VISION_LANGUAGE_MODELS = {
    "gemma3": {"text_config": _TEXT, "vision_config": _SIGLIP, "mm_tokens_per_image": 4},
    "gemma4": {"text_config": _TEXT | _GEMMA4, "vision_config": _VISION | {"num_key_value_heads": 2, "head_dim": 32}},
    "mistral3": {"text_config": _TEXT, "vision_config": _SIGLIP | {"head_dim": 32}},
    "qwen3_vl": {"text_config": _TEXT | _MROPE, "vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]}},
}


def save_checkpoint(folder, kind, **changes):
    is_multimodal = kind in VISION_LANGUAGE_MODELS or "text_config" in changes
    settings = VISION_LANGUAGE_MODELS.get(kind, {}) if is_multimodal else _TEXT | TEXT_MODELS.get(kind, {})
    config = AutoConfig.for_model(kind, **json.loads(json.dumps(settings | changes)))
    torch.manual_seed(0)
    model = (AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM).from_config(config)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model.eval()


def stock_model(folder, **options):
    is_multimodal = "vision_config" in json.loads((folder / "config.json").read_text())
    model = (AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM).from_pretrained(folder, **options)
    keep_trainable(model)
    return model


def job_on(base, settings, folder):
    """As a sweep would make it, on a few sums unless `settings` names other data."""
    data = "" if "data.path" in settings else "data=arithmetic data.train_size=8 data.eval_size=2 data.test_size=null"
    spec = asked(f"model.id={base} {data} precision=fp32 batch=2 global_batch=2 steps=3 lr=1e-2 {settings}")
    inputs = InputFinder().inputs(spec)
    folder.mkdir(exist_ok=True)
    spec = resolve(spec, CPU, inputs.adapter, inputs.model)
    return Job(kind="train", spec=spec, inputs=inputs, folder=folder, peak_tflops=1)


def refusal(job):
    return why_unsupported(job.spec, job.inputs.model, CPU)


class Trained:
    def __init__(self, base, settings, folder):
        self.base, self.job, self.folder = base, job_on(base, settings, folder), CellFolder(folder)
        assert refusal(self.job) is None
        self.folder.write_progress(Progress(draft=Result()))
        status, handler = CellStatus(self.folder, []), signal.getsignal(signal.SIGTERM)
        try:
            cell._train(self.job, status)
        finally:
            signal.signal(signal.SIGTERM, handler)
        self.metrics, self.notes = status.draft.metrics, " ".join(status.draft.notes)
        self.loss = self.metrics["eval_loss"]

    @torch.no_grad()
    def loss_of(self, model, examples=None):
        examples = examples or load_examples(self.folder.held_out_tokens)
        return one_by_one(model.eval(), examples).item() / sum(trained.sum() for _, trained in examples)

    def reloaded(self, **options):
        """By Transformers and PEFT alone."""
        return PeftModel.from_pretrained(stock_model(self.base, **options), self.folder.weights)

    def merged(self):
        """Saved, and loaded again by Transformers."""
        out = self.folder.path / "merged"
        merge_cell(saved_by(self.job), dequantize=True).model.save_pretrained(out)
        return stock_model(out)
