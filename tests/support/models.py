"""Tiny random models and examples."""

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 96

_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # Large enough that attention is far from uniform, and a mistake in it shows.
    "initializer_range": 0.2,
}


def tiny_model(model_type="llama", without=(), **changes):
    known = AutoConfig.for_model(model_type)
    settings = {key: value for key, value in _SMALL.items() if hasattr(known, key) and key not in without}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | changes)).eval()


def with_lora(model, targets="all-linear", **options):
    """B starts random, not at zero, so that A has a gradient too."""
    config = LoraConfig(r=4, target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    return get_peft_model(model, config).eval()


def random_examples(shapes=((11, 4), (3, 1), (17, 15), (6, 2)), seed=0):
    """Each shape is an example's length and its prompt's."""
    draw = np.random.default_rng(seed)
    return [(draw.integers(0, VOCABULARY, length), np.arange(length) >= prompt) for length, prompt in shapes]


def one_by_one(model, examples):
    """The reference: each example through Transformers' own forward, alone. Returns the summed loss."""
    total = 0
    for ids, trained in examples:
        tokens = torch.tensor(np.array(ids), dtype=torch.long, device=model.device)
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1].float()
        losses = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")
        total = total + losses[torch.tensor(np.array(trained[1:]))].sum()
    return total


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
