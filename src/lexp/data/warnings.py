"""Warnings about a cell's data, which `lexp preview`, the sweep and the cell's notes all give."""

from collections.abc import Callable
from typing import Any

from lexp.data.batches import Steps
from lexp.data.corpus import Corpus, Split
from lexp.data.prompt_form import dropped_chat_warnings
from lexp.data.split import MAX_LISTED
from lexp.inputs import Inputs
from lexp.spec.schema import Spec

_MAX_EXAMPLES = 20_000
_MAX_NAMED = 5


def data_warnings(
    spec: Spec, inputs: Inputs, corpus: Corpus, tokenizer: Callable[[], Any], max_rows: int = MAX_LISTED
) -> list[str]:
    """`max_rows` is how many rows a warning may name."""
    unseen = _unseen_token_warnings(spec, corpus.train, tokenizer)
    is_weighted = spec.data.weights and not spec.trial
    usage = corpus.train.usage_warnings(Steps(corpus.train, spec).budget) if is_weighted else []
    return corpus.warnings(max_rows) + dropped_chat_warnings(spec, inputs) + unseen + usage


def _unseen_token_warnings(spec: Spec, split: Split, tokenizer: Callable[[], Any]) -> list[str]:
    """Warn of new tokens that the training data never uses, as when one is misspelt."""
    if not (tokens := spec.model.new_tokens):
        return []
    unseen = dict(zip(tokenizer().convert_tokens_to_ids(tokens), tokens, strict=True))
    positions = range(0, len(split), -(-len(split) // _MAX_EXAMPLES))
    for position in positions:
        for seen in unseen.keys() & split[position][0].tolist():
            del unseen[seen]
        if not unseen:
            return []
    names = ", ".join(list(unseen.values())[:_MAX_NAMED]) + ", ..." * (len(unseen) > _MAX_NAMED)
    searched = "the" if len(positions) == len(split) else f"{len(positions):,} sampled"
    return [f"model.new_tokens: none of {searched} training examples has {names}."]
