# The same 36 cells on a small random GPT-2 and encoder, for a CPU with no network.
defaults: [batch_grid]
name: batch_grid_small
steps: 4
data: {train_size: 64, eval_size: 8}
model:
  id: null
  pretrained: false
  architecture: {n_embd: 64, n_layer: 2, n_head: 4, vocab_size: 258}
vision:
  id: null
  architecture: {model_type: dinov2, hidden_size: 32, num_hidden_layers: 2, num_attention_heads: 2, image_size: 56}
