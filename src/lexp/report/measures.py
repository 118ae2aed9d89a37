"""Each metric's title, format and better direction."""

from collections.abc import Callable
from typing import NamedTuple

from lexp.report.questions import MACRO_F1, is_on_questions
from lexp.report.statistics import Estimate
from lexp.results.metrics import PREFERENCE_ERROR, set_of, source_of
from lexp.results.ranking import PREFERENCE, criterion_named
from lexp.results.units import show_bytes, show_count, show_duration, show_number

LOWER, HIGHER = -1, 1
LIMITED = "memory_reserved_max_bytes"
"""What `memory_limit` caps."""
SPEED, MEMORY = "tokens_per_sec", "memory_peak_bytes"


class Measure(NamedTuple):
    title: str
    better: int
    show: Callable[[float], str]
    unit: str = ""
    """The unit of a plot's axis, where values are multiplied by `scale`."""
    scale: float = 1


_loss, _share = "{:.4f}".format, "{:.1%}".format

MEASURES = {
    "eval_loss_before": Measure("loss before", LOWER, _loss),
    "eval_loss": Measure("loss after", LOWER, _loss),
    f"{PREFERENCE_ERROR}_before": Measure("error before", LOWER, PREFERENCE.show, "%", 100),
    PREFERENCE_ERROR: Measure("preference error", LOWER, PREFERENCE.show, "%", 100),
    "accuracy": Measure("accuracy", HIGHER, _share, "%", 100),
    MACRO_F1: Measure("macro F1", HIGHER, _share, "%", 100),
    "eval_loss_shuffled": Measure("shuffled images", HIGHER, _loss),
    "forgetting": Measure("forgetting", LOWER, "{:+.4f}".format),
    "tokens_per_sec": Measure("tokens/s", HIGHER, show_number),
    "tokens_per_sec_per_device": Measure("tokens/s /device", HIGHER, show_number),
    "images_per_sec": Measure("images/s", HIGHER, show_number),
    "scaling_efficiency": Measure("scaling efficiency", HIGHER, _share, "%", 100),
    "memory_peak_bytes": Measure("peak memory", LOWER, show_bytes, "MiB", 2**-20),
    "model_tflops": Measure("TFLOPs", HIGHER, show_number),
    "mfu": Measure("MFU", HIGHER, _share, "%", 100),
    "energy_per_token_joules": Measure("joules /token", LOWER, show_number),
    "trainable_params": Measure("trainable params", LOWER, show_count),
    "eval_accuracy": Measure("validation accuracy", HIGHER, _share, "%", 100),
    f"eval_{MACRO_F1}": Measure("validation macro F1", HIGHER, _share, "%", 100),
    "preference_accuracy": Measure("per-token accuracy", HIGHER, _share, "%", 100),
    "reward_accuracy": Measure("reward accuracy", HIGHER, _share, "%", 100),
    "reward_margin": Measure("reward margin", HIGHER, "{:+.3f}".format),
    "chosen_log_prob": Measure("chosen log-prob", HIGHER, "{:.1f}".format),
    "rejected_log_prob": Measure("rejected log-prob", LOWER, "{:.1f}".format),
    "chosen_loss": Measure("chosen answers' loss", LOWER, _loss),
    "drift": Measure("drift", LOWER, "{:.3f}".format),
    "train_loss": Measure("training loss", LOWER, _loss),
    "samples_per_sec": Measure("examples/s", HIGHER, show_number),
    "step_time_sec": Measure("step time", LOWER, lambda seconds: f"{show_number(seconds)} s", "s"),
    "hardware_tflops": Measure("hardware TFLOPs", HIGHER, show_number),
    "memory_predicted_bytes": Measure("predicted peak memory", LOWER, show_bytes, "MiB", 2**-20),
    "memory_reserved_max_bytes": Measure("memory held", LOWER, show_bytes, "MiB", 2**-20),
    "memory_reserved_avg_bytes": Measure("mean memory held", LOWER, show_bytes, "MiB", 2**-20),
    "memory_reserved_p99_bytes": Measure("p99 memory held", LOWER, show_bytes, "MiB", 2**-20),
    "nvml_memory_max_bytes": Measure("NVML's memory", LOWER, show_bytes, "MiB", 2**-20),
    "power_watts": Measure("power", LOWER, show_number, "W"),
    "file_size_bytes": Measure("file size", LOWER, show_bytes, "MiB", 2**-20),
    "total_params": Measure("total params", LOWER, show_count),
    "total_flops": Measure("total FLOPs", LOWER, "{:.3g}".format, "PFLOP", 1e-15),
    "train_time_sec": Measure("training time", LOWER, show_duration, "s"),
    "total_time_sec": Measure("total time", LOWER, show_duration, "s"),
}
TABLE_METRICS = list(MEASURES)[: list(MEASURES).index("trainable_params") + 1]
ONLY_IF_MEASURED = (
    *(f"{PREFERENCE_ERROR}_before", PREFERENCE_ERROR),
    *("accuracy", MACRO_F1, "eval_loss_shuffled", "forgetting"),
    *("images_per_sec", "scaling_efficiency", "energy_per_token_joules"),
)
# The table would be too wide with an interval on every metric.
_WITH_MARGIN = ("eval_loss", PREFERENCE_ERROR, "forgetting", "tokens_per_sec")
_OF_THE_LOSS = ("eval_loss_before", "eval_loss", "eval_loss_shuffled", "reward_accuracy", "reward_margin")


def depends_on_loss(metric: str) -> bool:
    """Whether a held-out metric means something else under another task's loss, or another `task.beta`."""
    return metric.partition("/")[0] in _OF_THE_LOSS


def is_share(metric: str) -> bool:
    """Whether a quality lies between 0 and 1, so that its gaps and margins are in points, not fractions of it."""
    return metric == PREFERENCE_ERROR or is_on_questions(metric)


def title_of(quality: str) -> str:
    """Name a quality as a sentence would."""
    return criterion_named(quality).title


def is_foreign(metric: str) -> bool:
    """Whether the metric has another tool's definition, as `peft/train_time` has."""
    return "/" in metric and not (source_of(metric) or set_of(metric))


def measure_of(metric: str) -> Measure:
    if source := source_of(metric):
        whole = MEASURES[metric.partition("/")[0]]
        return whole._replace(title=f"{whole.title.removesuffix(' after')} {source}")
    if name := set_of(metric):
        kind = metric.partition("/")[0].replace("accuracy_norm", "normalised").replace(MACRO_F1, "macro F1")
        return MEASURES["accuracy"]._replace(title=f"{name} {kind.replace('_', ' ')}")
    if not is_foreign(metric):
        return MEASURES.get(metric) or Measure(metric, LOWER, _loss)  # A user's task may be ranked by its own.
    return Measure(metric.replace("/", " ", 1), 0, show_bytes if metric.endswith("_bytes") else _show_any_magnitude)


def _show_any_magnitude(value: float) -> str:
    return show_number(value) if abs(value) < 1e9 else f"{value:.3g}"


def show_gap(gap: Estimate) -> str:
    """Format the difference of two shares, in points."""
    return f"{100 * gap.value:+.1f}" + ("" if gap.margin is None else f" ±{100 * gap.margin:.1f}")


def show(metric: str, estimate: Estimate | None) -> str:
    if estimate is None:
        return "-"
    measure, (value, low, high) = measure_of(metric), estimate
    if is_on_questions(metric) and low is not None and high is not None:
        return f"{measure.show(value)} [{100 * low:.1f}, {100 * high:.1f}]"
    if metric.partition("/")[0] in _WITH_MARGIN and estimate.margin is not None:
        return f"{measure.show(value)} ±{measure.show(estimate.margin).lstrip('+')}"
    return measure.show(value)
