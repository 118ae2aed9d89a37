# Moments in bf16 and no master weights. Whatever is in bf16 is rounded stochastically.
_target_: lexp.ops.adamw_bf16.AdamWBf16
