"""`Trainer` does not divide by the accumulation steps if a model takes `num_items_in_batch` and ignores it.

python benchmarks/engine_faults/trainer_accumulation.py
"""

import tempfile

import torch
from small import TOKENS, small_model
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments


def first_norm(kind, accumulation):
    model = small_model(kind.removesuffix(" classifier"))
    labels = [0, 1] if "classifier" in kind else TOKENS
    if "classifier" in kind:
        model.config.pad_token_id = 0
        model = AutoModelForSequenceClassification.from_config(model.config)
    # Trainer switches dropout on.
    model.eval().train = lambda mode=True: model
    rows = [{"input_ids": row, "labels": torch.as_tensor(label)} for row, label in zip(TOKENS, labels, strict=True)]
    sizes = {"per_device_train_batch_size": 2 // accumulation, "gradient_accumulation_steps": accumulation}
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, max_steps=1, logging_steps=1, use_cpu=True, report_to="none", **sizes)
        trainer = Trainer(model, arguments, train_dataset=rows)
        trainer.train()
    return trainer.state.log_history[0]["grad_norm"]


for kind in ("t5", "bert", "bert classifier", "llama classifier", "llama"):
    ratio = first_norm(kind, 2) / first_norm(kind, 1)
    print(f"RESULT {kind}: the same rows in 2 micro-batches give {ratio:.3f} times the gradient", flush=True)
