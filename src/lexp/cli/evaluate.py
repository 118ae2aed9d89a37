"""`lexp eval CELL... KEY=VALUE...`: score trained cells, or any model, with no training."""

import argparse
import json
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from lexp.cli.compose import composing
from lexp.cli.models import MODEL_HELP, model_name
from lexp.cli.output import remark, say
from lexp.cli.selection import add_output_dir
from lexp.inference.saved import SavedModel, find_saved
from lexp.inference.scoring.files import find_scored_data
from lexp.inference.scoring.settings import Asked, check_keys, settings_for
from lexp.results.labels import short_path
from lexp.utils.errors import InputError
from lexp.utils.locations import user_path
from lexp.utils.secrets import redact_settings

if TYPE_CHECKING:
    from lexp.inference.scoring.run import Evaluation
    from lexp.inference.scoring.score import Progress
    from lexp.report.comparison import Comparison

_SETTING = re.compile(r"\+*[\w.]+=|~[\w.]+(=|$)")
_HARNESS_OPTIONS = ("include_path", "num_fewshot", "limit", "apply_chat_template")
_PLAIN_LINE_EVERY_SEC = 30


def main(arguments: list[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    overrides = [word for word in options.words if _SETTING.match(word) and not os.path.exists(word)]  # noqa: PTH110
    asked, tasks = _asked(overrides, options.config_dir), _tasks(options)
    output_dir = user_path(asked.spec.output_dir if "output_dir" in asked.typed else options.output_dir)
    models = _models([word for word in options.words if word not in overrides], output_dir, asked)
    scores_data = asked.has_new_data or "data" in asked.typed or not tasks
    if scores_data and not (asked.has_new_data or "data" in asked.typed or any(saved.cell for saved in models)):
        raise InputError(f"{models[0].name} is no cell, and has no data. Give data.test_path or data.eval_path.")
    settings = [settings_for(saved, models, asked) for saved in models]
    data = [find_scored_data(*each, asked) if scores_data else None for each in zip(models, settings, strict=True)]

    from lexp.inference.load import quiet_libraries
    from lexp.inference.scoring.comparison import EvaluationComparison, draft_results
    from lexp.inference.scoring.run import Evaluation
    from lexp.inference.scoring.score import Scorer
    from lexp.report.entries import Run

    with quiet_libraries(), redirect_stdout(sys.stderr):
        harness, evaluations = _harness(tasks, options), []
        for saved, own, found, draft in zip(models, settings, data, draft_results(models, asked.spec), strict=True):
            with _naming(saved):
                scorer = Scorer(saved, found, own.like.result) if found else None
            evaluations.append(Evaluation(saved, found.spec if found else own.spec, draft, scorer, harness))
        for line in dict.fromkeys(line for each in evaluations if each.scorer for line in each.scorer.summary()):
            remark(line)
        for number, evaluation in enumerate(evaluations, start=1):
            with _progress(f"[{number}/{len(evaluations)}] {evaluation.saved.name}", is_live=not harness) as progress:
                evaluation.run(output_dir, progress)
    runs = [Run(each.folder(output_dir), each.result) for each in evaluations]
    comparison = EvaluationComparison(runs) if scores_data else None
    if options.json:
        print(json.dumps([_as_json(each, output_dir, comparison) for each in evaluations], indent=2))
    else:
        _print(evaluations, output_dir, comparison)
    return int(any(each.result.status != "ok" for each in evaluations))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lexp eval",
        usage="lexp eval CELL... [data.test_path=FILE] [data.eval_path=FILE] [KEY=VALUE...] [options]",
        description="Score trained cells, or any model, with no training. With no file, a cell's own data is scored.",
        epilog="These keys apply: data.*, task, generation.*, scorer, seq_len, batch, precision, quantize, hardware.",
    )
    parser.add_argument("words", nargs="+", metavar="CELL", help=MODEL_HELP)
    parser.add_argument("--json", action="store_true", help="print a JSON list in place of the table")
    parser.add_argument("-cd", "--config-dir", type=Path, metavar="DIR", help="look here too, after ./conf")
    add_output_dir(parser)
    harness = parser.add_argument_group("lm-evaluation-harness")
    harness.add_argument("--tasks", metavar="A,B", help="its tasks, by name or YAML file")
    harness.add_argument("--include-path", metavar="DIR", help="a folder of your own tasks")
    harness.add_argument("--num-fewshot", type=int, metavar="N", help="examples in each prompt; by default the task's")
    harness.add_argument("--limit", type=int, metavar="N", help="score only each task's first N questions")
    harness.add_argument(
        "--apply-chat-template", action="store_true", default=None, help="ask each question as a user's turn"
    )
    return parser


def _asked(overrides: Sequence[str], config_dir: Path | None) -> Asked:
    typed = [word.lstrip("+~").partition("=")[0] for word in overrides]
    with composing(overrides, config_dir) as composer:
        check_keys(typed)
        requests = composer.requests(composer.jobs())
    if len(requests) > 1 or requests[0].tunes:
        raise InputError("lexp eval takes one value for a key, and no auto batch. For several files, write key=[a,b].")
    return Asked(requests[0].spec, typed)


def _tasks(options: argparse.Namespace) -> list[str]:
    tasks = [name.strip() for name in (options.tasks or "").split(",") if name.strip()]
    given = [name for name in _HARNESS_OPTIONS if getattr(options, name) is not None]
    if not tasks and (given or options.tasks is not None):
        raise InputError("Name the harness's tasks with --tasks. To draw rows of a file, set data.test_size.")
    if (options.limit is not None and options.limit < 1) or (options.num_fewshot or 0) < 0:
        raise InputError("--limit should be at least 1, and --num-fewshot at least 0.")
    if options.include_path and not Path(options.include_path).is_dir():
        raise InputError(f"--include-path {options.include_path}: no such folder.")
    if tasks and not find_spec("lm_eval"):
        raise InputError(
            "--tasks needs lm-evaluation-harness. Install lexp with its eval extra: pip install '.[eval]'."
        )
    return tasks


def _harness(tasks: list[str], options: argparse.Namespace) -> Any:
    if not tasks:
        return None
    from lexp.inference.scoring.harness import Harness

    return Harness(tasks, **{name: value for name in _HARNESS_OPTIONS if (value := getattr(options, name)) is not None})


def _models(words: Sequence[str], output_dir: Path, asked: Asked) -> list[SavedModel]:
    if not words:
        raise InputError("Name a cell or a model to score, as in lexp eval best data.test_path=new.jsonl.")
    found = [find_saved(model_name(word, output_dir), asked.within("model")) for word in words]
    if asked.within("model") and all(saved.cell for saved in found):
        raise InputError("A cell's model.* settings are those of its training. Leave them out.")
    return list({saved.folder.resolve(): saved for saved in found}.values())


@contextmanager
def _naming(saved: SavedModel) -> Iterator[None]:
    try:
        yield
    except InputError as mistake:
        raise InputError(f"{saved.name}: {mistake}") from None


@contextmanager
def _progress(title: str, is_live: bool) -> Iterator["Progress"]:
    """A line that changes in a terminal, and elsewhere a new one now and then. The harness draws its own bars."""
    console, printed_at = Console(stderr=True), time.monotonic()

    def show(name: str, total: int, done: int) -> None:
        nonlocal printed_at
        if status:
            status.update(Text(f"{name} ({done:,}/{total:,})"))
        elif time.monotonic() - printed_at > _PLAIN_LINE_EVERY_SEC:
            printed_at = time.monotonic()
            remark(f"  {name} ({done:,}/{total:,})")

    remark(title)
    with console.status("loading the model") if console.is_terminal and is_live else nullcontext() as status:
        yield show


def _print(evaluations: Sequence["Evaluation"], output_dir: Path, comparison: "Comparison | None") -> None:
    from lexp.report.answer import answer
    from lexp.report.render import print_table

    if comparison:
        print_table(comparison, Console())
        if len(comparison.ranking) > 1:
            say("", *answer(comparison))
    if any(each.tasks for each in evaluations):
        _print_tasks(evaluations)
    for each in (each for each in evaluations if each.result.error and not comparison):
        say(f"{each.saved.name}: {each.result.error}")
    folders = [each.folder(output_dir).path for each in evaluations]
    say("", "Results are in", *(f"  {short_path(folder)}" for folder in folders))


def _print_tasks(evaluations: Sequence["Evaluation"]) -> None:
    from lexp.report.console import new_table, plain, print_whole

    table = new_table(["task", "metric", "model"], ["value", "standard error"])
    rows = [(score, each.saved.name) for each in evaluations for score in each.tasks]
    order = list(dict.fromkeys((score.task, score.metric) for score, _ in rows))
    for score, name in sorted(rows, key=lambda row: order.index((row[0].task, row[0].metric))):
        error = "-" if score.stderr is None else f"{score.stderr:.4f}"
        table.add_row(*map(plain, [score.task, score.metric, name, f"{score.value:.4f}", error]))
    print_whole(table, Console())
    say("These are lm-evaluation-harness's own figures, with no verdict.")


def _as_json(evaluation: "Evaluation", output_dir: Path, comparison: "Comparison | None") -> Any:
    result, entries = evaluation.result, comparison.entries if comparison else []
    entry = next((entry for entry in entries if any(run.result is result for run in entry.runs)), None)
    return redact_settings(
        {
            "model": evaluation.saved.name,
            "label": result.title,
            "status": result.status,
            "error": result.error,
            "verdict": comparison.verdicts.get(entry) if comparison and entry else None,
            "ranked_by": comparison.quality if comparison and comparison.ranking else None,
            "metrics": {name: value for name, value in result.metrics.items() if value is not None},
            "tasks": [vars(score) for score in evaluation.tasks],
            "notes": result.notes,
            "warnings": comparison.warnings if comparison else [],
            "folder": short_path(evaluation.folder(output_dir).path),
        }
    )
