id: HuggingFaceTB/SmolLM2-135M
architecture:
  model_type: llama
  hidden_size: 576
  intermediate_size: 1536
  num_hidden_layers: 30
  num_attention_heads: 9
  num_key_value_heads: 3
  vocab_size: 49152
  max_position_embeddings: 8192
  rms_norm_eps: 1.0e-5
  rope_theta: 100000
  tie_word_embeddings: true
