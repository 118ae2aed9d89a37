"""Score the untrained model. It has a process of its own, so that no cell's time or memory includes it."""

from functools import cache, partial

from lightning.pytorch import seed_everything

from lexp.data.batches import HeldOutBatches
from lexp.data.corpus import load_corpus
from lexp.devices.precision import Placement
from lexp.evaluation.exam import Exam
from lexp.evaluation.losses import losses_on
from lexp.models.tokenizer import load_tokenizer
from lexp.ops.forward import Forward
from lexp.results import atomic
from lexp.results.folder import CellFolder
from lexp.results.record import Baseline
from lexp.spec.job import Job
from lexp.train.assemble import base_model
from lexp.train.scoring import final_scores


def score_untrained(job: Job) -> None:
    spec, placement = job.spec, Placement.of(job.spec)
    tokenizer = cache(partial(load_tokenizer, spec.model, job.inputs.model))
    corpus = load_corpus(spec, job.inputs, tokenizer)
    seed_everything(spec.seed, verbose=False)
    forward = Forward(base_model(job, placement, trained=False).eval(), placement)
    exam = Exam(spec, corpus, tokenizer()) if spec.generates else None
    scores, _ = final_scores(forward, corpus, exam, 1, print)
    baseline = Baseline(held_out=losses_on(forward, HeldOutBatches(corpus.held_out, 1)), scores=scores)
    atomic.write_text(CellFolder(job.folder).baseline_file, baseline.model_dump_json())
