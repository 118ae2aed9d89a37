# The 26 runs of PEFT's method comparison: Llama-3.2-3B, trained on MetaMathQA and tested on GSM8K.
name: method_comparison
model: llama-3.2-3b
precision: bf16
seq_len: 768
steps: 5000
eval_every: 250
lr: 1.0e-4
weight_decay: 0.1
scorer: final_number
generation: {batch: 50, max_new_tokens: 300}
lora: {rank: 32, alpha: 64, targets: &qv [q_proj, v_proj]}
data:
  path: meta-math/MetaMathQA
  template: "Question: {prompt} Think step by step.\nAnswer:"
  train_on_prompt: true
  max_characters: 1338  # 1,300 of the row's own, and the template's 38.
  train_size: 20000
  eval_path: openai/gsm8k
  eval_config: main
  eval_split: train
  eval_size: 50
  test_path: openai/gsm8k
  test_config: main
cells:
  - {label: full, method: full, lr: 1.0e-5, weight_decay: 0.01}
  - {label: lora-r32, method: lora}
  - {label: lora-r64, method: lora, lora.rank: 64, lora.alpha: 128}
  - {label: rslora-r64, method: rslora, lora.rank: 64}
  - {label: dora-r32, method: dora}
  - {label: lorafa-r32, method: lorafa}
  - {label: adalora-r32, method: adalora, lora.alpha: 8, method.args: {tinit: 0.04, tfinal: 0.1}}
  - {label: loha-r32, method: loha, method.args: {r: 32, alpha: 64, target_modules: *qv}}
  - {label: lokr-r32, method: lokr, method.args: {r: 32, alpha: 64, target_modules: *qv}}
  - {label: oft-r32, method: oft, method.args: {r: 32, oft_block_size: 0, target_modules: *qv}}
  - {label: boft, method: boft, method.args: {target_modules: *qv}}
  - {label: miss, method: miss, method.args: {r: up to 64, target_modules: *qv}}
  - {label: miss-bat, method: miss_bat, method.args: {r: up to 64, target_modules: *qv}}
  - {label: randlora, method: randlora, method.args: {target_modules: *qv}}
  - {label: vblora, method: vblora, method.args: {target_modules: *qv}}
  - {label: vera, method: vera, method.args: {target_modules: *qv}, lr: 1.0e-3, weight_decay: 0.01}
  - {label: fourierft-1000, method: fourierft, method.args: {scaling: 300, init_weights: false, target_modules: *qv}}
  - {label: fourierft-5000, method: fourierft,
     method.args: {n_frequency: 5000, scaling: 300, init_weights: false, target_modules: *qv}}
  - {label: ia3, method: ia3}
  - {label: ia3-lr1e-3, method: ia3, lr: 1.0e-3, weight_decay: 0.01}
  - {label: ln-tuning, method: ln_tuning}
  - {label: prompt-tuning, method: prompt_tuning, method.args: {num_virtual_tokens: 200, prompt_tuning_init: RANDOM}}
  - {label: prompt-tuning-lr1e-3, method: prompt_tuning,
     method.args: {num_virtual_tokens: 200, prompt_tuning_init: RANDOM}, lr: 1.0e-3, weight_decay: 0.01}
  - {label: prefix-tuning, method: prefix_tuning,
     method.args: {num_virtual_tokens: 200}, lr: 1.0e-3, weight_decay: 0.01}
  - {label: p-tuning, method: p_tuning, method.args: {encoder_hidden_size: null}}
  - {label: adaption-prompt, method: adaption_prompt, method.args: {adapter_len: 100}, lr: 5.0e-4, weight_decay: 0.01}
