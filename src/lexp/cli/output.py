"""What commands print, and the file that `--out` names."""

import shlex
import shutil
import sys
from pathlib import Path

from lexp.results import atomic
from lexp.results.labels import short_path
from lexp.tracking.forwarder import Forwarder
from lexp.tracking.store import is_databricks, is_server
from lexp.tracking.tags import sweep_filter
from lexp.tracking.ui import search_page
from lexp.utils.errors import InputError
from lexp.utils.locations import DEFAULT_OUTPUT_DIR
from lexp.utils.printable import printable
from lexp.utils.secrets import redact


def say(*lines: str) -> None:
    """Print lines to standard output, with secrets redacted and control characters escaped."""
    print(*(printable(redact(line)) for line in lines), sep="\n", flush=True)


def remark(line: str) -> None:
    """`say` one line on standard error."""
    print(printable(redact(line)), file=sys.stderr)


def write_output(path: Path, text: str) -> None:
    if path.is_dir():
        raise InputError(f"--out {path} is a folder. Name a file.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and (path.is_symlink() or not path.is_file()):  # Such as /dev/stdout.
            path.write_text(text, encoding="utf-8")
        else:
            atomic.write_text(path, text)
    except OSError as error:
        raise InputError(f"--out {path} cannot be written: {error.strerror}.") from error


def invocation() -> str:
    """The command that starts this installation of lexp from the current folder."""
    script, python = shutil.which("lexp"), Path(sys.executable)
    if script and Path(script).parent == python.parent:
        return "lexp"
    return f"{shlex.quote(short_path(python))} -m lexp"


def mlflow_advice(forwarder: Forwarder) -> str:
    """Say where to see the sweep that has just run, or why MLflow lacks some of it."""
    if forwarder.undelivered:
        return (
            f"MLflow lacks {len(forwarder.undelivered)} of the results ({str(forwarder.problem).rstrip('.')}). They "
            f"are safe in their folders; the next sweep delivers them, or: {invocation()} sync"
        )
    return f"Compare them in MLflow: {_where_to_look(forwarder)}"


def _where_to_look(forwarder: Forwarder) -> str:
    uri = forwarder.uri
    output_dir, sweep = next(iter(forwarder.sweep.items()), (None, None))
    if not (is_server(uri) or is_databricks(uri)):
        if output_dir is None or sweep is None:
            return f"{invocation()} ui"
        folder = short_path(output_dir)
        elsewhere = f" --output-dir {shlex.quote(folder)}" * (Path(folder) != DEFAULT_OUTPUT_DIR)
        return f"{invocation()} ui --sweep {sweep.id}{elsewhere}"
    if sweep is None or not (found := list(filter(None, map(forwarder.experiment, sweep.names)))):
        return redact(uri)
    if is_databricks(uri):
        return f"open {' or '.join(each.name for each in found)}, and search for {sweep_filter(sweep.id)}"
    return " and ".join(redact(uri).rstrip("/") + search_page(each, sweep.id) for each in found)


def deleted_experiments(forwarder: Forwarder) -> list[str]:
    return [
        f"The experiment '{name}' is deleted, so its {count} result{'s are' if count > 1 else ' is'} left out. "
        f"Restore it in MLflow, or run a sweep with that name to start it anew."
        for name, count in forwarder.passed_over.items()
    ]
