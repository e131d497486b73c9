"""DeepSpeed's ZeRO 1 in bfloat16, with gradients that are summed in float32. The only micro-batch is the last."""

from common import train_with_deepspeed

precision = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}
train_with_deepspeed(accumulation=1, zero_optimization={"stage": 1}, **precision)
