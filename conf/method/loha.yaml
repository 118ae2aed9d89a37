# The element-wise product of two low-rank updates.
_target_: lexp.methods.adapter.Peft
args: {peft_type: LOHA, r: 16, alpha: 32, target_modules: all-linear}
rates: {adam: 2.0e-3, sgd: 1.0}
