# One frozen random pair for all layers, with two learned vectors for each.
_target_: lexp.methods.adapter.Peft
args: {peft_type: VERA, r: 256, target_modules: all-linear}
rates: {adam: 1.0e-2, sgd: 1.0}
