# LoRA with a higher rate for B than for A.
_target_: lexp.methods.lora.LoraPlus
uses_lora: true
args: {ratio: 16}
rates: {adam: 5.0e-5, sgd: 0.02}
