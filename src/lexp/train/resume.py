"""Decide where a cell's training starts, and bring its folder back to that step."""

from collections.abc import Callable
from pathlib import Path

from lexp.results import lines
from lexp.results.folder import CellFolder
from lexp.spec.errors import InputError
from lexp.spec.inputs import Continued
from lexp.train import checkpoint_files


def rewind(folder: CellFolder, continued: Continued | None, note: Callable[[str], None]) -> Path | None:
    """The checkpoint to start from, if there is one."""
    step, checkpoint = checkpoint_files.latest_whole(folder.checkpoints, note)
    for at, file in checkpoint_files.numbered(folder.checkpoints, "best").items():
        if at > step:
            file.unlink()
    for file in (folder.steps_file, folder.series_file):
        lines.cut_after(file, step if checkpoint else -1)
    if checkpoint is not None:
        print(f"Resuming after step {step}, from {checkpoint}.")
    elif continued is not None:
        checkpoint = _opening_checkpoint(folder, continued)
    return checkpoint


def _opening_checkpoint(folder: CellFolder, continued: Continued) -> Path:
    """Another cell's weights, optimizer and position, without its measurements."""
    if reason := checkpoint_files.why_damaged(continued.checkpoint):
        raise InputError(f"continue_from: {continued.checkpoint} is damaged ({reason}).")
    state = checkpoint_files.load(continued.checkpoint, mmap=True)
    state |= {"callbacks": {}, "evaluation_due": True, "stopped_early": False, "first_step": continued.step}
    opening = folder.checkpoints / f"step-{continued.step}.ckpt"
    checkpoint_files.save(state, opening)
    return opening
