"""`lexp tune`: find the fastest micro-batch and memory options that fit, and write them as an experiment."""

import argparse
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from rich.console import Console

from lexp.cli.compose import add_config_flags, composing
from lexp.cli.launch import choose_executor, open_sweep
from lexp.cli.output import invocation, mlflow_advice, say, write_output
from lexp.cli.overrides import experiment_names, quote_literals
from lexp.report.console import new_table, plain, print_whole
from lexp.results.labels import typed_settings
from lexp.results.units import show_bytes, show_number
from lexp.runtime.workers import Workers
from lexp.sweep.batch_search import BatchTuner, TuningResult, out_of_time_warning
from lexp.utils.errors import InputError
from lexp.utils.printable import shell_command
from lexp.utils.secrets import redact_override

_EXPERIMENTS = Path("conf/experiment")


def main(arguments: list[str], workers: Workers | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lexp tune",
        description="Find the fastest micro-batch and memory options that fit the device or memory_limit.",
        epilog="tune_budget=5m limits the time for all trials, and trial=10s sets the length of each.",
    )
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings, after any FILE.yaml")
    parser.add_argument("--out", type=Path, metavar="FILE", help="by default, a new file in conf/experiment/")
    add_config_flags(parser)
    options = parser.parse_intermixed_args(arguments)
    if options.out is not None and (options.out.is_dir() or options.out.suffix != ".yaml"):
        raise InputError(f"--out {options.out} should name a file that ends in .yaml, which is all that Hydra reads.")
    with composing(options.overrides, options.config_dir, options.config_name) as composer:
        requests = composer.listed_requests()
        if len(requests) > 1:
            raise InputError(f"lexp tune takes one cell, and this is {len(requests)}. In a sweep, use batch=auto.")
        with open_sweep(workers) as sweep, sweep.display:
            if not choose_executor(composer, sweep):
                return 0
            sweep.check(requests)
            tuned = BatchTuner(sweep).tune(requests)

    _print_trials(tuned, Console())
    if tuned.failure:
        say(tuned.failure)
        return 1
    file = write_experiment(tuned.change.applied(requests[0]).overrides, options.out)
    command = f"{invocation()} {shell_command([f'experiment={file.stem}'])}"
    say(
        f"The fastest of {tuned.settings} settings, after {len(tuned.trials)} trial{'s' * (len(tuned.trials) > 1)}:",
        f"  {shell_command(tuned.change.overrides)}",
        *[f"Warning: {out_of_time_warning(requests[0].spec)}"] * tuned.ran_out_of_time,
        f"Wrote {file}" + f". To train with it: {command}" * (file.parent.resolve() == _EXPERIMENTS.resolve()),
        mlflow_advice(sweep.forwarder),
    )
    return 0


def _print_trials(tuned: TuningResult, console: Console) -> None:
    if not tuned.trials:
        return
    sizes = {"predicted": "predicted peak", "peak": "measured peak", "reserved_max": "memory held"}
    table = new_table(["trial", "status"], ["tokens/s", *sizes.values()])
    for change, result, _ in tuned.trials:
        metrics, is_chosen = result.metrics, change == tuned.change and not tuned.failure
        numbers = [show_number(speed) if (speed := metrics["tokens_per_sec"]) else "-"]
        numbers += [show_bytes(size) if (size := metrics[f"memory_{name}_bytes"]) else "-" for name in sizes]
        table.add_row(*map(plain, [str(change), result.status, *numbers]), style="bold green" * is_chosen)
    print_whole(table, console)
    for change, _, remark in tuned.trials:
        if remark:
            console.print(plain(f"{change}: {remark}"), soft_wrap=True)
    console.print()


def write_experiment(overrides: Sequence[str], out: Path | None) -> Path:
    """Write the overrides as an experiment file. With no `out`, it takes a name that no different file has."""
    text = _as_experiment(overrides)
    if out is None:
        names = (_EXPERIMENTS / ("tuned.yaml" if number == 1 else f"tuned-{number}.yaml") for number in count(1))
        out = next(name for name in names if not name.exists() or name.read_bytes() == text.encode())
    write_output(out, text)
    return out


def _as_experiment(overrides: Sequence[str]) -> str:
    secret = [override.partition("=")[0] for override in overrides if redact_override(override) != override]
    typed = typed_settings(overrides)
    extended = experiment_names(typed.pop("experiment", "null"))
    removed = {key: None for key in typed if key.startswith("~")}
    quoted = [f"{key}={quote_literals(key, text)}" for key, text in typed.items() if key not in removed]
    settings: dict[str, Any] = {
        parsed.key_or_group: parsed.value()
        for parsed in OverridesParser.create().parse_overrides(quoted)
        if parsed.key_or_group not in (*secret, "trial", "tune_budget", "rerun")
    }
    if extended:
        settings = {"defaults": extended, "sweep": None, "cells": None} | settings
    settings |= {"cells": [removed]} if removed else {}
    heading = ["# The batch and memory settings are the fastest that lexp tune found.\n"]
    heading += [f"# {key} holds a secret, so give it on the command line.\n" for key in secret]
    return "".join(heading) + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, default_flow_style=False)
