"""The schema as dotted keys: their kinds and defaults, and validation with short messages."""

from collections.abc import Iterator, Mapping
from functools import cache
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from lexp.spec.schema import Spec
from lexp.spec.trainer import why_not_passed_on
from lexp.utils.errors import InputError, suggestion

GROUPS = ("task", "method", "optimizer", "precision", "strategy", "hardware", "memory", "model", "data")
SWEEP_WIDE = ("search", "budget", "paused_disk")
"""Keys that have one value for all the cells of a sweep."""
HOUSEKEEPING = {"name", "label", "output_dir", "objective", "rerun", "timeout", "loggers"} | {
    "tags",
    "hang_timeout",
    "log_every",
    "side_by_side",
    "checkpoint_every",
    "checkpoint_interval",
    "keep_checkpoints",
    "save_weights",
    "profile",
    "skip_predicted_oom",
    "tune_budget",
    *SWEEP_WIDE,
}
"""Keys that do not affect a result, and so are no part of a cell's identity."""
_PARALLEL_LAYOUT = {"strategy", "devices", "nodes", "tp", "pp"}
SAME_RESULT = {"batch", "memory", "memory_limit", "fast", "compile", "cuda_graphs", *_PARALLEL_LAYOUT}
"""Keys that change speed and memory but not what is learned, at one global batch."""
SCHEDULE_KEYS = ("schedule", "min_lr_ratio", "wsd_decay")
"""Keys that shape the learning rate's decay."""
_PARTIAL = ("task._partial_", "method._partial_", "optimizer._partial_")
_NOT_SHOWN = (
    "model.architecture",
    *(f"method.{key}" for key in ("rates", "quantize", "uses_lora", "trains_base")),
    "optimizer.lr_over_adam",
    *(f"task.{key}" for key in ("examples", "uses_reference", "lr_over_sft")),
)


@cache
def fields() -> dict[str, FieldInfo]:
    """Every key that holds a value, such as `batch` or `lora.rank`."""

    def walk(section: type[BaseModel], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
        for name, field in section.model_fields.items():
            key = prefix + (field.alias or name)
            if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
                yield from walk(field.annotation, f"{key}.")
            else:
                yield key, field

    return dict(walk(Spec, ""))


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings into dotted keys. The mapping of named test sets is one value."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value and f"{prefix}{key}" != "data.test_path":
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def flat_settings(spec: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten a recorded spec to the settings in use. A group gives its option's name, and `lr` includes `lr_scale`."""
    if "source" in spec:  # An import has only what its file says.
        given = {key.removesuffix(".name"): value for key, value in flatten(spec).items()}
        return {
            key: value for key, value in given.items() if key not in HOUSEKEEPING and value not in (None, "", {}, [])
        }
    spec = {"task": {"name": "sft"}, **spec}
    flat = {group: spec[group]["name"] for group in GROUPS}
    recorded = flatten(spec)
    # A result from before a key existed ran as that key's default does.
    newer = {key: default for key, default in _plain_defaults().items() if key not in recorded}
    for key, value in (recorded | newer).items():
        if _is_shown(key, spec["method"]["uses_lora"]) and value not in (None, {}, []):
            flat[key] = value
    flat["lr"] = float(f"{spec['lr'] * spec['lr_scale']:.12g}")
    return flat


@cache
def _plain_defaults() -> dict[str, Any]:
    return {key: field.default for key, field in fields().items() if isinstance(field.default, int | float | str)}


@cache
def _is_shown(key: str, uses_lora: bool) -> bool:
    is_unused = key.startswith("hardware.") or (key.startswith("lora.") and not uses_lora)
    return not (is_housekeeping(key) or is_unused or key.endswith(".name") or key.startswith(_NOT_SHOWN))


def is_housekeeping(setting: str) -> bool:
    """Whether a key, or an override, leaves the result as it is."""
    return setting.lstrip("+~").partition("=")[0].partition(".")[0] in HOUSEKEEPING


def defaults() -> dict[str, Any]:
    """The default of every key that has one, nested."""
    tree: dict[str, Any] = {}
    for key, field in fields().items():
        section, _, name = key.rpartition(".")
        if not field.is_required():
            (tree.setdefault(section, {}) if section else tree)[name] = field.default
    return tree


@cache
def is_free_form(key: str) -> bool:
    """Whether the key lies in a mapping whose entries the user names, such as `optimizer.args`."""
    return key in _PARTIAL or any(
        f"{key}.".startswith(f"{known}.") and get_origin(field.annotation) is dict for known, field in fields().items()
    )


@cache
def is_text(key: str) -> bool:
    """Whether the key takes text or a list of text, so that `1.10` or `true` must not become a number or bool."""

    def leaves(kind: Any) -> set[Any]:
        parts = get_args(kind)[:1] if get_origin(kind) is Annotated else get_args(kind)
        return {kind} if not parts or get_origin(kind) is dict else set().union(*map(leaves, parts))

    if key in (*GROUPS, "data.path", "data.test_path") or key.partition(".")[0] == "tags":
        return True
    return key in fields() and leaves(fields()[key].annotation) - {NoneType} == {str}


def has_entries(key: str) -> bool:
    """Whether the key is a mapping, or lies in one, so that `~key` removes it. Any other key has a default."""
    return is_free_form(key) or (key in Spec.model_fields and key not in (*fields(), *GROUPS))


def check_key(key: str) -> None:
    if key not in fields() and key not in Spec.model_fields and not is_free_form(key):
        raise InputError(_unknown_key(key))


def validate(tree: Mapping[str, Any]) -> Spec:
    try:
        return Spec.model_validate(tree)
    except ValidationError as invalid:
        raise InputError("\n".join(explain(error) for error in invalid.errors())) from None


def _unknown_key(key: str) -> str:
    flag = key.split(".")[1] if key.startswith("trainer.") else key.lstrip("_")
    if why := why_not_passed_on(flag):
        return f"Unknown key '{key}'. {why}"
    known = [*fields(), *GROUPS, "experiment"]
    same_ending = [name for name in known if name.endswith(f".{key}")]
    hint = f" Did you mean '{same_ending[0]}'?" if same_ending else suggestion(key, known)
    return f"Unknown key '{key}'.{hint or ' lexp --cfg job lists the keys.'}"


def explain(error: Mapping[str, Any]) -> str:
    key = ".".join(str(part) for part in error["loc"] if not isinstance(part, int))
    if error["type"] == "extra_forbidden":
        return _unknown_key(key)
    if error["type"] == "missing":
        return f"{key} is missing; set it."
    problem = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if isinstance(error["input"], Mapping):
        return f"{key} {problem}.".lstrip()
    return f"{key}={error['input']}: {problem}."
