name: adamw_8bit
_target_: bitsandbytes.optim.AdamW8bit
