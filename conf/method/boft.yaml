# A learned rotation in butterfly factors.
_target_: lexp.methods.adapter.Peft
args: {peft_type: BOFT, boft_block_size: 4, target_modules: all-linear}
rates: {adam: 1.0e-3, sgd: 0.1}
