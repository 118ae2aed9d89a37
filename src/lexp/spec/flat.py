"""A recorded spec as one level of keys, for MLflow's params and a table's columns."""

from collections.abc import Mapping
from typing import Any

from lexp.spec.identity import HOUSEKEEPING
from lexp.spec.keys import GROUPS, flatten

_LEFT_OUT = ("model.architecture", "method.rates", "method.quantize", "method.uses_lora", "method.trains_base")


def flat_settings(spec: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in use. A group is its option's name, and `lr` includes `lr_scale`."""
    flat = {group: spec[group]["name"] for group in GROUPS}
    for key, value in flatten({k: v for k, v in spec.items() if k not in {*HOUSEKEEPING, "hardware"}}).items():
        unused = key.startswith("lora.") and not spec["method"]["uses_lora"]
        if not (unused or key.endswith(".name") or key.startswith(_LEFT_OUT) or value in (None, {}, [])):
            flat[key] = value
    flat["lr"] = float(f"{spec['lr'] * spec['lr_scale']:.12g}")
    return flat
