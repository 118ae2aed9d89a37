# One small matrix, shared by all shards of a weight.
_target_: lexp.methods.adapter.Peft
args: {peft_type: MISS, r: up to 32, target_modules: all-linear}
rates: {adam: 2.0e-4, sgd: 0.05}
