"""A cell's model and data, found on this machine and pinned to their content."""

from pathlib import Path

from pydantic import BaseModel


class ModelFiles(BaseModel):
    folder: Path | None = None
    """None for a model that is built from its architecture alone."""
    revision: str | None = None
    """The hub's commit, or a hash of a local folder."""

    @property
    def is_local(self) -> bool:
        return self.revision is not None and self.revision.startswith("local-")


class DataFile(BaseModel):
    path: Path
    digest: str


class Inputs(BaseModel):
    model: ModelFiles
    train: list[DataFile]
    held_out: list[DataFile] = []

    def content(self) -> dict[str, object]:
        """What these inputs hold, whatever their paths."""
        return {
            "model": self.model.revision,
            "train": [file.digest for file in self.train],
            "held_out": [file.digest for file in self.held_out],
        }
