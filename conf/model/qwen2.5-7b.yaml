id: Qwen/Qwen2.5-7B
architecture:
  model_type: qwen2
  hidden_size: 3584
  intermediate_size: 18944
  num_hidden_layers: 28
  num_attention_heads: 28
  num_key_value_heads: 4
  vocab_size: 152064
  max_position_embeddings: 32768
  rope_theta: 1000000
  tie_word_embeddings: false
