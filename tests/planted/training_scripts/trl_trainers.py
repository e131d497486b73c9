"""TRL's trainers: `qlora` with 8-bit Adam, packing and activation checkpointing; `dpo`; `grpo`; `distillation`."""

import random
import tempfile

import torch
import trl
from common import VOCABULARY, options, small_model
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedTokenizerFast


def text(shortest, longest):
    return "".join(f" w{random.randrange(2, VOCABULARY)}" for _ in range(random.randint(shortest, longest)))


def dataset(**lengths):
    return Dataset.from_list([{column: text(*each) for column, each in lengths.items()} for _ in range(64)])


def even_words(completion_ids, **_):
    return [sum(token % 2 == 0 for token in each) / len(each) for each in completion_ids]


settings = options()
random.seed(0)
names = ["<pad>", "<stop>", *(f"w{number}" for number in range(2, VOCABULARY))]
words = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, "<pad>"))
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<stop>")
shared = {
    "output_dir": "checkpoints",
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "max_steps": 6,
    "learning_rate": 1e-3,
    "logging_steps": 1,
    "bf16": settings.dtype == torch.bfloat16,
    "use_cpu": True,
    "report_to": "none",
}
with tempfile.TemporaryDirectory() as folder:
    small_model(intermediate_size=512).save_pretrained(folder)
    if settings.variant == "qlora":
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=settings.dtype)
        trainer = trl.SFTTrainer(
            AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4, dtype=settings.dtype),
            trl.SFTConfig(optim="adamw_8bit", packing=True, max_length=40, gradient_checkpointing=True, **shared),
            train_dataset=dataset(text=(4, 30)),
            processing_class=tokenizer,
            peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.05),
        )
    elif settings.variant == "dpo":
        trainer = trl.DPOTrainer(
            folder,
            args=trl.DPOConfig(**shared),
            train_dataset=dataset(prompt=(3, 8), chosen=(4, 12), rejected=(4, 12)),
            processing_class=tokenizer,
        )
    elif settings.variant == "grpo":
        trainer = trl.GRPOTrainer(
            folder,
            even_words,
            trl.GRPOConfig(num_generations=4, max_completion_length=8, **shared),
            train_dataset=dataset(prompt=(3, 8)),
            processing_class=tokenizer,
        )
    else:
        trainer = trl.DistillationTrainer(
            folder,
            small_model(seed=1),
            trl.DistillationConfig(beta=0.5, max_completion_length=8, **shared),
            train_dataset=dataset(prompt=(3, 8)),
            processing_class=tokenizer,
        )
    trainer.train()
