id: Qwen/Qwen2.5-3B
architecture:
  model_type: qwen2
  hidden_size: 2048
  intermediate_size: 11008
  num_hidden_layers: 36
  num_attention_heads: 16
  num_key_value_heads: 2
  vocab_size: 151936
  max_position_embeddings: 32768
  rope_theta: 1000000
  tie_word_embeddings: true
