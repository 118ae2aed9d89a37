"""The entry point: dispatch a command, and turn how it ends into an exit status."""

import gc
import importlib
import io
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from lexp.models.libraries import forbid_hub_kernels
from lexp.utils.errors import InputError, suggestion
from lexp.utils.printable import printable
from lexp.utils.secrets import redact

SUBCOMMANDS = {
    "plan": "predict each cell's memory and time, with no weights and no GPU",
    "tune": "find the fastest micro-batch and memory options that fit",
    "preview": "show examples as tokenised, and which tokens are trained",
    "ls": "list the sweeps, or one sweep's cells",
    "show": "show a cell's settings, metrics, notes and answers",
    "chat": "talk to a trained cell",
    "eval": "score trained cells, or any model, without training",
    "report": "write one HTML page that compares results",
    "import": "read other tools' logs into results and MLflow",
    "export": "write results in another tool's format, or their table as CSV or Markdown",
    "merge": "write a standalone model from a cell's adapter",
    "caption": "describe images with a cell that was trained on them",
    "register": "log a cell's model to MLflow, and register it",
    "clean": "show the disk space that could be freed, and free it when told",
    "sync": "deliver to MLflow whatever results it lacks",
    "ui": "open MLflow's UI on this folder's runs",
}
COMPLETION_FLAGS = ("-sc", "--shell-completion")
_MODULES = {"import": "import_logs", "eval": "evaluate"}

_EXIT_MISTAKE, _EXIT_INTERRUPTED = 2, 130
# A large sweep keeps millions of small objects, which the default of 700 has the collector walk again and again.
_COLLECT_AFTER_OBJECTS = 100_000


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For a terminal that lacks a character.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
            signal.signal(number, signal.default_int_handler)
    forbid_hub_kernels()
    gc.set_threshold(_COLLECT_AFTER_OBJECTS)
    status = dispatch(sys.argv[1:])
    gc.freeze()  # Or Python would walk a large sweep's objects again as it exits.
    sys.exit(status)


def dispatch(arguments: Sequence[str]) -> int:
    """Run the command that the arguments name, and return its exit status."""
    try:
        module, rest = _choose(list(arguments))
        status: int = importlib.import_module(f"lexp.cli.{module}").main(rest)
        return status
    except (InputError, OSError) as error:
        print("lexp:", printable(redact(str(error)), keep="\n"), file=sys.stderr)
        return _EXIT_MISTAKE if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("lexp: interrupted. The same command continues from here.", file=sys.stderr)
        return _EXIT_INTERRUPTED


def _choose(arguments: list[str]) -> tuple[str, list[str]]:
    """The command's module in `lexp.cli`, and its own arguments."""
    if arguments and arguments[0] in COMPLETION_FLAGS:
        return "completion", arguments
    if not arguments or not arguments[0].isidentifier():
        return "run", arguments
    word, *rest = arguments
    if word not in SUBCOMMANDS:
        hint = suggestion(word, SUBCOMMANDS) or " Settings are written KEY=VALUE; see lexp --help."
        hint = " To repeat the winner, write best/config.yaml." if word == "best" else hint
        raise InputError(f"Unknown command '{word}'.{hint}")
    return _MODULES.get(word, word), rest
