# Learned keys and values before every example, in every layer.
_target_: lexp.methods.adapter.Peft
args: {peft_type: PREFIX_TUNING, num_virtual_tokens: 20}
rates: {adam: 0.1, sgd: 1.0}
