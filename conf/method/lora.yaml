# Low-rank adapters on a frozen base, shaped by the lora.* keys.
_target_: lexp.methods.lora.Lora
uses_lora: true
rates: {adam: 2.0e-4, sgd: 0.1}
