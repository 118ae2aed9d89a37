# LoRA on the direction of each weight, with its length learned apart.
_target_: lexp.methods.lora.Lora
uses_lora: true
args: {use_dora: true}
rates: {adam: 2.0e-4, sgd: 0.1}
