id: openai-community/gpt2
architecture:
  model_type: gpt2
  n_embd: 768
  n_layer: 12
  n_head: 12
  n_positions: 1024
  vocab_size: 50257
