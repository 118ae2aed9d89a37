# A learned rotation in butterfly factors. Each pass costs the cube of a layer's input width,
# so it keeps to PEFT's own few targets for the architecture.
_target_: lexp.methods.adapter.Peft
args: {peft_type: BOFT, boft_block_size: 4}
rates: {adam: 1.0e-3, sgd: 0.1}
