"""Run sweeps and read their results from Python."""

import warnings
from collections.abc import Iterable, Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pandas import DataFrame

    from lexp.results.folder import CellFolder
    from lexp.results.record import Result


def run(*overrides: str | PathLike[str] | Sequence[str]) -> "DataFrame":
    """Run a sweep as `lexp -m OVERRIDES` does, and return a row for each cell, as `load_results` gives them.

    Each override is a `key=value` string or a file of settings, and lists of them are taken too.
    A mistake raises `InputError`. A cell that fails raises nothing: its row has its `status` and `error`.
    """
    from lexp.cli.compose import composing
    from lexp.cli.launch import launch, open_sweep
    from lexp.sweep.journal import member
    from lexp.sweep.summary import compare, write_report
    from lexp.utils.errors import InputError
    from lexp.utils.secrets import redact

    lists = ([fspath(given)] if isinstance(given, str | PathLike) else given for given in overrides)
    words = [word for given in lists for word in given if word != "-m"]
    try:
        with composing(words) as composer, open_sweep() as sweep, sweep.display as display:
            launch(composer, sweep)
            outcomes = sweep.outcomes
            if len(outcomes) > 1 and (page := write_report(compare(outcomes), sweep.forwarder, display.warn)):
                display.say(f"The report is {page}")
    except InputError as mistake:
        raise InputError(redact(str(mistake))) from None
    as_asked = ((each.folder, member(each.cell).describe(each.result)) for each in outcomes)
    return _frame(as_asked, sweep.journal.id)


def load_results(
    *paths: str | PathLike[str], name: str | None = None, sweep: str | None = None, source: str | None = None
) -> "DataFrame":
    """Return a row for each finished cell at or below `paths` (by default `multirun`).

    `name` keeps the cells of sweeps with that name, `sweep` those of one sweep (the start of its id, or `latest`), and
    `source` the imports of one format. A path may also be `best`, `NAME/best` or the start of a cell's id.

    The columns are `status`, `error`, the settings (`method`, `batch`, `lora.rank`, ...), the metrics, what a search
    did (`lr_auto`, `only_timed`, `undecided`, `stopped_at_step`, `stopped_eval_loss`), `overrides`, `notes`,
    `mlflow_run_id`, `folder`, `name`, `label`, `sweep` and `date` (its start, in UTC). Preference cells add
    `ranked_by` and `stopped_preference_error`.
    A cell whose result is damaged has no row, and gives a warning.
    """
    from lexp.results.damage import left_out
    from lexp.sweep.catalog import select
    from lexp.sweep.lookup import find_cell
    from lexp.utils.locations import DEFAULT_OUTPUT_DIR

    roots = [find_cell(fspath(path), DEFAULT_OUTPUT_DIR).path for path in paths]
    roots = roots or list(filter(Path.exists, [DEFAULT_OUTPUT_DIR]))
    finished, damaged, chosen = select(roots, name, sweep, source)
    for folder in damaged:
        warnings.warn(left_out(folder), stacklevel=2)
    return _frame(finished.items(), chosen.record.id if chosen else None)


def _frame(cells: Iterable[tuple["CellFolder", "Result"]], sweep: str | None) -> "DataFrame":
    """`sweep` is the one that selected the cells. Without it, each row names the sweep that trained it."""
    from pandas import DataFrame, to_datetime

    from lexp.results.labels import title_of
    from lexp.results.metrics import METRICS
    from lexp.results.ranking import ranking_columns
    from lexp.results.record import SEARCH_COLUMNS, search_columns
    from lexp.spec.keys import flat_settings

    rows = []
    settings: dict[str, object] = {}
    metrics: dict[str, object] = dict.fromkeys(METRICS)
    ranking: dict[str, object] = {}
    about = ["overrides", "notes", "mlflow_run_id"]
    where = ["folder", "name", "label", "sweep", "date"]
    for cell, result in cells:
        settings |= (own := flat_settings(result.spec))
        metrics |= result.metrics
        described = result.model_dump(include={"status", "error", *about})
        ranking |= (ranked := ranking_columns(result))
        label = result.spec.get("label") or title_of(result)
        values = str(cell.path), result.spec["name"], label, sweep or result.sweep, result.started_at
        found = dict(zip(where, values, strict=True))
        rows.append(described | own | result.metrics | search_columns(result) | ranked | found)
    columns = ["status", "error", *settings, *metrics, *SEARCH_COLUMNS, *ranking, *about, *where]
    stopped = [name for name in (*SEARCH_COLUMNS, *ranking) if name.startswith("stopped_")]
    frame = DataFrame(rows, columns=columns).astype(dict.fromkeys([*metrics, *stopped, "date"], float))
    frame["date"] = to_datetime(frame["date"], unit="s", utc=True)
    return frame
