# Every method at its own defaults, small enough for a CPU.
name: method_comparison_small
steps: 30
scorer: final_number
data: {train_size: 120, eval_size: 16, test_size: 64}
generation: {batch: 64}
sweep:
  method: [full, lora, qlora, dora, rslora, lorafa, loraplus, adalora, ia3, vera, vblora, randlora, loha, lokr, oft,
           boft, miss, miss_bat, fourierft, ln_tuning, prompt_tuning, prefix_tuning, p_tuning, adaption_prompt]
