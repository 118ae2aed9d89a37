"""A recorded spec as one level of keys, for MLflow's params and a table's columns."""

from collections.abc import Mapping
from typing import Any

from lexp.spec.identity import HOUSEKEEPING
from lexp.spec.keys import GROUPS, fields, flatten

_LEFT_OUT = ("model.architecture", "method.rates", "method.quantize", "method.uses_lora", "method.trains_base")


def flat_settings(spec: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in use. A group is its option's name, and `lr` includes `lr_scale`."""
    if "source" in spec:  # An import has only what its file says.
        given = {key.removesuffix(".name"): value for key, value in flatten(spec).items()}
        return {
            key: value for key, value in given.items() if key not in HOUSEKEEPING and value not in (None, "", {}, [])
        }
    flat = {group: spec[group]["name"] for group in GROUPS}
    recorded = flatten(spec)
    # A result from before a key existed ran as that key's default does.
    newer = {key: field.default for key, field in fields().items() if isinstance(field.default, int | float | str)}
    for key, value in (recorded | {key: newer[key] for key in newer if key not in recorded}).items():
        if key.partition(".")[0] in {*HOUSEKEEPING, "hardware"}:
            continue
        unused = key.startswith("lora.") and not spec["method"]["uses_lora"]
        if not (unused or key.endswith(".name") or key.startswith(_LEFT_OUT) or value in (None, {}, [])):
            flat[key] = value
    flat["lr"] = float(f"{spec['lr'] * spec['lr_scale']:.12g}")
    return flat
