"""Recognise, from the record alone, old results that fixes to the step have outdated."""

from collections.abc import Mapping
from typing import Any

from lexp.results.record import Result

_LORA_CLASSES = "lexp.methods.lora."


def why_step_is_outdated(result: Result) -> str | None:
    spec = result.spec
    if result.revision >= 3 or "source" in spec:
        return None
    if (reason := _why_adapter_is_outdated(spec)) or result.revision >= 2:
        return reason
    if spec["optimizer"].get("_target_", "").endswith("AdamWBf16") and _has_whole_replicas(spec):
        return "adamw_bf16 rounded differently in each replica, whose weights drifted apart"
    if not spec.get("fast") or spec["precision"]["dtype"] == "fp32":
        return None
    if any("a trial's losses differed" in note for note in result.notes):  # As those releases stored it.
        return "rounding noise may have turned the fast path off"
    is_quantised_otherwise = spec["precision"].get("fp8") or (spec["quantize"] or spec["method"]["quantize"]) == "int8"
    if _is_plain_lora(spec["method"]) and not is_quantised_otherwise:
        return "LoRA's small updates were rounded away in half precision"
    return None


def _why_adapter_is_outdated(spec: Mapping[str, Any]) -> str | None:
    args, strategy = spec["method"]["args"], spec.get("strategy", {})
    kind = str(args.get("peft_type")).upper()
    is_sharded = strategy.get("engine") == "fsdp" or strategy.get("stage") == 3
    if kind == "LILY":
        return "Lily's router mixed the examples of a batch"
    if kind == "OSF" and (is_sharded or "weights" in spec.get("memory", {}).get("offload", [])):
        return "OSF's gradients were not projected"
    is_cast = strategy.get("engine") == "fsdp" and spec["precision"]["mixed"]
    if kind == "MISS" and args.get("init_weights") == "bat" and is_cast and spec["hardware"]["kind"] == "cpu":
        return "FSDP's updates never reached MiSS's forward pass"
    if args.get("use_asa"):
        return "AdaMSS's use_asa had no effect"
    if args.get("sample_at_inference"):
        return "PVeRA sampled while it was scored"
    return None


def _has_whole_replicas(spec: Mapping[str, Any]) -> bool:
    is_ddp = spec.get("strategy", {}).get("engine") == "ddp"
    return bool(is_ddp and spec["devices"] * spec["nodes"] > spec["tp"] * spec["pp"])


def _is_plain_lora(method: Mapping[str, Any]) -> bool:
    target, args = method.get("_target_", ""), method["args"]
    is_lora = target.startswith(_LORA_CLASSES) or (method["uses_lora"] and not target.startswith("lexp."))
    kind = str(args.get("peft_type", "LORA" if is_lora else None)).upper()
    return kind == "LORA" and not (args.get("use_dora") or args.get("lora_bias") or args.get("alora_invocation_tokens"))
