# Learned embeddings before every example, starting from those of random tokens.
_target_: lexp.methods.adapter.Peft
args: {peft_type: PROMPT_TUNING, num_virtual_tokens: 20, prompt_tuning_init: SAMPLE_VOCAB}
rates: {adam: 1.0e-2, sgd: 1.0}
