# Random weights and a byte tokenizer: it needs no network, and is for trying things out.
pretrained: false
architecture:
  model_type: llama
  hidden_size: 64
  intermediate_size: 128
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 2
  vocab_size: 258
  max_position_embeddings: 4096
  tie_word_embeddings: false
