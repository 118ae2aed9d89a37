"""`lexp preview`: show examples as tokenised, which tokens are trained, and the rows cut or dropped."""

import argparse
from collections.abc import Callable
from functools import cache, partial
from itertools import groupby
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lexp.cell.inputs import InputFinder
from lexp.cell.resolve import with_tokens_of
from lexp.cli.compose import add_config_flags, composing
from lexp.data.corpus import Corpus, Split
from lexp.data.sides import SideStore
from lexp.data.store import Tokens
from lexp.data.warnings import data_warnings
from lexp.inputs import Inputs
from lexp.models.fetch import fetch_adapter, fetch_encoder, fetch_model
from lexp.models.vision.tokens import IMAGE_TOKEN
from lexp.report.console import plain
from lexp.spec.schema import Spec
from lexp.utils.errors import InputError
from lexp.utils.printable import printable

_OPEN, _CLOSE = "⟦", "⟧"
_MAX_ROWS_NAMED = 20


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="lexp preview", description="Show what would be trained.")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings, after any FILE.yaml")
    parser.add_argument("-n", "--rows", type=int, default=3, help="how many examples to show, of each source")
    add_config_flags(parser)
    options = parser.parse_intermixed_args(arguments)
    with composing(options.overrides, options.config_dir, options.config_name) as composer:
        if composer.is_sweep:
            raise InputError("lexp preview shows one setting at a time. Give each key one value.")
        spec = composer.requests(composer.jobs()[:1])[0].spec

    corpus, get_tokenizer, inputs = _load(spec)
    tokenizer = get_tokenizer() if inputs.model.has_tokenizer else None
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(Text(printable(f"Data {spec.data.title}: {corpus.summary()}.", keep="\n")))
    shown = "Token ids" if tokenizer is None else f"Tokenizer of {spec.model.id or spec.model.name}"
    console.print(plain(f"{shown}. Trained tokens are between {_OPEN} and {_CLOSE}."))
    for part in corpus.train.parts:
        for position in range(min(options.rows, len(part))):
            place, sides = printable(part.place(part.usable[position])), part.sides(position)
            for (ids, trained), preferred in sides:
                name = _side_name(preferred, len(sides), spec)
                console.print(f"\n{place}{name}: {len(ids):,} tokens, {int(trained.sum()):,} trained", style="bold")
                console.print(_highlight((ids, trained), tokenizer))
    console.print()
    console.print(_lengths(corpus), soft_wrap=False)
    for warning in data_warnings(spec, inputs, corpus, get_tokenizer, _MAX_ROWS_NAMED):
        console.print(plain(f"Warning: {warning}"), style="yellow")
    if not any(split.truncation_warnings(spec.seq_len, 0) for split in corpus.parts):
        console.print(f"No row is cut or dropped at seq_len={spec.seq_len}.")
    return 0


def _load(spec: Spec) -> tuple[Corpus, Callable[[], Any], Inputs]:
    if adapter := fetch_adapter(spec.model.adapter) if spec.model.adapter else None:
        spec = spec.model_copy(update={"model": with_tokens_of(adapter, spec.model)})
    finder = InputFinder(fetch=lambda model, text: fetch_model(model.model_copy(update={"pretrained": False}), text))
    files = finder.model(spec)  # No weights are needed.
    data = finder.data(spec.with_own_vision(files.takes_images))
    from lexp.models.tokenizer import load_tokenizer
    from lexp.tasks.build import task_for

    tokenizer = cache(partial(load_tokenizer, spec.model, files))
    inputs = Inputs(model=files, adapter=adapter, encoder=fetch_encoder(spec.vision, with_weights=False), **dict(data))
    return task_for(spec).examples(spec, inputs, tokenizer), tokenizer, inputs


def _side_name(preferred: bool, sides: int, spec: Spec) -> str:
    if sides > 1:
        return ", chosen" if preferred else ", rejected"
    return f", labelled {str(preferred).lower()}" if spec.task.has_preferences else ""


def _highlight(example: Tokens, tokenizer: Any) -> Text:
    ids, text, done, before = example[0].tolist(), Text(), 0, ""
    for trained, run in groupby(example[1]):
        done += len(list(run))
        # Decoded from the start, since a tokenizer may drop the space that starts a span.
        whole = _decoded(ids[:done], tokenizer)
        span, before = printable(whole[len(before) :], keep="\n\t"), whole
        text.append(*((f"{_OPEN}{span}{_CLOSE}", "green") if trained else (span, "dim")))
    return text


def _decoded(ids: list[int], tokenizer: Any) -> str:
    if tokenizer is None:
        return " ".join(map(str, ids))
    runs = groupby(ids, key=lambda token: token == IMAGE_TOKEN)
    return "".join(
        f"<image: {len(list(run))} tokens>"
        if is_image
        else tokenizer.decode(list(run), clean_up_tokenization_spaces=False)
        for is_image, run in runs
    ).rstrip("\ufffd")


def _lengths(corpus: Corpus) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 0, 0, 1))
    table.columns[0].overflow = "fold"
    for heading in ("examples", "tokens", "trained", "min", "median", "mean", "p95", "max"):
        table.add_column(heading, justify="right")
    for split in corpus.parts:
        lengths = split.column("uncut_longest" if _has_sides(split) else "uncut_length")
        totals = len(split), split.column("length").sum(), split.column("trained").sum()
        spread = lengths.min(), np.median(lengths), lengths.mean(), np.percentile(lengths, 95), lengths.max()
        table.add_row(
            plain(f"{split.name} {split.source}".strip()), *(f"{number:,.0f}" for number in (*totals, *spread))
        )
    of_a_side = ", of each example's longest side" * any(map(_has_sides, corpus.parts))
    table.caption, table.caption_justify = f"Lengths are in tokens{of_a_side}, before any cut.", "left"
    return table


def _has_sides(split: Split) -> bool:
    return isinstance(split.store, SideStore) and bool((split.column("sides") > 1).any())
