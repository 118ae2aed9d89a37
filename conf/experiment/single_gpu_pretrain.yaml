# llmq's study on one RTX 5060 Ti: Qwen2.5 from scratch, in fp8 and in bf16. docs/pretraining.md maps its flags.
# Set data.path to token files for a loss that means something.
name: single_gpu_pretrain
method: full
optimizer: adamw_bf16
data: synthetic
model.pretrained: false
seq_len: 1024
global_batch: 512
steps: 6
compile: true
save_weights: false
checkpoint_interval: null
cells:
  - {label: 0.5B fp8, model: qwen2.5-0.5b, precision: fp8, batch: 12, global_batch: 504, memory.head_chunk: 2048}
  - {label: 0.5B bf16, model: qwen2.5-0.5b, precision: bf16, batch: 10, global_batch: 510, memory.head_chunk: 2048}
  - label: 1.5B fp8
    model: qwen2.5-1.5b
    precision: fp8
    batch: 8
    memory.head_chunk: 2048
    memory.recompute: [block]
    memory.offload: [activations]
  - label: 1.5B bf16
    model: qwen2.5-1.5b
    precision: bf16
    batch: 8
    memory.head_chunk: 2048
    memory.recompute: [attention, feed_forward]
  - label: 3B fp8
    model: qwen2.5-3b
    precision: fp8
    batch: 16
    memory.head_chunk: 2048
    memory.recompute: [norm, attention, feed_forward]
    memory.offload: [activations, optimizer, weights]
  - label: 3B bf16
    model: qwen2.5-3b
    precision: bf16
    batch: 16
    memory.head_chunk: 2048
    memory.recompute: [norm, attention, feed_forward]
    memory.offload: [activations, optimizer, weights]
  - label: 7B fp8
    model: qwen2.5-7b
    precision: fp8
    batch: 32
    memory.head_chunk: 1024
    memory.recompute: [block]
    memory.offload: [activations, optimizer, gradients, weights]
  - label: 7B bf16
    model: qwen2.5-7b
    precision: bf16
    batch: 32
    memory.head_chunk: 1024
    memory.recompute: [block]
    memory.offload: [activations, optimizer, gradients, weights]
