"""`lexp [-m] KEY=VALUE...`: one run or a sweep, ending with a table."""

import argparse
import os
import textwrap
from importlib.metadata import version
from pathlib import Path

from rich.console import Console

from lexp.cli.compose import add_config_flags, composing
from lexp.cli.conf_folders import ConfFolders
from lexp.cli.launch import launch, open_sweep
from lexp.cli.main import COMPLETION_FLAGS, SUBCOMMANDS
from lexp.cli.output import invocation, mlflow_advice, say
from lexp.cli.show_config import INFO, print_config, print_info
from lexp.results.labels import short_path
from lexp.runtime.workers import Workers
from lexp.spec import keys
from lexp.sweep.sweep import Sweep
from lexp.utils.errors import InputError
from lexp.utils.printable import shell_command
from lexp.utils.secrets import redact_override

_FIRST_LOOK_BELOW_ROWS = 1000
_REAL_SIZE = {"data.train_size": 4000, "data.eval_size": 400}


def main(arguments: list[str], workers: Workers | None = None) -> int:
    """Run the command. Callers that run many sweeps pass their own `workers`, to import the libraries only once."""
    options = _parser().parse_intermixed_args(arguments)
    if options.shell_completion:
        raise InputError('--shell-completion comes first, and by itself: eval "$(lexp -sc install=bash)"')
    if options.package and not options.cfg:
        raise InputError("--package chooses a part of what --cfg prints. Add --cfg job.")
    with composing(options.overrides, options.config_dir, options.config_name) as composer:
        composer.require_multirun(options.multirun)
        if options.cfg:
            print_config(composer, options.cfg, options.package, options.resolve)
            return 0
        if options.info:
            print_info(composer, options.info)
            return 0
        with open_sweep(workers) as sweep:
            try:
                with sweep.display:
                    if not launch(composer, sweep):
                        return 0
            finally:
                if sweep.outcomes:
                    _print_summary(sweep, composer.files.pinned(arguments), options)
    results = [outcome.result for outcome in sweep.outcomes]
    trained = [outcome.result for outcome in sweep.outcomes if not outcome.cell.request.timed_for]
    has_answer = sweep.runner.ran_out_of_time or any(result.status == "ok" for result in trained)
    return 0 if has_answer and all(result.status != "failed" for result in results) else 1


def _print_summary(sweep: Sweep, arguments: list[str], options: argparse.Namespace) -> None:
    # Imported late, since SciPy would slow every mistake's message.
    from lexp.report.answer import answer, recommendation
    from lexp.report.commands import Invocation
    from lexp.report.render import print_table
    from lexp.sweep.summary import compare, write_report

    comparison = compare(sweep.outcomes)
    print_table(comparison, Console())
    report = None
    if options.multirun or len(sweep.outcomes) > 1:
        # A sweeper plugin would refuse lr=auto, so the command that tunes is then made of the cells that it drew.
        started = Invocation(invocation(), None if sweep.journal.draws_cells else arguments, options.config_dir)
        say("", *answer(comparison, started), "", *recommendation(comparison, started))
        report = write_report(comparison, sweep.forwarder, say, started)
    say("", *_next_steps(sweep, arguments, report))


def _next_steps(sweep: Sweep, arguments: list[str], report: Path | None) -> list[str]:
    lines = []
    data = [outcome.cell.spec.data for outcome in sweep.outcomes]
    is_small = all(
        each.generator == "arithmetic" and 0 < (each.train_size or 0) < _FIRST_LOOK_BELOW_ROWS for each in data
    )
    if is_small and not any(outcome.cell.spec.trainer.fast_dev_run for outcome in sweep.outcomes):
        kept = [redact_override(word) for word in arguments if word.partition("=")[0] not in _REAL_SIZE]
        command = shell_command([*kept, *(f"{key}={size}" for key, size in _REAL_SIZE.items())])
        lines += [
            f"This is a first look, on {data[0].train_size} generated examples. For a real-size run:",
            f"  {invocation()} {command}",
        ]
    folders = [outcome.folder.path for outcome in sweep.outcomes]
    lines.append(f"Results are in {short_path(Path(os.path.commonpath(folders)))}")
    lines += [f"The report is {short_path(report)}"] if report else []
    return [*lines, mlflow_advice(sweep.forwarder)]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lexp",
        usage="lexp [-m] [FILE.yaml] KEY=VALUE...\n       lexp COMMAND ...",
        description="Train a language model in several ways, and compare them:\n\n"
        "  lexp -m method=lora,qlora,full batch=1,2,4\n"
        "  lexp -m best/config.yaml seed=1,2",
        epilog=_help_epilog(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep over comma-separated values")
    parser.add_argument("-r", "--run", action="store_true", help=argparse.SUPPRESS)
    shows = parser.add_mutually_exclusive_group()
    shows.add_argument("-c", "--cfg", choices=["job", "hydra", "all"], help="print the settings, and train nothing")
    shows.add_argument(
        "-i", "--info", nargs="?", const="all", choices=INFO, metavar="KIND", help=f"Hydra's own: {', '.join(INFO)}"
    )
    parser.add_argument("-p", "--package", metavar="KEY", help="with --cfg, print only this part")
    parser.add_argument("--resolve", action="store_true", help="with --cfg hydra or all, fill in each ${...}")
    add_config_flags(parser)
    parser.add_argument(*COMPLETION_FLAGS, action="store_true", help='install it with eval "$(lexp -sc install=bash)"')
    parser.add_argument("--version", action="version", version=f"lexp {version('lexp')}")
    return parser


def _help_epilog() -> str:
    def entry(name: str, text: str) -> str:
        return textwrap.fill(text, 100, initial_indent=f"  {name:<18} ", subsequent_indent=" " * 21)

    folders = ConfFolders()
    common = ("model.id", "data.path", "lora.rank")
    settings = {key: field for key, field in keys.fields().items() if "." not in key or key in common}
    return "\n".join(
        [
            "commands:",
            *(entry(name, purpose) for name, purpose in SUBCOMMANDS.items()),
            "\ngroups, such as method=qlora (your own options go in ./conf/<group>/):",
            *(entry(group, ", ".join(folders.options(group))) for group in (*keys.GROUPS, "experiment")),
            "\nkeys, such as batch=2 (--cfg job prints them all, with their values):",
            *(entry(key, (field.description or "").replace("`", "")) for key, field in settings.items()),
        ]
    )
