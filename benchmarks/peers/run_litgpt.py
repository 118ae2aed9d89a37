"""LitGPT's model and loss, called as its recipes call them.

The recipes' own loops fix the order, the schedule and the clipping, so they could not give equal losses.
"""

import multiprocessing
from pathlib import Path
from typing import Any

import torch
from litgpt import lora
from litgpt.config import Config
from litgpt.model import GPT
from litgpt.scripts.convert_hf_checkpoint import copy_weights_gpt_neox, copy_weights_hf_llama
from litgpt.utils import chunked_cross_entropy
from setup_run import Run, adapted, base_model
from torch.nn.utils.rnn import pad_sequence
from turns import Turns
from workloads import ALPHA, CLIP, RANK, SCRATCH_CHANGES, WEIGHT_DECAY, Work

_WEIGHTS = Path("start.pth")
_PEFT_LAYERS = {
    "attn.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attn.proj": ["self_attn.o_proj"],
    "mlp.fc_1": ["mlp.gate_proj"],
    "mlp.fc_2": ["mlp.up_proj"],
    "mlp.proj": ["mlp.down_proj"],
}


def config_of(work: Work) -> Any:
    name = work.model.partition("/")[2]
    if work.method == "full":
        depth = {"n_layer": SCRATCH_CHANGES["num_hidden_layers"]} if work.from_scratch else {}
        return Config.from_name(name, **depth)
    every_layer = {f"lora_{layer}": True for layer in ("query", "key", "value", "projection", "mlp")}
    return lora.Config.from_name(name, lora_r=RANK, lora_alpha=ALPHA, **every_layer)


def convert(work: Work) -> None:
    """Save the weights that the other contenders start from, under LitGPT's names."""
    source, config, weights = base_model(work), config_of(work), {}
    if source.config.model_type == "gpt_neox":  # PEFT has one A for its fused attention layer, and LitGPT three.
        named = {name.replace("lm_head", "embed_out"): weight for name, weight in source.state_dict().items()}
        copy_weights_gpt_neox(config, weights, named)
    else:
        copy_weights_hf_llama(config, {}, weights, source.state_dict())
        adapted(source, work)
        for number, block in enumerate(source.model.layers if work.method == "lora" else []):
            for name, layers in _PEFT_LAYERS.items():
                parts = [block.get_submodule(layer).lora_A["default"].weight for layer in layers]
                weights[f"transformer.h.{number}.{name}.lora_A"] = torch.cat(parts).detach()
    torch.save(weights, _WEIGHTS)


def build(work: Work) -> Any:
    # In a process of its own, so that the conversion is not counted in this one's memory.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(convert, [work])
    model = (GPT if work.method == "full" else lora.GPT)(config_of(work))
    model.load_state_dict(torch.load(_WEIGHTS, mmap=True), strict=work.method == "full")
    if work.method == "lora":
        lora.mark_only_lora_as_trainable(model)
    elif model.lm_head.weight.equal(model.transformer.wte.weight):
        model.transformer.wte.weight = model.lm_head.weight
    return model


def main() -> None:
    run = Run()
    model = build(run.work)
    model.max_seq_length = max(len(example["input_ids"]) for example in run.examples)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim >= 2], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=run.work.lr, fused="fused" in run.settings)
    forward = torch.compile(model) if "compiled" in run.settings else model

    turns = Turns()
    turns.wait()
    for step in range(run.steps):
        tokens, labels = (
            pad_sequence([torch.tensor(row[key]) for row in run.batch(step)], batch_first=True, padding_value=filler)
            for key, filler in (("input_ids", 0), ("labels", -100))
        )
        if run.work.method == "lora":
            logits = forward(tokens, lm_head_chunk_size=128)
            logits[-1] = logits[-1][..., :-1, :]
        else:
            logits = forward(tokens[:, :-1])
        loss = chunked_cross_entropy(logits, labels[:, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, CLIP)
        optimizer.step()
        optimizer.zero_grad()
        turns.wait(loss=float(loss.detach()), tokens=run.tokens(step))


if __name__ == "__main__":
    main()
