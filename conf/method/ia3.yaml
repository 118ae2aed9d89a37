# Learned scales on keys, values and the feed-forward activation.
_target_: lexp.methods.adapter.Peft
args: {peft_type: IA3}
rates: {adam: 3.0e-3, sgd: 1.0}
