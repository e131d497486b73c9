"""Trainer on DeepSpeed's ZeRO 1 accumulates four micro-batches that have equally many targets."""

from common import answered, arguments, llama, start_deepspeed
from transformers import Trainer

start_deepspeed()
config = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"], "auto")
config["zero_optimization"] = {"stage": 1, "reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
rows = [answered(prompt=4) for _ in range(64)]
# With use_cpu, Trainer would leave DeepSpeed out.
Trainer(llama(), arguments(accumulation=4, deepspeed=config, use_cpu=False), train_dataset=rows).train()
