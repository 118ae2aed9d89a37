"""A run's tags: lexp's own, and those that later commands may change: its folder, its sweeps and the user's."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from lexp.results.folder import CellFolder, NewerSchemaError
from lexp.results.record import Result
from lexp.results.sweeps import Member, SweepRecord, read_sweeps
from lexp.spec.keys import flatten
from lexp.utils.digest import digest

UID_TAG = "lexp.uid"
DELIVERED_TAG = "lexp.delivered"
"""Set last, to the result's end time, so that a delivery cut short is taken up again."""
LABELLED_TAG = "lexp.labelled"
"""A hash of the labels last sent. While they stay the same nothing is sent, and edits made in MLflow stay."""
MAX_VALUE_LENGTH = 5000
_SWEEPS_TAG = "sweeps"
_LABEL_TAGS = ("folder", _SWEEPS_TAG)
_SET_BY_MLFLOW = ("mlflow.loggedArtifacts",)


def sweep_filter(sweep: str) -> str:
    """The search that finds a sweep's runs."""
    return f"tags.{_SWEEPS_TAG} LIKE '%{sweep}%'"


@lru_cache(maxsize=4096)
def valid_name(name: str) -> str:
    """Replace the characters that MLflow forbids in a name, and anything that reads as a relative path."""
    parts = [part.strip(".") or "_" for part in re.sub(r"[^\w/.\- :]", "_", name).split("/")]
    return "/".join(parts)[:250]


def own_tags(record: Result, finished: bool) -> dict[str, str]:
    found = _own_tags(record, finished).items()
    return {valid_name(key): str(value)[:MAX_VALUE_LENGTH] for key, value in found if value is not None}


def _own_tags(record: Result, finished: bool) -> dict[str, object]:
    remarks = [*([record.error] if record.error else []), *record.notes]
    return flatten(record.environment) | {
        "cell": record.cell,
        "sweep": record.sweep,
        "status": record.status if finished else "running",
        "error": record.error or "",
        "stopped_at_step": record.stop.step if record.stop else "" if record.pauses else None,
        "timed_for": record.timed_for,
        # Indented, so that Markdown shows the text as it is.
        "mlflow.note.content": "\n".join(f"    {line}" for remark in remarks for line in remark.splitlines()),
    }


def with_earlier_sweeps(labels: Mapping[str, str], on_run: Mapping[str, str]) -> dict[str, str]:
    """Keep the sweeps that the run has, since one that started after this process is not among its labels."""
    sweeps = dict.fromkeys([*on_run.get(_SWEEPS_TAG, "").split(), *labels[_SWEEPS_TAG].split()])
    return {**labels, _SWEEPS_TAG: " ".join(sweeps)[-MAX_VALUE_LENGTH:]}


class Labeller:
    """Make a run's labels from the sweeps' records, so that they can be made again for any store."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._sweeps: dict[Path, dict[str, SweepRecord]] = {}
        self._resolved = cache(Path.resolve)

    def update(self, output_dir: Path, sweep: SweepRecord) -> None:
        self._sweeps_in(output_dir)[sweep.id] = sweep

    def experiments(self, folder: CellFolder, record: Result) -> list[str]:
        """Every `name` under which the cell was trained or skipped."""
        asked = [member.settings["name"] for _, member in self._members(folder, record)]
        return list(dict.fromkeys([record.spec["name"], *asked]))

    def labels(self, folder: CellFolder, record: Result, experiment: str) -> dict[str, str]:
        """The tags for the folder, the sweeps and the user's `tags`, of which the latest command's win."""
        trained_here = record.spec["name"] == experiment
        tags, sweeps = dict(record.spec.get("tags", {})) if trained_here else {}, []
        for sweep, member in self._members(folder, record):
            if member.settings["name"] == experiment:
                tags |= member.settings.get("tags", {})
            if member.settings["name"] == experiment or (trained_here and sweep.id == record.sweep):
                sweeps.append(sweep.id)
        labels = {self._stored_as(key, record): str(value)[:MAX_VALUE_LENGTH] for key, value in tags.items()}
        path = self._resolved(folder.path.parent) / folder.path.name
        labels |= {"folder": str(path), _SWEEPS_TAG: " ".join(sorted(sweeps))}
        return labels | {LABELLED_TAG: digest(labels)[:12]}

    def _stored_as(self, key: str, record: Result) -> str:
        name = valid_name(key)
        if name in (*_own_tags(record, True), *_LABEL_TAGS, *_SET_BY_MLFLOW) or name.startswith("lexp."):
            name = valid_name(f"user.{name}")
            self._warn(f"lexp has a tag '{key}' of its own, so yours is '{name}' in MLflow.")
        elif name != key:
            self._warn(f"MLflow takes no tag named '{key}', so it is '{name}' there.")
        return name

    def _members(self, folder: CellFolder, record: Result) -> list[tuple[SweepRecord, Member]]:
        """The sweeps that have this cell. A folder that was renamed, or set aside for a rerun, is in none."""
        if not folder.path.name.endswith(f"-{record.cell}"):
            return []
        sweeps = [each for each in self._sweeps_in(folder.path.parent).values() if record.cell in each.cells]
        return [(each, each.cells[record.cell]) for each in sorted(sweeps, key=lambda each: each.tagged_at)]

    def _sweeps_in(self, output_dir: Path) -> dict[str, SweepRecord]:
        if output_dir not in self._sweeps:
            self._sweeps[output_dir] = {}
            with suppress(NewerSchemaError):
                self._sweeps[output_dir] = {sweep.id: sweep for sweep in read_sweeps(output_dir)}
        return self._sweeps[output_dir]
