# Only the norms train.
_target_: lexp.methods.adapter.Peft
args: {peft_type: LN_TUNING, target_modules: all-norms}
rates: {adam: 2.0e-3, sgd: 0.5}
