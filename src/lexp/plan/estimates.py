"""Say which parts of a prediction were not traced as they will run."""

from collections.abc import Mapping
from typing import Any

from lexp.spec.schema import Spec


def estimates(spec: Spec, config: Mapping[str, Any]) -> list[str]:
    kind, on_cpu = spec.hardware.kind, spec.hardware.kind == "cpu"
    applies = {
        f"A CPU stood in for {kind.upper()}, so its kernels' scratch space is left out.": not on_cpu,
        "DeepSpeed's shares are worked out from a trace of DDP or FSDP.": spec.strategy.engine == "deepspeed",
        "The pipeline's worst stage is worked out from a trace with no pipeline.": spec.pp > 1,
        "The step was traced uncompiled; compiled code usually keeps less.": spec.compile and not on_cpu,
        "int8 was traced through the CPU's products, with no outliers.": spec.quantization == "int8" and not on_cpu,
        "Paged state is counted on the device, which it can leave.": spec.optimizer.is_paged and not on_cpu,
        "EVA's ranks were traced as equal.": spec.method.args.get("init_lora_weights") == "eva",
        "Every token was routed to the same experts.": bool(config.get("num_experts_per_tok")),
    }
    return [sentence for sentence, is_so in applies.items() if is_so]
