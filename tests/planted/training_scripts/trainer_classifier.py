"""A BERT classifier under `Trainer`, with accumulation."""

import torch
from common import collate, options, rows, small_model
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments


def with_classes(examples):
    return collate(examples) | {"labels": torch.tensor([each["input_ids"][0] % 2 for each in examples])}


model = AutoModelForSequenceClassification.from_config(small_model("bert").config)
is_narrow = options().dtype == torch.bfloat16
arguments = TrainingArguments(
    "checkpoints", gradient_accumulation_steps=3, bf16=is_narrow, use_cpu=True, report_to="none"
)
trainer = Trainer(model, arguments, with_classes, rows())
trainer.model_accepts_loss_kwargs = False
trainer.train()
