"""A cell's model and training in this process, which is quicker than a worker where there are many cases."""

import signal

import torch

from lexp.cell.cell import Cell
from lexp.cell.inputs import InputFinder
from lexp.data.corpus import load_corpus
from lexp.inference.saved import SavedModel
from lexp.models.tokenizer import load_tokenizer
from lexp.results.folder import CellFolder
from lexp.results.record import Progress, Result
from lexp.runtime.job import Job
from lexp.train import cell
from lexp.train.assemble import assemble, build_method
from lexp.train.reference import compute_reference
from lexp.train.status import CellStatus
from support.specs import CPU, requests, resolved


def job_for(command, folder):
    spec = resolved(command)
    folder.mkdir(exist_ok=True)
    return Job(kind="train", spec=spec, inputs=InputFinder().inputs(spec), folder=folder, peak_tflops=1)


def job_of_a_cell(command, folder):
    (request,) = requests(command)
    folder.mkdir(exist_ok=True)
    return Cell(request, InputFinder().inputs(request.spec), CPU, {}).job("train", folder, peak_tflops=1)


def with_reference(command, folder):
    """A job whose reference has been computed, as a sweep's executor would have it."""
    job = job_of_a_cell(command, folder)
    compute_reference(job.model_copy(update={"kind": "reference"}))
    return job


def assembled(job):
    """The forward pass, and the reasons for any fallback. The weights are nudged, since adapters start inert."""
    corpus = load_corpus(job.spec, job.inputs, lambda: load_tokenizer(job.spec.model, job.inputs.model))
    notes = []
    forward = assemble(job, build_method(job.spec), corpus, notes.append).strategy.forward
    with torch.no_grad():
        for parameter in forward.model.parameters():
            if parameter.requires_grad:
                parameter += 0.03 * torch.randn_like(parameter)
    return forward, notes


def train(job):
    folder, handler = CellFolder(job.folder), signal.getsignal(signal.SIGTERM)
    folder.write_progress(Progress(draft=Result()))
    status = CellStatus(folder, [])
    try:
        cell._train(job, status)
    finally:
        signal.signal(signal.SIGTERM, handler)
    return status.draft.metrics


def saved_by(job):
    """The adapter that a job has saved."""
    cell = CellFolder(job.folder)
    return SavedModel(str(cell.path), cell.weights, job.spec.model, job.inputs.model, cell, spec=job.spec)
