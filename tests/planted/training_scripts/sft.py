"""TRL's `SFTTrainer` with LoRA and packing."""

import torch
from common import VOCABULARY, options, rows, small_model
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0"))
arguments = SFTConfig(
    "checkpoints",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    learning_rate=1e-3,
    packing=True,
    max_length=40,
    bf16=options().dtype == torch.bfloat16,
    use_cpu=True,
    report_to="none",
)
SFTTrainer(
    small_model(),
    arguments,
    train_dataset=Dataset.from_list(rows()),
    processing_class=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1"),
    peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.1),
).train()
