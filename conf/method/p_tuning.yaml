# A learned prompt that a small network makes.
_target_: lexp.methods.adapter.Peft
args: {peft_type: P_TUNING, num_virtual_tokens: 20, encoder_hidden_size: 256}
rates: {adam: 5.0e-3, sgd: 0.1}
