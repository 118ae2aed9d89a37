# LLaMA-Adapter: gated attention to a learned prompt, for Llama, Mistral and GPT-2.
_target_: lexp.methods.adapter.Peft
args: {peft_type: ADAPTION_PROMPT, adapter_len: 10, adapter_layers: all}
rates: {adam: 1.0e-2, sgd: 1.0}
