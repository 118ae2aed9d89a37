"""Write a cell's trained weights as Transformers and PEFT load them."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lexp.data.batches import with_images
from lexp.data.chat.template import set_default_template
from lexp.data.class_store import save_classifier
from lexp.data.corpus import Corpus, Split
from lexp.data.image_chats import Images
from lexp.data.prompt_form import saved_form, training_form
from lexp.data.store import save_examples
from lexp.inputs import NEW_TOKENS_FILE, PROMPT_FILE
from lexp.methods.base import Method
from lexp.models.libraries import without_deepspeed
from lexp.models.tokenizer import stop_tokens
from lexp.models.vision.embedder import take_embedder
from lexp.models.vision.encoder import save_vision
from lexp.models.vision.saved import SavedVision
from lexp.results import atomic
from lexp.results.folder import CellFolder
from lexp.runtime.job import Job
from lexp.train.card import CARD_FILE, model_card
from lexp.train.status import CellStatus
from lexp.train.stop_tokens import save_generation_config
from lexp.utils.errors import InputError, one_line

_SAMPLED_EXAMPLES = 1000


def save_weights(
    job: Job, method: Method, model: Any, corpus: Corpus, tokenizer: Callable[[], Any], status: CellStatus
) -> None:
    spec, folder = job.spec, CellFolder(job.folder)
    with atomic.replacing(folder.weights) as scratch, without_deepspeed():
        embedder = take_embedder(model)
        method.save(model, scratch)
        save_classifier(corpus.train, scratch)
        if corpus.encoder is not None:
            save_vision(embedder, corpus.encoder, scratch, random_seed=None if spec.vision.id else spec.seed)
            _write_caption_settings(job, corpus.train, tokenizer(), scratch)
        status.measure({"file_size_bytes": sum(file.stat().st_size for file in scratch.glob("*.safetensors"))})
        if spec.model.new_tokens and not spec.method.trains_base:
            (scratch / NEW_TOKENS_FILE).write_text(json.dumps({"new_tokens": spec.model.new_tokens}), encoding="utf-8")
        if job.inputs.model.has_tokenizer and _loads(tokenizer, status):
            if corpus.train.store.info.has_chat:
                set_default_template(tokenizer())
            tokenizer().save_pretrained(scratch)
            save_generation_config(job, model, corpus.train, tokenizer(), scratch)
        if corpus.processor is not None and corpus.image_source is not None:
            corpus.processor.save(scratch)
            _write_caption_settings(job, corpus.image_source, tokenizer(), scratch)
        _describe(job, tokenizer, status, scratch)
    np.save(folder.trained_rows, np.unique(corpus.train.column("fingerprint")))
    if not spec.method.trains_base and corpus.encoder is None and corpus.processor is None:
        sides = (side for position in range(len(corpus.held_out)) for side in corpus.held_out.sides(position))
        if preferred := [side.tokens for side in sides if side.preferred]:
            save_examples(folder.held_out_tokens, preferred)


def _describe(job: Job, tokenizer: Callable[[], Any], status: CellStatus, folder: Path) -> None:
    """Write the prompt's form and the model card. The weights are worth more than either, so a failure is a note."""
    (folder / CARD_FILE).unlink(missing_ok=True)  # PEFT's is a blank form, with this machine's paths.
    with _noting_failure(PROMPT_FILE, status):
        form = training_form(job.spec, job.inputs)
        (form if form.kind == "text" else form.for_tokenizer(tokenizer())).save(folder)
    with _noting_failure(CARD_FILE, status):
        atomic.write_text(folder / CARD_FILE, model_card(status.draft, saved_form(folder), folder))


@contextmanager
def _noting_failure(name: str, status: CellStatus) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        status.draft.note(f"The weights were saved with no {name}. {one_line(error)}")


def _loads(tokenizer: Callable[[], Any], status: CellStatus) -> bool:
    """Whether the tokenizer loads. Training on token ids has not needed it, and must not be lost for want of it."""
    try:
        tokenizer()
    except InputError as why:
        status.draft.note(f"The weights were saved with no tokenizer. {why}")
        return False
    return True


def _write_caption_settings(job: Job, split: Split, tokenizer: Any, folder: Path) -> None:
    prompts, answers = zip(*map(split.store.question, split.usable[:_SAMPLED_EXAMPLES]), strict=True)
    vision, encoder = job.spec.vision, job.inputs.encoder
    if vision.id and encoder and encoder.is_local:
        vision = vision.model_copy(update={"id": str(encoder.folder)})
    images = split.pixels(with_images(split)[:_SAMPLED_EXAMPLES]) if job.inputs.model.takes_images else None
    SavedVision(
        vision=vision,
        encoder_revision=encoder.revision if encoder else None,
        is_chat=split.store.info.has_chat,
        prompt=prompts[0] if images is None and all(prompt == prompts[0] for prompt in prompts) else None,
        question=images.common_question() if isinstance(images, Images) else None,
        stops=stop_tokens(tokenizer, list(answers)),
        longest_answer=max(map(len, answers)),
    ).write(folder)
