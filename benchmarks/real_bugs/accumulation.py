"""Trainer accumulates four micro-batches that have unequal numbers of targets."""

from common import answered, arguments, llama
from transformers import Trainer

rows = [answered(prompt=1 + number % 13) for number in range(32)]
Trainer(llama(), arguments(rows=1, accumulation=4), train_dataset=rows).train()
