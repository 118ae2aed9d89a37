"""Put a saved PEFT adapter on a model, and merge it in."""

from pathlib import Path
from typing import Any

from peft import PeftConfig, get_peft_model, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict

from lexp.spec.errors import InputError, one_line


def with_adapter(model: Any, folder: Path, **changes: Any) -> Any:
    """Ready to train. PEFT's own loader only warns of weights that are missing or left over."""
    try:
        config = PeftConfig.from_pretrained(folder)
        config.inference_mode = False
        for name, value in changes.items():
            setattr(config, name, value)
        adapted = get_peft_model(model, config)
        saved = load_peft_weights(str(folder), device="cpu")
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"The adapter in {folder} does not fit this model. {one_line(error, 200)}") from error
    expected = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    embeddings = {
        name for name in saved if name.endswith(("embed_tokens.weight", "lm_head.weight", "base_layer.weight"))
    }
    for name in sorted((expected.keys() | saved.keys()) - embeddings):
        here, there = (list(side[name].shape) if name in side else "absent" for side in (expected, saved))
        if here != there:
            raise InputError(
                f"The adapter in {folder} does not fit this model: {name} is {there} there, and {here} here. "
                f"It was made for model.id={PeftConfig.from_pretrained(folder).base_model_name_or_path}."
            )
    if model.device.type != "meta":
        set_peft_model_state_dict(adapted, saved)
    return adapted


def merged(adapted: Any) -> Any:
    kind = adapted.active_peft_config.peft_type.value
    if not hasattr(type(adapted.base_model), "merge_and_unload"):
        raise InputError(f"A {kind} adapter adds tokens, not a change to the weights, so it cannot be merged.")
    return adapted.merge_and_unload(safe_merge=adapted.device.type != "meta")
