# A learned rotation of each weight, in blocks.
_target_: lexp.methods.adapter.Peft
args: {peft_type: OFT, oft_block_size: up to 32, target_modules: all-linear}
rates: {adam: 2.0e-4, sgd: 0.05}
