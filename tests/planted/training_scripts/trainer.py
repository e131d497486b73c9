"""`Trainer` as it comes, with accumulation and a warm-up. The variant `lora` trains an adapter."""

import torch
from common import collate, options, rows, small_model
from transformers import Trainer, TrainingArguments

settings, model = options(), small_model()
if settings.variant == "lora":
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1))
arguments = TrainingArguments(
    "checkpoints",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=1e-3,
    weight_decay=0.1,
    warmup_steps=1,
    save_steps=1,
    bf16=settings.dtype == torch.bfloat16,
    use_cpu=True,
    report_to="none",
)
Trainer(model, arguments, collate, rows()).train()
