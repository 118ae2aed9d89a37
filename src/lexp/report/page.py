"""Render the report as one self-contained HTML page. Python computes every value, and the scripts only draw."""

import html
import json
import math
import re
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from lexp.report.answer import INDENT, findings, further_warnings, recommendation
from lexp.report.commands import PLAIN_LEXP, Invocation
from lexp.report.comparison import Comparison
from lexp.report.failures import failure_count, failures, is_expected
from lexp.report.page_data import page_data
from lexp.report.recommendation import choices, own_limit, recommend
from lexp.results.units import show_bytes

_SCRIPTS = ("common", "filter", "table", "plotting", "tradeoff", "plots", "page")
_LIMIT_SLOT = "\0"
"""Stands for the limit in a sentence. No label or path can hold it."""
_LEAD = re.compile(r".*?(?=, with |, at |\. |\.?$)")
_SIZE = re.compile(r"[\d.,]+ [KMG]iB")
_MAX_REASONS = 3
_UNITS = {"GiB": 2**30, "MiB": 2**20}


def render_page(
    comparison: Comparison,
    memory_limit: int | None = None,
    invocation: Invocation = PLAIN_LEXP,
    page_dir: Path | None = None,
) -> str:
    """`page_dir` is where the page will lie, if not in a folder beside its cells."""
    names = dict.fromkeys(entry.first.spec["name"] for entry in comparison.entries)
    assets = files("lexp.report") / "assets"
    opening = _headline(comparison, invocation, memory_limit, show_bytes(memory_limit or 0))
    data = page_data(comparison, invocation, page_dir) | {
        "headlines": _headlines(comparison, invocation),
        "limit": _limit_control(comparison, memory_limit),
        "failures": _failures(comparison),
        "warnings": further_warnings(comparison),
    }
    parts = {
        "title": html.escape(", ".join(names)),
        "answer": opening["answer"],
        "recommendation": opening["recommendation"],
        "style": (assets / "page.css").read_text(encoding="utf-8"),
        "script": "\n".join((assets / f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS),
        "plotly": (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8"),
        # With no "<" in it, nothing in the data can end its script element.
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], (assets / "page.html").read_text(encoding="utf-8"))


def _headlines(comparison: Comparison, invocation: Invocation) -> dict[str, Any]:
    """The headline with no limit, and for every limit. It can change only at a size that some row holds."""
    rivals = {*comparison.cost_candidates, *(choice.row for choice in choices(comparison))}
    rivals |= {entry for entry in comparison.entries if entry.first.undecided}
    sizes = sorted({math.ceil(entry.held) for entry in rivals if entry.held})
    limited: list[tuple[int, dict[str, Any]]] = []
    for size in (1, *sizes):
        headline = _headline(comparison, invocation, size)
        if not limited or headline != limited[-1][1]:
            limited.append((size, headline))
    return {"unlimited": _headline(comparison, invocation, None), "limited": limited}


def _headline(comparison: Comparison, invocation: Invocation, limit: int | None, text: str = "") -> dict[str, Any]:
    """The answer and the recommendation as HTML, with `text` for the limit, and the recommended row's position."""
    slot, found = _LIMIT_SLOT if limit else None, recommend(comparison, limit or own_limit(comparison))
    shown = f'<span class="limit">{text}</span>'
    return {
        "answer": _paragraphs(findings(comparison, invocation, limit, slot)).replace(_LIMIT_SLOT, shown),
        "recommendation": _paragraphs(recommendation(comparison, invocation, limit, slot)).replace(_LIMIT_SLOT, shown),
        "entry": comparison.entries.index(found.choice.row) if found else None,
    }


def _paragraphs(said: Sequence[str]) -> str:
    first, *rest = (_SIZE.sub(r'<span class="size">\g<0></span>', html.escape(line)) for line in said)
    blocks = [f"<pre>{line.strip()}</pre>" if line.startswith(INDENT) else f"<p>{line}</p>" for line in rest]
    return "".join(["<p>", _LEAD.sub(r"<strong>\g<0></strong>", first, count=1), "</p>", *blocks])


def _limit_control(comparison: Comparison, limit: int | None) -> dict[str, Any]:
    """What the control starts with, in the unit that the table uses. Left empty, it stands for the cells' own limit."""
    held = [entry.held for entry in comparison.entries if entry.held]
    own = own_limit(comparison)
    unit = "GiB" if (limit or max(held, default=0)) >= _UNITS["GiB"] else "MiB"
    return {
        # Rounded up, so that a row which holds exactly the limit still fits.
        "value": f"{math.ceil(limit / _UNITS[unit] * 1e4) / 1e4:.10g}" if limit else "",
        "unit": unit,
        "units": _UNITS,
        "own": own,
        "offered": bool(held or limit),
    }


def _failures(comparison: Comparison) -> dict[str, Any] | None:
    if not (failed := failures(comparison)):
        return None
    labels: dict[str, list[str]] = {}
    for entry in (entry for entry in failed if not is_expected(comparison, entry)):
        labels.setdefault(entry.first.error or entry.status, []).append(entry.label)
    reasons = [f"{first}{f' and {len(more)} more' * bool(more)}: {why}" for why, (first, *more) in labels.items()]
    return {
        "summary": f"{failure_count(comparison)}.",
        "reasons": reasons[:_MAX_REASONS],
        "filter": "status=" + ",".join(dict.fromkeys(entry.first.status for entry in failed)),
    }
