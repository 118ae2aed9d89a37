"""Batched greedy generation with a key-value cache, whose outputs do not depend on the batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from lexp.compat.transformers import has_recurrent_state
from lexp.data.image_chats import Images
from lexp.devices.precision import Placement
from lexp.models.family import family_of
from lexp.models.structure import find_transformer, learned_prompt, position_limit

_left_padded = partial(pad_sequence, batch_first=True, padding_side="left")


@torch.no_grad()
def generate(
    model: Any,
    placement: Placement,
    prompts: Sequence[Sequence[int]],
    stops: Sequence[int],
    limit: int,
    in_lockstep: bool = False,
    pixels: torch.Tensor | Images | None = None,
    allowed: Callable[[Sequence[int]], list[int]] | None = None,
    temperature: float = 0,
    streamer: Any = None,
) -> list[list[int]]:
    """Return up to `limit` new tokens for each prompt of one batch, without the stop token.

    `allowed` is given an answer's tokens so far, and returns those that may follow. A `temperature` above 0 samples.
    """
    config = GenerationConfig(max_new_tokens=limit, eos_token_id=list(stops), pad_token_id=stops[0], use_cache=True)
    if temperature:
        config.update(do_sample=True, temperature=temperature, top_k=0)
    transformer: Any = find_transformer(model)
    padded = _left_padded([torch.tensor(prompt) for prompt in prompts])
    shown = pixels.before(list(map(len, prompts))) or None if isinstance(pixels, Images) else pixels
    images = shown.load() if isinstance(shown, Images) else shown
    with (
        placement.autocast(),
        # Transformers fills unset options, such as a repetition penalty, from the model's own settings.
        patch.object(transformer, "generation_config", config),
        family_of(transformer.config).inputs(model, padded, images, placement.device) as inputs,
    ):
        inputs |= _with_prompt_and_mask(model, inputs.pop("input_ids"), [len(prompt) for prompt in prompts])
        # PEFT's own handling of a learned prompt counts the padding as positions.
        generator = transformer if learned_prompt(model).length else model
        given = inputs["input_ids"].shape[1] if "input_ids" in inputs else 0
        if allowed:
            inputs["prefix_allowed_tokens_fn"] = lambda _, tokens: allowed(tokens[given:].tolist())
        output = generator.generate(**inputs, generation_config=config, synced_gpus=in_lockstep, streamer=streamer)
    new = output[:, given:].tolist()
    return [tokens[: next((n for n, token in enumerate(tokens) if token in stops), None)] for tokens in new]


def _with_prompt_and_mask(model: Any, ids: torch.Tensor, lengths: list[int]) -> dict[str, Any]:
    learned = learned_prompt(model)
    mask = _left_padded([ids.new_ones(learned.embedded + length) for length in lengths])
    if learned.embedded:
        own = [row[-length:] for row, length in zip(model.word_embeddings(ids), lengths, strict=True)]
        virtual = model.get_prompt(1)[0]
        embedded = _left_padded([torch.cat([virtual.to(each.dtype), each]) for each in own])
        return {"inputs_embeds": embedded, "attention_mask": mask}
    if not learned.length:
        return {"input_ids": ids, "attention_mask": mask}
    # The prefix counts as tokens that are already in the cache.
    cached = mask.new_ones(len(ids), learned.length)
    return {
        "input_ids": torch.cat([cached, ids], dim=1),
        "attention_mask": torch.cat([cached, mask], dim=1),
        "past_key_values": model.get_prompt(len(ids)),
    }


def new_token_limits(model: Any, prompts: Sequence[Sequence[int]], wanted: int) -> list[int]:
    """For each prompt, how many of the wanted new tokens the model has positions for."""
    limit, learned = position_limit(find_transformer(model)), learned_prompt(model).length
    return [max(0, min(wanted, limit - learned - len(prompt))) if limit else wanted for prompt in prompts]


def supports_padding(model: Any) -> bool:
    """False if padding would feed a recurrent state, or push a learned prefix out of an attention window."""
    transformer: Any = find_transformer(model)
    learned, config = learned_prompt(model), transformer.config.get_text_config()
    has_windowed_prefix = learned.length and not learned.embedded and getattr(config, "sliding_window", None)
    return not (has_windowed_prefix or has_recurrent_state(transformer))
