# A full-rank update: a learned mix of frozen random low-rank bases.
_target_: lexp.methods.adapter.Peft
args: {peft_type: RANDLORA, r: 32, randlora_alpha: 640, target_modules: all-linear}
rates: {adam: 2.0e-4, sgd: 0.05}
