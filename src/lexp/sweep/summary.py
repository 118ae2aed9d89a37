"""Compare a sweep's cells, and write the report to disk and to MLflow."""

import os
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import Timeout

from lexp.report.commands import PLAIN_LEXP, Invocation
from lexp.report.comparison import Comparison, damage_warnings
from lexp.report.entries import Run
from lexp.report.page import render_page
from lexp.results import atomic
from lexp.results.folder import cell_lock
from lexp.sweep.runner import Outcome
from lexp.tracking.forwarder import Forwarder
from lexp.utils.digest import digest

_LOCK_WAIT_SEC = 10


def compare(outcomes: Sequence[Outcome]) -> Comparison:
    """Compare the outcomes. A skipped cell is shown with this command's overrides, whichever command trained it."""
    runs = []
    for outcome in outcomes:
        cell, result = outcome.cell, outcome.result
        environment = {key: value for key, value in result.environment.items() if key != "global_batch_asked"}
        as_asked = {
            "overrides": cell.overrides,
            "spec": cell.recorded_spec(),
            "notes": list(dict.fromkeys([*cell.notes(), *result.notes])),
            "environment": environment | cell.raised_batch(),
        }
        runs.append(Run(outcome.folder, result.model_copy(update=as_asked)))
    return Comparison(runs, damage_warnings(runs))


def write_report(
    comparison: Comparison, forwarder: Forwarder, warn: Callable[[str], None], invocation: Invocation = PLAIN_LEXP
) -> Path | None:
    """Write the report and return its path. A failure is only a warning, since the results are safe without it."""
    try:
        return _write_and_attach(comparison, forwarder, invocation)
    except OSError as error:
        warn(f"The report could not be written ({error.strerror}); lexp report makes it later.")
        return None


def _write_and_attach(comparison: Comparison, forwarder: Forwarder, invocation: Invocation) -> Path:
    """Write the page, and attach it to the best cell's run alone, since it is megabytes long."""
    best = (comparison.ranking or comparison.entries)[0].runs[0]
    output_dir, cells = best.folder.path.parent, sorted(run.result.cell for e in comparison.entries for run in e.runs)
    name = re.sub(r"[^\w.-]+", "-", best.result.spec["name"]).strip(".-")[:40]
    page = output_dir / "reports" / f"{name}-{digest(cells)[:8]}.html"
    page.parent.mkdir(exist_ok=True)
    with cell_lock(output_dir, page.stem):
        atomic.write_text(page, render_page(comparison, invocation=invocation))
    if len(cells) == 1:  # Its run says all that the page does.
        return page
    # If another sweep is training that cell again, this page no longer describes it.
    with suppress(Timeout), cell_lock(output_dir, best.result.cell).acquire(timeout=_LOCK_WAIT_SEC):
        with atomic.replacing(best.folder.report_file) as scratch:
            try:
                os.link(page, scratch)
            except OSError:
                shutil.copy(page, scratch)
        forwarder.attach_report(best.folder, best.result.spec["name"])
    return page
