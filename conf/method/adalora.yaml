# LoRA that moves rank to the layers that need it.
_target_: lexp.methods.adalora.AdaLora
uses_lora: true
args: {tinit: 0.1, tfinal: 0.3}
rates: {adam: 5.0e-3, sgd: 0.5}
