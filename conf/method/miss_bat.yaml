# MiSS with an update that also depends on the weight's own blocks.
_target_: lexp.methods.adapter.Peft
args: {peft_type: MISS, r: up to 32, init_weights: bat, target_modules: all-linear}
rates: {adam: 2.0e-4, sgd: 0.05}
