"""The text of llmq's benchmark pages: shell commands, each followed by its log lines. Nothing in it is run."""

import re
import shlex
from collections.abc import Iterator

from lexp.interop.base import FormatError, Record

STEP_START = re.compile(r"^[ \t#]*\[T\] +step\b", re.MULTILINE)

_PLAIN, _ANY = r"\d{1,15}(?:\.\d+)?", r"-?(?:\d+(?:\.\d+)?(?:e[-+]?\d+)?|nan|inf)"
_STEP = re.compile(
    rf"[\s#]*\[T\] +step +(?P<step>\d{{1,15}}) *\[ *(?P<progress>{_PLAIN})%\] *"
    rf"\| *time: *(?P<time>{_PLAIN}) *(?P<unit>ms|s) *\| *norm +(?P<norm>{_ANY}) *\| *loss +(?P<loss>{_ANY}) *"
    rf"\| *tps +(?P<tps>{_PLAIN})(?P<times>[kM]?)(?: *\| *sol +(?P<sol>{_PLAIN}) *%)? *"
)
_COMMAND = re.compile(r"[\s$>]*(?:\S*/)?train\s+((?:--|\$).*)")
_EXPORT = re.compile(r"\s*(?:export\s+)?(\w+)=([\"'])(.*)\2\s*")
_DEVICE = re.compile(r"[\s#]*Benchmarks on \d+ ?x ?(.+)")
_REMARK = re.compile(r"# (name|error): (.*)")
_TIMES = {"": 1, "k": 1e3, "M": 1e6}
_SECONDS_FROM_MS = 100_000


def parse_runs(text: str) -> list[Record]:
    runs: list[Record] = []
    shared: dict[str, list[str]] = {}
    device = None
    for number, line, is_ended in _logical_lines(text):
        if STEP_START.match(line) or (not is_ended and re.fullmatch(r"[ #]*\[T?\]? *s?t?e?", line)):
            step = _step(line, number, is_ended)
            if not runs or (runs[-1]["steps"] and step["step"] <= runs[-1]["steps"][-1]["step"]):
                runs.append({"device": device, "flags": {}, "steps": []})
            runs[-1]["steps"].append(step)
        elif found := _COMMAND.fullmatch(line):
            # The page's own list of shared flags is the one thing that is filled in.
            words = [part for word in _words(found[1]) for part in shared.get(word, [word])]
            runs.append({"device": device, "flags": _flags(words), "steps": []})
        elif found := _EXPORT.fullmatch(line):
            shared |= dict.fromkeys([f"${found[1]}", f"${{{found[1]}}}"], _words(found[3]))
        elif found := _DEVICE.fullmatch(line):
            device = found[1].strip()
        elif runs and (found := _REMARK.fullmatch(line)):
            runs[-1][found[1]] = found[2]
    if not runs or not (runs[-1]["steps"] or "error" in runs[-1]):
        raise FormatError("it is cut off: its last command has no log lines")
    return [run if run["steps"] else {"error": "Its command has no log lines."} | run for run in runs]


def run_text(run: Record) -> str:
    words = [f"--{flag}" if value is True else f"--{flag}={value}" for flag, value in run["flags"].items()]
    command = " ".join(["./train", *(shlex.quote(_one_line(word)) for word in words)])
    remarks = [f"# {key}: {_one_line(run[key])}" for key in ("name", "error") if run.get(key)]
    return "\n".join([command, "", *remarks, *map(_step_text, run["steps"])])


def device_text(run: Record) -> str | None:
    return run["device"] and _one_line(f"Benchmarks on {run['flags'].get('gpus', 1)}x{run['device']}")


def _logical_lines(text: str) -> Iterator[tuple[int, str, bool]]:
    """Each line with those that a backslash joins to it, its number, and whether a newline ends it."""
    lines, joined = text.replace("\xa0", " ").split("\n"), ""
    for number, line in enumerate(lines, 1):
        if line.rstrip().endswith("\\") and number < len(lines) and not line.startswith("#"):
            joined += line.rstrip().removesuffix("\\")
        else:
            yield number, joined + line, number < len(lines)
            joined = ""


def _step(line: str, number: int, is_ended: bool) -> Record:
    found = _STEP.fullmatch(line)
    if not is_ended and not (found and found["sol"]):
        raise FormatError(f"it is cut off in line {number}")
    if found is None:
        raise FormatError(f"line {number} is cut off or damaged: a step needs its time, norm, loss and tps")
    return {
        "step": int(found["step"]),
        "time_ms": float(found["time"]) * (1 if found["unit"] == "ms" else 1000),
        "tps": float(found["tps"]) * _TIMES[found["times"]],
        **{name: found[name] and float(found[name]) for name in ("progress", "norm", "loss", "sol")},
    }


def _step_text(step: Record) -> str:
    ms = max(1, step["time_ms"])
    time = f"{ms:5.0f} ms" if ms < _SECONDS_FROM_MS else f"{ms / 1000:5.0f}  s"
    parts = [f"# [T] step {step['step']:5} [{step['progress']:5.1f}%]", f"time: {time}"]
    parts += [f"norm {step['norm']:10.6f}", f"loss {step['loss']:10.6f}", f"tps {step['tps']:5.0f}"]
    return " | ".join(parts + ([] if step["sol"] is None else [f"sol {step['sol']:4.1f}%"]))


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def _flags(words: list[str]) -> dict[str, str | bool]:
    flags: dict[str, str | bool] = {}
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        if word.startswith("--"):
            flag, has_value, value = word[2:].partition("=")
            flags[flag] = value if has_value else following.startswith(("-", "$")) or following
    return flags


def _one_line(text: str) -> str:
    return " ".join(text.split())
