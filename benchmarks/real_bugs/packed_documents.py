"""Trainer with the collator that packs a micro-batch into one row, under the default attention."""

from common import arguments, document, llama
from transformers import DataCollatorWithFlattening, Trainer

rows = [{"input_ids": document(8 + number % 7).tolist()} for number in range(16)]
Trainer(llama(), arguments(rows=4), DataCollatorWithFlattening(), rows).train()
