_target_: bitsandbytes.optim.Adam8bit
