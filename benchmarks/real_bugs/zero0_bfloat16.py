"""DeepSpeed in bfloat16, without ZeRO."""

from common import train_with_deepspeed

train_with_deepspeed(accumulation=1, bf16={"enabled": True}, zero_optimization={"stage": 0})
