"""DeepSpeed's ZeRO 2 accumulates three micro-batches of a model that returns both its loss and its logits."""

from common import train_with_deepspeed

buckets = {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
train_with_deepspeed(accumulation=3, zero_optimization={"stage": 2, **buckets})
