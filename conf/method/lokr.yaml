# The Kronecker product of two small matrices.
_target_: lexp.methods.adapter.Peft
args: {peft_type: LOKR, r: 16, alpha: 32, target_modules: all-linear}
rates: {adam: 2.0e-3, sgd: 0.5}
