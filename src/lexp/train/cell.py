"""Train one cell, and turn however that ends into its result."""

import signal
import time
import traceback
from contextlib import suppress
from functools import partial
from typing import NoReturn

from lexp.callbacks import FlopsMonitor, MemoryMonitor, PowerMonitor, ThroughputMonitor
from lexp.callbacks.memory import optimizer_bytes
from lexp.callbacks.monitor import log_metrics
from lexp.data.batches import Steps, with_images
from lexp.data.warnings import data_warnings
from lexp.devices.allocator import keep_freed_memory
from lexp.devices.memory import ResidentMemory, limit_memory, spill_threshold
from lexp.devices.precision import Placement
from lexp.evaluation.evaluator import Evaluator
from lexp.models.prequantised import stored_format_notes
from lexp.results import atomic, lines
from lexp.results.folder import CellFolder
from lexp.results.metrics import EVAL_ACCURACY_SERIES, RATES
from lexp.results.pace import uneven_pace
from lexp.results.record import Phase
from lexp.results.units import show_bytes
from lexp.runtime.heartbeat import Heartbeat
from lexp.runtime.job import Job
from lexp.spec.schema import Spec
from lexp.train.assemble import assemble, build_method, build_strategy, load_examples
from lexp.train.caveats import caveats, conditions, impossible_mfu
from lexp.train.checkpoint.best import BestEvaluation
from lexp.train.checkpoint.callback import Checkpoints
from lexp.train.checkpoint.files import rewind
from lexp.train.early_end import PausedError, PauseForSearch, TrialTimer
from lexp.train.failures import DivergedError, classify, lost_peer
from lexp.train.module import LanguageModel
from lexp.train.profile import Profile
from lexp.train.scoring import SourceLosses, ValidationAccuracy, final_scores, losses_over, record_scores
from lexp.train.status import CellStatus
from lexp.train.stop_tokens import untrained_stop_notes
from lexp.train.trainer import build_trainer
from lexp.train.weights import save_weights
from lexp.utils import user_code
from lexp.utils.secrets import secrets_in


def run_cell(job: Job, heartbeat: Heartbeat) -> NoReturn:
    has_peers = job.spec.ranks > 1
    status = CellStatus(
        CellFolder(job.folder),
        secrets_in(job.spec.model_dump()),
        job.dims.is_rank_zero,
        heartbeat if has_peers else None,
    )
    try:
        _train(job, status)
    except PausedError as paused:
        status.finish("pruned", str(paused))
    except BaseException as error:
        with suppress(OSError):  # The log may be on a full disk.
            traceback.print_exc()
        status.finish(*classify(error), lost_peer=lost_peer(error))
    status.finish("ok")


def _train(job: Job, status: CellStatus) -> None:
    spec, folder, strategy = job.spec, CellFolder(job.folder), build_strategy(job)
    corpus, tokenizer = load_examples(job)
    evaluator = Evaluator(spec, corpus, tokenizer()) if spec.generates else None
    steps = Steps(corpus.train, spec)
    status.draft.environment |= conditions(job, corpus, evaluator) | {"budget": steps.budget}
    warnings = data_warnings(spec, job.inputs, corpus, tokenizer)
    for note in warnings + stored_format_notes(spec, job.inputs.model) + caveats(spec):
        status.draft.note(note)

    status.enter(Phase.LOADING)
    memory = MemoryMonitor()
    _limit_memory(spec, status, memory.resident)
    method = build_method(spec)
    inspect = partial(untrained_stop_notes, job, split=corpus.train, tokenizer=tokenizer)
    assembled = assemble(job, method, corpus, status.draft.note, strategy, inspect=inspect)
    job.inputs.check_weights_unchanged()
    for note in evaluator.class_warnings() + evaluator.position_warnings(strategy.forward.model) if evaluator else []:
        status.draft.note(note)
    module = LanguageModel(assembled, method, corpus, spec, status.draft.note)
    status.draft.dimensions = assembled.dimensions
    status.measure(assembled.parameters)
    if spec.hardware.kind == "cpu":
        keep_freed_memory()

    final_step = _fit(job, module, memory, status, evaluator)
    if strategy.replicas_differ():
        status.draft.note(
            "The replicas' weights drifted apart, so this is not one model's result. An optimizer, method or callback "
            "that draws random numbers must draw the same on every rank."
        )
    held = {"weight_bytes": strategy.weight_bytes(), "optimizer_bytes": optimizer_bytes(module.trainer)}
    if strategy.dims.is_rank_zero:
        _summarise(module, folder, status)
    if (corpus.encoder or corpus.processor) and len(with_images(corpus.held_out)) > 1 and not spec.trial:
        # This is no higher than the held-out loss if the model has learned the captions and ignores the images.
        shuffled = losses_over(strategy, corpus.held_out, spec.batch, wrong_images=True)
        status.measure({"eval_loss_shuffled": shuffled.mean})
    if (evaluator or corpus.unrelated) and not spec.trial:
        started = time.perf_counter()
        scores = final_scores(strategy, corpus, evaluator, spec.batch, status.enter)
        status.measure({"scoring_time_sec": time.perf_counter() - started})
        strategy.broadcast_result(partial(record_scores, folder, status, *scores))
    if evaluator and evaluator.own and final_step == module.steps.total:
        log_metrics(module.trainer, {EVAL_ACCURACY_SERIES: status.draft.metrics["eval_accuracy"]})
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Saving the result takes no longer than a checkpoint would.
    if spec.save_weights:
        status.enter(Phase.SAVING)
        model = strategy.model_to_save()
        strategy.broadcast_result(partial(save_weights, job, method, model, corpus, tokenizer, status))
    elif strategy.dims.is_rank_zero:
        atomic.remove(folder.random_base)
    _record_memory(spec, status, memory.summary(), strategy.all_gather_object(held | memory.of_this_rank()))


def _limit_memory(spec: Spec, status: CellStatus, resident: ResidentMemory) -> None:
    device, limit = Placement.of(spec).device, spec.memory_limit or None
    if (threshold := spill_threshold(device)) is not None and (limit is None or threshold < limit):
        limit = threshold
        status.draft.note(
            "Under WSL the driver would spill into host memory, so the allocator was capped at the GPU's free memory."
        )
    if limit is not None:
        limit_memory(device, limit, resident, partial(_stop_over_limit, status, spec))


def _record_memory(
    spec: Spec, status: CellStatus, summary: dict[str, float | None], ranks: list[dict[str, int]]
) -> None:
    """Record the memory metrics, and enforce the limit. `summary` also covers earlier attempts."""
    most = max(summary["memory_reserved_max_bytes"] or 0, *(rank["memory_reserved_max_bytes"] for rank in ranks))
    status.measure(summary | {"memory_reserved_max_bytes": most})
    if spec.strategy.engine != "auto":
        status.draft.ranks = ranks
    if spec.memory_limit and most > spec.memory_limit:
        _stop_over_limit(status, spec, most)


def _fit(
    job: Job, module: LanguageModel, memory: MemoryMonitor, status: CellStatus, evaluator: Evaluator | None
) -> int:
    """Train, from a checkpoint if there is one. Return the step whose weights the module is left with."""
    spec, folder, strategy = job.spec, CellFolder(job.folder), module.strategy
    checkpoint = strategy.broadcast_result(partial(rewind, folder, job.inputs.continued, status.draft.note))
    status.enter(Phase.STARTING, steps=module.steps.total)
    checkpoints, best = Checkpoints(spec, folder, status, strategy), BestEvaluation(spec, folder.checkpoints, status)
    flops = FlopsMonitor(job.peak_tflops, spec.hardware.peak_tflops.get("fp8"))
    monitors = [ThroughputMonitor(), PowerMonitor(status.draft.note), flops, memory]
    own = [user_code.instantiate(callback) for callback in spec.callbacks.values() if callback]
    scoring = [ValidationAccuracy(evaluator)] if evaluator and evaluator.own else []
    profile = [Profile(folder.profile, status)] if spec.profile and strategy.dims.is_rank_zero else []
    pause = [PauseForSearch(job.pause_at, folder, status, checkpoints, memory)] if job.pause_at else []
    by_source = [SourceLosses(sizes)] if (sizes := module.corpus.held_out_sizes) and not status.draft.timed_for else []
    callbacks = [checkpoints, *pause, status, *scoring, *by_source, best, *own, *monitors, *profile]
    most_steps = module.steps.planned // 4 + 1 if status.draft.timed_for else None
    callbacks += [TrialTimer(spec.trial, most_steps)] if spec.trial else []
    trainer = build_trainer(spec, strategy, folder, module.steps.total, callbacks)
    try:
        trainer.fit(module, ckpt_path=checkpoint, weights_only=True)
    finally:
        if not status.draft.timed_for:
            status.measure({"eval_loss_before": module.eval_loss_before} | module.ranking_before)
        for monitor in monitors:
            status.measure(monitor.summary())
        for losses in by_source:
            status.measure(losses.summary())
        if spec.precision.emulated:
            status.measure(dict.fromkeys(RATES))
    if evaluator and (spec.checkpoint_every or spec.checkpoint_interval):  # Answering the test set may take hours.
        checkpoints.save(trainer)
    if spec.keep_checkpoints:
        checkpoints.save(trainer, folder.final_checkpoint)
    return best.conclude(module)


def _summarise(module: LanguageModel, folder: CellFolder, status: CellStatus) -> None:
    steps = lines.read(folder.steps_file)
    for note in filter(None, (uneven_pace(steps), impossible_mfu(module.spec, status.draft.metrics))):
        status.draft.note(note)
    if status.draft.timed_for:  # Its few steps say nothing of quality.
        return
    status.measure({"train_loss": lines.mean_loss(steps), "eval_loss": module.held_out.mean} | module.held_out.metrics)
    if module.held_out.ranked_by != "eval_loss":
        status.draft.environment["ranked_by"] = module.held_out.ranked_by
    status.measure(module.held_out.by_source("eval_loss", module.corpus.held_out_sizes))
    atomic.write_text(folder.held_out_file, module.held_out.model_dump_json(exclude_defaults=True))
    # Overfitting raises only the held-out loss. A blown-up run has raised its training loss too.
    before, latest = module.eval_loss_before or 0.0, lines.mean_loss(steps[-max(1, len(steps) // 10) :])
    if min(module.held_out.mean, latest) > 2 * before + 1:
        raise DivergedError(f"The held-out loss rose from {before:.3g} to {module.held_out.mean:.3g}. Try a lower lr.")
    if not module.spec.trial and (why := module.strategy.task.why_diverged(module.held_out)):
        raise DivergedError(why)


def _stop_over_limit(status: CellStatus, spec: Spec, held: float) -> NoReturn:
    limit = show_bytes(spec.memory_limit or 0)
    status.finish("oom", f"Memory reached {show_bytes(held)}, over the memory_limit of {limit}.")
