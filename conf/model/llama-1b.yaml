# The model of nanotron's layout study. It has no weights or tokenizer: train it on data=synthetic or token files.
pretrained: false
architecture:
  model_type: llama
  hidden_size: 2048
  intermediate_size: 4096
  num_hidden_layers: 24
  num_attention_heads: 32
  num_key_value_heads: 32
  vocab_size: 50257
  max_position_embeddings: 4096
  tie_word_embeddings: true
