# Every split of four CPU ranks, on a tiny model of the same kind.
defaults: [parallel_layouts]
name: parallel_layouts_small
model: tiny
model.architecture: {num_hidden_layers: 4, num_key_value_heads: 4, tie_word_embeddings: true}
hardware: cpu
precision: fp32
devices: 4
nodes: 1
seq_len: 64
global_batch: 16
steps: 5
sweep:
  batch: [2]
cells:
  - {tp: 1, pp: 1}
  - {tp: 1, pp: 2}
  - {tp: 1, pp: 4}
  - {tp: 2, pp: 1}
  - {tp: 2, pp: 2}
  - {tp: 4, pp: 1}
