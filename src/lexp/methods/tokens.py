import re
from typing import Any

import numpy as np
import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor

from lexp.data.corpus import Split
from lexp.methods.adapter import Peft
from lexp.spec.schema import Spec
from lexp.utils.errors import InputError

_COMMONEST = re.compile(r"commonest ([1-9]\d*)")
_COUNTED_EXAMPLES = 10_000


class TrainableTokens(Peft):
    """Train some rows of the embeddings. `token_indices` is a list of ids, `bos_eos`, or `commonest N`."""

    def __init__(self, token_indices: list[int] | str, **options: Any) -> None:
        super().__init__("TRAINABLE_TOKENS", **options)
        self._asked = token_indices
        self._commonest = int(found[1]) if (found := _COMMONEST.fullmatch(str(token_indices))) else 0

    def settings(self, model: Any, spec: Spec) -> dict[str, Any]:
        ids, size = self._asked, model.get_input_embeddings().weight.shape[0]
        if self._commonest:
            ids = list(range(min(self._commonest, size)))  # Until the data has been counted.
        elif ids == "bos_eos":
            tokenizer = self.load_tokenizer()
            ids = sorted({tokenizer.bos_token_id, tokenizer.eos_token_id} - {None})
        is_valid = isinstance(ids, list) and all(type(each) is int and 0 <= each < size for each in ids)
        if not (ids and is_valid and len(set(ids)) == len(ids)):
            raise InputError(
                f"method.args.token_indices={self._asked} must be bos_eos, 'commonest N', "
                f"or a list of different ids below {size}."
            )
        return super().settings(model, spec) | {"token_indices": ids}

    def calibrate(self, model: Any, examples: Split, spec: Spec) -> dict[str, Tensor]:
        if not self._commonest or spec.model.adapter:
            return {}
        weight = model.get_input_embeddings().weight
        evenly = range(0, len(examples), -(-len(examples) // _COUNTED_EXAMPLES))
        tokens = np.concatenate([examples[n][0] for n in evenly])
        counts = np.bincount(tokens[tokens < len(weight)], minlength=len(weight))  # An image's tokens have no row.
        ids = torch.from_numpy(np.argsort(-counts, kind="stable")[: self._commonest].copy()).sort().values
        return {"ids": ids}

    @torch.no_grad()
    def initialise(self, model: Any, calibration: dict[str, Tensor], spec: Spec) -> None:
        config, name = model.active_peft_config, model.active_adapter
        config.token_indices = calibration["ids"].tolist()
        for layer in model.modules():
            if isinstance(layer, TrainableTokensLayer) and not layer.tied_adapter:
                layer.update_layer(name, config=config)
        self._finish(model, spec)
