# @package _global_
# The README's sweep at a size whose losses are worth comparing.
name: methods_by_batch
global_batch: 16
data:
  train_size: 4000
  eval_size: 400
sweep:
  method: [lora, qlora, full]
  batch: [4, 8, 16]
