# The LAnA project's 36 cells: four recipes by micro-batch and global batch, on a frozen ViT-S and GPT-2.
# Its images were not published. Give your own as data.path.
name: batch_grid
model: gpt2
vision: {id: facebook/dinov2-small}
data: shapes
steps: 20
save_weights: false
memory: {recompute: [block]}
lora: {rank: 8, alpha: 16, dropout: 0.05, targets: [c_attn, c_proj]}
cells:
  - {method: qlora, optimizer: paged_adamw8bit, batch: 1, global_batch: 1}
  - {method: qlora, optimizer: paged_adamw8bit, batch: 1, global_batch: 8}
  - {method: qlora, optimizer: paged_adamw8bit, batch: 1, global_batch: 16}
  - {method: qlora, optimizer: paged_adamw8bit, batch: 2, global_batch: 2}
  - {method: qlora, optimizer: paged_adamw8bit, batch: 2, global_batch: 8}
  - {method: qlora, optimizer: paged_adamw8bit, batch: 2, global_batch: 16}
  - {method: qlora, optimizer: paged_adamw8bit, batch: 4, global_batch: 4}
  - {method: qlora, optimizer: paged_adamw8bit, batch: 4, global_batch: 8}
  - {method: qlora, optimizer: paged_adamw8bit, batch: 4, global_batch: 16}
  - {method: lora, optimizer: adamw, batch: 1, global_batch: 1}
  - {method: lora, optimizer: adamw, batch: 1, global_batch: 8}
  - {method: lora, optimizer: adamw, batch: 1, global_batch: 16}
  - {method: lora, optimizer: adamw, batch: 2, global_batch: 2}
  - {method: lora, optimizer: adamw, batch: 2, global_batch: 8}
  - {method: lora, optimizer: adamw, batch: 2, global_batch: 16}
  - {method: lora, optimizer: adamw, batch: 4, global_batch: 4}
  - {method: lora, optimizer: adamw, batch: 4, global_batch: 8}
  - {method: lora, optimizer: adamw, batch: 4, global_batch: 16}
  - {method: full, optimizer: adam, batch: 1, global_batch: 1}
  - {method: full, optimizer: adam, batch: 1, global_batch: 8}
  - {method: full, optimizer: adam, batch: 1, global_batch: 16}
  - {method: full, optimizer: adam, batch: 2, global_batch: 2}
  - {method: full, optimizer: adam, batch: 2, global_batch: 8}
  - {method: full, optimizer: adam, batch: 2, global_batch: 16}
  - {method: full, optimizer: adam, batch: 4, global_batch: 4}
  - {method: full, optimizer: adam, batch: 4, global_batch: 8}
  - {method: full, optimizer: adam, batch: 4, global_batch: 16}
  - {method: full, optimizer: adam8bit, batch: 1, global_batch: 1}
  - {method: full, optimizer: adam8bit, batch: 1, global_batch: 8}
  - {method: full, optimizer: adam8bit, batch: 1, global_batch: 16}
  - {method: full, optimizer: adam8bit, batch: 2, global_batch: 2}
  - {method: full, optimizer: adam8bit, batch: 2, global_batch: 8}
  - {method: full, optimizer: adam8bit, batch: 2, global_batch: 16}
  - {method: full, optimizer: adam8bit, batch: 4, global_batch: 4}
  - {method: full, optimizer: adam8bit, batch: 4, global_batch: 8}
  - {method: full, optimizer: adam8bit, batch: 4, global_batch: 16}
