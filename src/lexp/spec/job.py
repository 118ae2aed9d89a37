"""What a worker process is asked to do."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from lexp.spec.inputs import Inputs
from lexp.spec.schema import Spec


class Job(BaseModel):
    task: Literal["prepare", "baseline", "train"]
    """`prepare` checks the inputs and tokenises them, `baseline` scores the untrained model, `train` runs the cell."""
    spec: Spec
    inputs: Inputs
    folder: Path
    peak_tflops: float | None = None
    """Measured once by `prepare`, so that every cell's MFU has the same denominator."""


class Prepared(BaseModel):
    """The answer to `prepare`."""

    error: str | None = None
    summary: str = ""
    accuracy: str = ""
    warnings: list[str] = []
    parameters: int = 0
    trainable: int = 0
    peak_tflops: float | None = None

    @staticmethod
    def file_in(folder: Path) -> Path:
        return folder / "prepared.json"
