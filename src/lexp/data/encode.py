"""Turn examples into tokens, and mark the ones that are trained."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lexp.data.store import Tokens


def encode(examples: Sequence[tuple[str, str]], tokenizer: Any) -> list[Tokens]:
    encoded = tokenizer([prompt + completion for prompt, completion in examples], return_offsets_mapping=True)
    return [
        (np.array([*ids, tokenizer.eos_token_id]), np.array([*(end > len(prompt) for _, end in offsets), True]))
        for (prompt, _), ids, offsets in zip(examples, encoded.input_ids, encoded.offset_mapping, strict=True)
    ]
