"""Phrase a comparison's findings and recommendation as sentences. An indented line is a shell command."""

import math
from collections.abc import Sequence

from lexp.report.commands import PLAIN_LEXP, Invocation, source_command, training_command, tuning_command
from lexp.report.comparison import Comparison
from lexp.report.costs import cost_leaders, ranked
from lexp.report.entries import Entry
from lexp.report.failures import failure_count, failures, is_expected
from lexp.report.lr_tuning import abridged
from lexp.report.measures import MEASURES, MEMORY, SPEED, measure_of, show_gap, title_of
from lexp.report.questions import MACRO_F1
from lexp.report.recommendation import Choice, Recommendation, choices, leader_so_far, own_limit, recommend, trade_offs
from lexp.report.verdicts import SignificanceTests, show_evidence, show_margin
from lexp.results.labels import short_path
from lexp.results.metrics import set_of
from lexp.results.units import show_bytes

INDENT = "  "

_MAX_NAMES = 3
_UNTUNED = ", but at untuned learning rates, which can reverse a ranking"


def answer(comparison: Comparison, invocation: Invocation = PLAIN_LEXP, limit: int | None = None) -> list[str]:
    """Give the findings, and say which cells failed, unless they only showed a search that a rate is too high."""
    failed = [entry for entry in failures(comparison) if not is_expected(comparison, entry)]
    which = [f"{failure_count(comparison)}: {abridged([entry.label for entry in failed])}."] if failed else []
    return findings(comparison, invocation, limit) + which


def findings(
    comparison: Comparison, invocation: Invocation, limit: int | None = None, limit_text: str | None = None
) -> list[str]:
    """Say which row is best, how certain that is, and which rows are cheapest, among those that fit in `limit`.

    `limit_text` stands for the limit in the sentences, in place of its size.
    """
    if not comparison.unsettled and not any(entry.ok for entry in comparison.entries):
        return ["No cell finished. The table says why."]
    within = _within(limit, limit_text)
    if limit and not any(entry.held for entry in comparison.entries):
        unknown = f"Nothing is known to fit{within}, since no row recorded the memory that it held."
        return [unknown, *findings(comparison, invocation)]
    if not comparison.ranking:
        lines = _leader_lines(comparison, limit, within)
    else:
        lines = _limited_lines(comparison, limit, within) if limit else _quality_lines(comparison)
    if comparison.unsettled:
        names = "; ".join(setting.label for setting in comparison.unsettled)
        lines.append(f"The search is unfinished, and repeating its command continues it. Unsettled: {names}.")
    elif comparison.untuned and comparison.ranking:
        runs = [run for run in comparison.runs if not run.result.source]
        lines += ["To compare them at tuned learning rates:", INDENT + tuning_command(runs, invocation)]
    lines += _cost_lines(comparison, limit, within)
    if len(comparison.sources) > 1:
        commands = [INDENT + source_command(source, invocation) for source in comparison.sources]
        lines += [f"{comparison.why_apart} To report on one source:", *commands]
    return lines or ["None of these results is ranked. The table has their figures."]


def recommendation(
    comparison: Comparison, invocation: Invocation = PLAIN_LEXP, limit: int | None = None, limit_text: str | None = None
) -> list[str]:
    """Name the setting to use, with the reason, its folder and its command; or say why there is none."""
    limit = limit or own_limit(comparison)
    within = _within(limit, limit_text)
    if found := recommend(comparison, limit):
        choice, why = found.choice, _why(comparison, found)
    elif not comparison.ranking and (leader := leader_so_far(comparison, limit)):
        choice, why = Choice(leader[0], leader[0]), f"It leads at step {leader[1].step}, and that may change."
    else:
        return [f"No recommendation: {_why_none(comparison, within)}."]
    run, folder = choice.trained.runs[0], short_path(choice.trained.runs[0].folder.path)
    lines = [f"Recommended{_qualifier(comparison)}{within}: {choice.label}. {why}"]
    if choice.row is choice.trained:
        lines.append(f"Its folder is {folder}")
    else:
        lines.append(f"It was only timed, and learns what {choice.trained.label} did, whose folder is {folder}")
    if run.result.source:
        return lines
    if command := training_command(choice.row.runs[0], run, comparison.runs, invocation):
        return [*lines, "To train it alone:", INDENT + command]
    return [*lines, "To train it alone, keep only its entry in the experiment's cells."]


def further_warnings(comparison: Comparison) -> list[str]:
    """The warnings that the findings do not give."""
    return [warning for warning in comparison.warnings if warning != comparison.source_warning]


def _within(limit: int | None, text: str | None) -> str:
    return f" within {text or show_bytes(limit)}" if limit else ""


def _qualifier(comparison: Comparison) -> str:
    return " so far" * bool(comparison.unsettled) + _damage_qualifier(comparison)


def _damage_qualifier(comparison: Comparison) -> str:
    """Qualify a claim if a cell is unreadable, since it may be the true winner."""
    return " of the readable cells" if comparison.unreadable else ""


def _leader_lines(comparison: Comparison, limit: int | None, within: str) -> list[str]:
    if (leader := leader_so_far(comparison, limit)) is None:
        return []
    entry, pause = leader
    by, untuned = entry.criterion, _UNTUNED * bool(comparison.untuned)
    at = f"a {by.title} of {by.show(by.at(pause))} at step {pause.step} of {pause.steps}"
    return [f"Nothing has finished yet, and the leader so far{within} is {entry.label}, with {at}{untuned}."]


def _limited_lines(comparison: Comparison, limit: int, within: str) -> list[str]:
    """Name the best row that fits, and what the limit costs."""
    every, fitting = choices(comparison), choices(comparison, limit)
    top = min((c for c in every if c.trained is every[0].trained), key=_held)
    unlimited = f"Without the limit, the best is {_describe_fit(comparison, top)}."
    if not fitting:
        least = min(every, key=_held)
        if not least.row.held:
            return [f"No ranked row is known to fit{within}.", unlimited]
        return [f"Nothing fits{within}. The nearest is {_describe_fit(comparison, least)}.", unlimited]
    best, untuned = fitting[0], _UNTUNED * bool(comparison.untuned)
    lines = [f"Best quality{_qualifier(comparison)}{within}: {_describe_fit(comparison, best)}{untuned}."]
    if unclear := _unclear_rivals(comparison, fitting):
        lines.append(f"There is too little evidence to tell it from {abridged([entry.label for entry in unclear])}.")
    if best.trained is not top.trained:
        doubts = {
            "tied": f" The two are tied within {show_margin(comparison.quality)}.",
            "inconclusive": " Its lead may be noise.",
        }
        lines.append(unlimited + doubts.get(comparison.verdicts.get(best.trained, ""), ""))
    standing = comparison.by_macro_f1
    f1_fits = standing and any(choice.trained in standing.ranking[:1] for choice in fitting)
    return lines + (_macro_f1_lines(comparison) if f1_fits else []) + _test_set_lines(comparison, best.trained)


def _unclear_rivals(comparison: Comparison, fitting: Sequence[Choice]) -> list[Entry]:
    """The rows that fit and cannot be told from the best that does. Below the top row, only the next is tested."""
    best, *others = dict.fromkeys(choice.trained for choice in fitting)
    if best is comparison.ranking[0]:
        return [entry for entry in others if comparison.verdicts.get(entry) == "inconclusive"]
    rival = next((e for e in others if e in comparison.gaps and e.training_key != best.training_key), None)
    if rival is None or SignificanceTests([best, rival], comparison.quality).verdicts[rival] != "inconclusive":
        return []
    return [rival]


def _held(choice: Choice) -> float:
    return choice.row.held or math.inf


def _describe_fit(comparison: Comparison, choice: Choice) -> str:
    held = f" in {show_bytes(choice.row.held)} held" if choice.row.held else ""
    return f"{choice.label}, with {_quality(comparison, choice.trained)}{held}"


def _quality_lines(comparison: Comparison) -> list[str]:
    untuned = _UNTUNED * bool(comparison.untuned)
    best, *others = comparison.leaders
    tied = [entry for entry in others if comparison.verdicts[entry] == "tied"]
    ties = _ties(tied, f" within {show_margin(comparison.quality)}")
    lines = [f"Best quality{_qualifier(comparison)}: {best.label}, with {_quality(comparison, best)}{ties}{untuned}."]
    if unclear := [entry for entry in others if comparison.verdicts[entry] == "inconclusive"]:
        lines.append(f"There is too little evidence to tell it from {abridged([entry.label for entry in unclear])}.")
        if more := comparison.tests.more_evidence(unclear[0]):
            which = "it" if len(unclear) == 1 else "the first"
            lines[-1] += f" About {show_evidence(more, comparison.quality)} would settle {which}."
    return lines + _macro_f1_lines(comparison) + _test_set_lines(comparison, best)


def _macro_f1_lines(comparison: Comparison) -> list[str]:
    if (standing := comparison.by_macro_f1) is None or len(standing.ranking) < 2:
        return []
    best, *others = standing.ranking
    line = f"Best macro-F1: {best.label}, with {MEASURES[MACRO_F1].show(best.value(MACRO_F1))}"
    line += _ties([e for e in others if standing.tests.verdicts[e] == "tied"], f" within {show_margin(MACRO_F1)}")
    if unclear := [entry.label for entry in others if standing.tests.verdicts[entry] == "inconclusive"]:
        line += f", though not clearly ahead of {abridged(unclear)}"
    return [f"{line}."]


def _test_set_lines(comparison: Comparison, best: Entry) -> list[str]:
    """Say what the best row has gained and lost on the named test sets."""
    said: dict[str, list[str]] = {}
    for standing in comparison.standings:
        if set_of(standing.metric) and (change := standing.changes.get(best)):
            title = measure_of(standing.metric).title
            said.setdefault(change.verdict, []).append(f"{title} ({show_gap(change.estimate)} points)")
    leads = {"gain": "a gain in", "loss": "a loss in", "unclear": "no clear change in"}
    parts = [f"{lead} {', '.join(said[verdict])}" for verdict, lead in leads.items() if verdict in said]
    return [f"Against the untrained model, {best.label} shows {'; '.join(parts)}."] if parts else []


def _cost_lines(comparison: Comparison, limit: int | None, within: str) -> list[str]:
    lines, fitting = [], [entry for entry in comparison.cost_candidates if entry.fits(limit)]
    leaders = cost_leaders(fitting, (SPEED, MEMORY)) if limit else comparison.best
    for title, metric in (("Fastest", SPEED), ("Smallest", MEMORY)):
        if order := ranked(fitting, metric):
            clear = leaders[metric]
            doubt = _ties(clear[1:]) if clear or len(order) == 1 else ", though not beyond the noise"
            title += _damage_qualifier(comparison) + within
            lines.append(f"{title}: {order[0].label}, at {_cost(order[0], metric)}{doubt}.")
    for title, metric in (("Faster", SPEED), ("Smaller", MEMORY)):
        if found := trade_offs(comparison, metric, limit):
            each = [f"{c.label}, at {_cost(c.row, metric)} with {_quality(comparison, c.trained)}" for c in found]
            lines.append(f"{title} than every better setting{within}: {'; '.join(each)}.")
    return lines


def _why(comparison: Comparison, found: Recommendation) -> str:
    choice, best, equals = found
    quality = _quality(comparison, choice.trained)
    top_fits = best.trained is comparison.ranking[0]
    among = "" if top_fits else " of those that fit"
    if len(comparison.ranking) == 1:
        why = f"It is the only setting that finished and can be ranked, with {quality}"
    elif choice.trained in comparison.lost_seeds:
        why = (
            f"Every setting{'' if top_fits else ' that fits'} had seeds diverge, and it did least badly, with {quality}"
        )
    elif choice.trained is best.trained:
        among = " of those that finished every seed" if top_fits and comparison.lost_seeds else among
        why = f"It has the best quality{among}, {quality}"
    else:
        why = f"Its quality is within {show_margin(comparison.quality)} of the best{among}, with {quality}"
    costs = " in ".join(_cost(choice.row, metric) for metric in (SPEED, MEMORY) if choice.row.has(metric))
    if len(equals) > 1 and costs:
        why += f", and of {len(equals)} equally good rows it is the cheapest, at {costs}"
    if any(comparison.verdicts.get(entry) == "inconclusive" for entry in comparison.ranking[1:]) and top_fits:
        why += ". Its lead over the inconclusive rows may be noise"
    return why + (". The learning rates are untuned." if comparison.untuned else ".")


def _why_none(comparison: Comparison, within: str) -> str:
    finished = [entry for entry in comparison.entries if entry.ok and not entry.only_timed]
    if comparison.ranking and within:
        return f"no ranked cell fits{within}"
    if comparison.why_unranked or not finished:
        return comparison.why_unranked or "no cell finished training"
    if any("global_batch_asked" in entry.first.environment for entry in finished):
        return "global_batch had to be raised in the cells that finished, so their losses are not comparable"
    return f"no cell has the {finished[0].criterion.title} or accuracy of a whole run"


def _quality(comparison: Comparison, entry: Entry) -> str:
    shown = measure_of(comparison.quality).show(entry.value(comparison.quality))
    said = (
        f"an accuracy of {shown}"
        if comparison.quality == "accuracy"
        else f"a {title_of(comparison.quality)} of {shown}"
    )
    return said + " on the seeds that did not diverge" * (entry in comparison.lost_seeds)


def _cost(entry: Entry, metric: str) -> str:
    shown = MEASURES[metric].show(entry.value(metric))
    if metric == SPEED:
        return f"{shown} tokens/s"
    return f"{shown} peak and {show_bytes(entry.held)} held" if entry.held else shown


def _ties(tied: Sequence[Entry], how: str = "") -> str:
    if len(tied) > _MAX_NAMES:
        return f" (tied{how} with {len(tied)} others)"
    return f" (tied{how} with {'; '.join(entry.label for entry in tied)})" if tied else ""
