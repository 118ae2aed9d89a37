"""The record of a sweep: its command and its cells, in `.sweeps/` beside them."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from lexp.results import atomic
from lexp.results.folder import read_record
from lexp.results.record import SCHEMA, Result

_FOLDER = ".sweeps"


class Member(BaseModel):
    """A cell as this sweep asked for it. Another sweep may have trained it, under other overrides and labels."""

    overrides: list[str]
    settings: dict[str, Any]
    """The settings that describe a cell and do not change its result, such as `name` and `label`."""

    other_names: list[str] = []
    """If the sweep asked for it under several names."""

    @property
    def names(self) -> list[str]:
        return [self.settings["name"], *self.other_names]

    def named(self, name: str) -> "Member":
        return Member(overrides=self.overrides, settings=self.settings | {"name": name})

    def describe(self, result: Result) -> Result:
        return result.model_copy(update={"overrides": self.overrides, "spec": result.spec | self.settings})


class SweepRecord(BaseModel):
    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    version: int = Field(default=SCHEMA, alias="schema")
    id: str
    """It stays when the command is repeated on the same inputs."""
    arguments: list[str] = []
    earlier_arguments: list[list[str]] = []
    """Those of other commands that asked for the same cells."""
    last_run_at: float
    tagged_at: float = 0
    """When its command last gave `tags`. Those of a later sweep win."""
    has_ended: bool = False
    """False while it runs, and after it was interrupted or ran out of budget."""
    cells: dict[str, Member] = {}
    """By identity."""

    @property
    def commands(self) -> list[list[str]]:
        """The arguments of each command that has run it, the latest first."""
        return [self.arguments, *self.earlier_arguments]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for member in self.cells.values() for name in member.names))


def sweep_file(output_dir: Path, sweep: str) -> Path:
    return output_dir / _FOLDER / f"{sweep}.json"


def read_sweep(output_dir: Path, sweep: str) -> SweepRecord | None:
    return read_record(sweep_file(output_dir, sweep), SweepRecord)


def read_sweeps(output_dir: Path) -> list[SweepRecord]:
    found = (read_record(file, SweepRecord) for file in sorted(output_dir.glob(f"{_FOLDER}/*.json")))
    return [record for record in found if record is not None]


def write_sweep(output_dir: Path, record: SweepRecord) -> None:
    file = sweep_file(output_dir, record.id)
    file.parent.mkdir(exist_ok=True)
    atomic.write_text(file, record.model_dump_json() + "\n")
