# LoRA scaled by alpha / sqrt(rank), which keeps high ranks learning.
_target_: lexp.methods.lora.Lora
uses_lora: true
args: {use_rslora: true}
rates: {adam: 1.0e-4, sgd: 0.02}
