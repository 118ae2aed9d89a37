"""What must be equal for two cells' scores to be compared."""

from typing import Any

from lexp.data.corpus import Corpus
from lexp.evaluation.exam import Exam
from lexp.spec.job import Job


def conditions(job: Job, corpus: Corpus, exam: Exam | None) -> dict[str, Any]:
    """For a result's environment."""
    found: dict[str, Any] = {
        "held_out": corpus.held_out.fingerprint,
        "training_data": corpus.train.fingerprint,
        "tokenizer": job.inputs.model.tokenizer,
    }
    if exam is not None:
        asked = corpus.test or corpus.held_out
        found |= {"questions": asked.fingerprint, "scorer": exam.scorer, "max_new_tokens": exam.max_new_tokens}
    # A result that names no sample used the whole text, or, before there were samples, its first rows.
    if corpus.unrelated is not None and corpus.unrelated.is_sample:
        found["unrelated"] = corpus.unrelated.fingerprint
    return found
