_target_: bitsandbytes.optim.AdamW8bit
