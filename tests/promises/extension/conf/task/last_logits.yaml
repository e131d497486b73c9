name: last_logits
_target_: last_logits.LastLogits
