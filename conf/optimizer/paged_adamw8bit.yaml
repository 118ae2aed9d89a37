# On a GPU its state moves to host memory under pressure. On a CPU it runs unpaged.
_target_: bitsandbytes.optim.PagedAdamW8bit
