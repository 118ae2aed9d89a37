"""Keep a running sweep's record up to date."""

import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from lexp.cell.cell import Cell
from lexp.results.folder import NewerSchemaError, cell_lock
from lexp.results.sweeps import Member, SweepRecord, read_sweep, read_sweeps, write_sweep
from lexp.utils.digest import digest
from lexp.utils.locations import user_path
from lexp.utils.secrets import redact_overrides, redact_settings

_DESCRIBING = {"name", "label", "tags", "search"}


class Journal:
    def __init__(self) -> None:
        self.id: str | None = None
        """None until the first cells are known."""
        self.arguments: Sequence[str] = ()
        self.draws_cells = False
        """Whether a sweeper plugin chooses the cells one at a time, so that the first says little of the rest."""
        self.records: dict[Path, SweepRecord] = {}
        """By output folder."""
        self._recorded = 0

    def id_of(self, cells: Collection[Cell]) -> str:
        """The id of the sweep that asks for these cells."""
        asked = {(cell.identity, cell.spec.name, cell.spec.search, cell.request.lr_auto) for cell in cells}
        return digest([sorted(asked), self.draws_cells and redact_overrides(self.arguments)])[:8]

    def has_ended_before(self, output_dir: str) -> bool:
        """Whether this command has run to its end in that folder."""
        arguments = redact_overrides(self.arguments)
        with suppress(NewerSchemaError):
            return any(each.has_ended and arguments in each.commands for each in read_sweeps(user_path(output_dir)))
        return False

    def record(self, cells: Collection[Cell], has_ended: bool = False) -> None:
        """Store the sweep's cells so far. Their earlier tags stay, as do an earlier run's cells until it ends."""
        if not cells or (len(cells) == self._recorded and not has_ended):
            return
        self.id, arguments = self.id or self.id_of(cells), redact_overrides(self.arguments)
        for output_dir in {cell.output_dir for cell in cells}:
            members: dict[str, Member] = {}
            for own in (cell for cell in cells if cell.output_dir == output_dir):
                if own.spec.name not in (first := members.setdefault(own.identity, member(own))).names:
                    first.other_names.append(own.spec.name)
            with cell_lock(output_dir, f"sweep-{self.id}"):
                earlier = read_sweep(output_dir, self.id) or SweepRecord(id=self.id, last_run_at=0)
                has_tags = any(each.settings["tags"] for each in members.values())
                for cell in members.keys() & earlier.cells.keys():
                    settings = members[cell].settings
                    settings["tags"] = earlier.cells[cell].settings.get("tags", {}) | settings["tags"]
                # A search that was broken off may have tried cells that a whole one does not.
                kept = earlier.cells if self.draws_cells or not has_ended else {}
                self.records[output_dir] = record = SweepRecord(
                    id=self.id,
                    arguments=arguments,
                    earlier_arguments=[each for each in earlier.commands if each and each != arguments],
                    last_run_at=time.time(),
                    tagged_at=time.time() if has_tags else earlier.tagged_at,
                    has_ended=has_ended,
                    cells=kept | members,
                )
                write_sweep(output_dir, record)
        self._recorded = len(cells)


def member(cell: Cell) -> Member:
    settings = redact_settings(cell.spec.model_dump(mode="json", include=_DESCRIBING))
    return Member(overrides=cell.overrides, settings=settings)
