# LoRA on a 4-bit base.
defaults:
  - lora
  - _self_
quantize: nf4
