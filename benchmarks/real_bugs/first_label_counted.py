"""Trainer on whole documents. The first label of each is not masked, though nothing predicts it."""

from common import answered, arguments, llama
from transformers import Trainer

rows = [answered(prompt=0) for _ in range(24)]
Trainer(llama(), arguments(accumulation=3), train_dataset=rows).train()
