"""Train one cell, and turn however that ends into its result."""

import errno
import traceback
from functools import cache, partial
from typing import NoReturn

from lightning.pytorch.utilities.exceptions import SIGTERMException

from lexp.callbacks import FlopsMonitor, MemoryMonitor, ThroughputMonitor
from lexp.data.corpus import load_corpus
from lexp.devices.memory import is_out_of_memory, limit_memory
from lexp.devices.precision import Placement
from lexp.models.structure import count_parameters
from lexp.models.tokenizer import load_tokenizer
from lexp.results import atomic, lines
from lexp.results.folder import CellFolder
from lexp.results.pace import uneven_pace
from lexp.results.record import Status
from lexp.results.units import show_bytes
from lexp.spec import user_code
from lexp.spec.errors import InputError, UnsupportedError, one_line
from lexp.spec.job import Job
from lexp.spec.schema import Spec
from lexp.spec.secrets import secrets_in
from lexp.train.assemble import assemble, build_method
from lexp.train.module import DivergedError, LanguageModel
from lexp.train.optimizer import optimizer_notes
from lexp.train.status import CellStatus
from lexp.train.trainer import build_trainer

_LESS_MEMORY = "Try a smaller batch, memory=recompute or method=qlora."


def run_cell(job: Job) -> NoReturn:
    status = CellStatus(CellFolder(job.folder), secrets_in(job.spec.model_dump()))
    try:
        _train(job, status)
    except BaseException as error:
        traceback.print_exc()
        status.finish(*_classify(error))
    status.finish("ok")


def _train(job: Job, status: CellStatus) -> None:
    spec, folder = job.spec, CellFolder(job.folder)
    tokenizer = cache(partial(load_tokenizer, spec.model, job.inputs.model))
    corpus = load_corpus(spec, job.inputs, tokenizer)
    status.draft.environment["held_out"] = corpus.held_out.fingerprint
    for note in corpus.warnings(spec.seq_len) + optimizer_notes(spec):
        status.draft.note(note)

    status.enter("loading the model")
    memory = MemoryMonitor()
    if spec.memory_limit:
        on_excess = partial(_stop_over_limit, status, spec)
        limit_memory(Placement.of(spec).device, spec.memory_limit, memory.resident, on_excess)
    method = build_method(spec)
    module = LanguageModel(assemble(job, method, corpus.longest, status.draft.note), corpus, spec)
    status.measure(count_parameters(module.model))
    status.enter("starting", module.steps.total)

    monitors = [ThroughputMonitor(), FlopsMonitor(job.peak_tflops), memory]
    own = [user_code.instantiate(callback) for callback in spec.callbacks.values() if callback]
    for file in (folder.steps_file, folder.series_file):
        file.unlink(missing_ok=True)
    try:
        build_trainer(spec, folder, module.steps.total, [status, *own, *monitors]).fit(module)
    finally:
        status.measure({"eval_loss_before": module.eval_loss_before})
        for monitor in monitors:
            status.measure(monitor.summary())
    _summarise(module, folder, status)

    status.enter("saving")
    with atomic.replacing(folder.weights) as scratch:
        method.save(module.model, scratch)
        status.measure({"file_size_bytes": sum(file.stat().st_size for file in scratch.glob("*.safetensors"))})
        tokenizer().save_pretrained(scratch)
    status.measure(memory.summary())
    if spec.memory_limit and (held := status.draft.metrics["memory_reserved_max_bytes"] or 0) > spec.memory_limit:
        _stop_over_limit(status, spec, held)


def _summarise(module: LanguageModel, folder: CellFolder, status: CellStatus) -> None:
    steps = lines.read(folder.steps_file)
    status.measure({"train_loss": _mean_loss(steps), "eval_loss": module.held_out.mean})
    atomic.write_text(folder.held_out_file, module.held_out.model_dump_json())
    if uneven := uneven_pace(steps):
        status.draft.note(uneven)
    # Overfitting raises only the held-out loss. A blown-up run has raised its training loss too.
    before, latest = module.eval_loss_before or 0.0, _mean_loss(steps[-max(1, len(steps) // 10) :])
    if min(module.held_out.mean, latest) > 2 * before + 1:
        raise DivergedError(f"The held-out loss rose from {before:.3g} to {module.held_out.mean:.3g}. Try a lower lr.")


def _mean_loss(steps: list[lines.Line]) -> float:
    return float(sum(s["loss"] * s["trained_tokens"] for s in steps) / sum(s["trained_tokens"] for s in steps))


def _stop_over_limit(status: CellStatus, spec: Spec, held: float) -> NoReturn:
    limit = show_bytes(spec.memory_limit or 0)
    status.finish("oom", f"Memory reached {show_bytes(held)}, over the memory_limit of {limit}. {_LESS_MEMORY}")


def _classify(error: BaseException) -> tuple[Status, str]:
    if is_out_of_memory(error):
        return "oom", f"{one_line(error, 200)} {_LESS_MEMORY}"
    if isinstance(error, DivergedError):
        return "diverged", str(error)
    if isinstance(error, UnsupportedError):
        return "unsupported", str(error)
    if isinstance(error, SIGTERMException | KeyboardInterrupt):
        return "interrupted", "Stopped by a signal."
    if isinstance(error, InputError):
        return "failed", str(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "failed", "The disk is full."
    return "failed", one_line(error)
