# LoRA with A frozen, so that its inputs need not be kept.
_target_: lexp.methods.lora.LoraFa
uses_lora: true
rates: {adam: 4.0e-4, sgd: 0.1}
