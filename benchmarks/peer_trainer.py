"""LoRA under transformers' Trainer or TRL's SFTTrainer, with our kernels, for one epoch of a chat file.

    torchrun --nproc-per-node=2 benchmarks/peer_trainer.py MODEL FILE ROWS SETTING...

A step has ROWS rows, and the file's first ROWS only warm up. For each of SETTINGS that is named, rank 0 prints a line
of JSON with the real tokens per second. The rows are tokenised beforehand, with the assistant's turn as their targets.
"""

import json
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl
from our_kernels import use_our_kernels

from parallelx.utils.memory import keep_freed_memory

RANKS = 2


@dataclass
class Setting:
    """What differs from the trainer's defaults."""

    is_trl: bool = True
    arguments: dict = field(default_factory=dict)
    # Rows in a forward, or None for all of a rank's. The rest are accumulated.
    rows: int | None = None
    # The order that `group_by_length` approaches on a large file. On a few rows it would sort nothing.
    is_grouped: bool = False


_KEEPS_ACTIVATIONS = {"activation_checkpointing": False}
SETTINGS = {
    "trainer": Setting(is_trl=False),
    "trainer-grouped-single-rows": Setting(is_trl=False, rows=1, is_grouped=True),
    "trl": Setting(),
    "trl-no-checkpointing": Setting(arguments=_KEEPS_ACTIVATIONS),
    "trl-padding-free": Setting(arguments=_KEEPS_ACTIVATIONS | {"padding_free": True}, is_grouped=True),
    "trl-packing": Setting(arguments=_KEEPS_ACTIVATIONS | {"packing": True, "max_length": 512}, rows=1),
    "trl-rebalanced": Setting(arguments=_KEEPS_ACTIVATIONS | {"train_sampling_strategy": "batch_rebalance"}, rows=1),
    "trl-single-rows": Setting(arguments=_KEEPS_ACTIVATIONS, rows=1),
    "trl-grouped": Setting(arguments=_KEEPS_ACTIVATIONS, is_grouped=True),
    "trl-grouped-single-rows": Setting(arguments=_KEEPS_ACTIVATIONS, rows=1, is_grouped=True),
}


class Clock(transformers.TrainerCallback):
    """From the start of the first step to the end of the last."""

    start = end = 0.0

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.start = self.start or time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.end = time.perf_counter()


def tokenised(tokenizer, path: str) -> list[dict]:
    examples = []
    for line in Path(path).read_text().splitlines():
        messages = json.loads(line)["messages"]
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        prompt = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])
        # The line break after the end of the turn is no target.
        examples.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:-1] + [-100]})
    return examples


def grouped(examples: list[dict], rows: int) -> list[dict]:
    """Forwards of `rows` neighbours by length. The ranks take them in turn, and each gets the longer one as often."""
    ordered = sorted(examples, key=lambda example: -len(example["input_ids"]))
    forwards = [ordered[first : first + rows] for first in range(0, len(ordered), rows)]
    for first in range(RANKS, len(forwards), 2 * RANKS):
        forwards[first : first + RANKS] = reversed(forwards[first : first + RANKS])
    return [example for forward in forwards for example in forward]


def train(name: str, tokenizer, examples: list[dict], step_rows: int, setting: Setting) -> float:
    """Returns the seconds."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    rows, clock = setting.rows or step_rows // RANKS, Clock()
    arguments = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_strategy": "no"}
    arguments |= {"per_device_train_batch_size": rows, "gradient_accumulation_steps": step_rows // RANKS // rows}
    # TRL's default is bfloat16.
    arguments |= {"num_train_epochs": 1, "bf16": False, "ddp_find_unused_parameters": False} | setting.arguments
    if not torch.cuda.is_available():
        arguments |= {"use_cpu": True, "ddp_backend": "gloo"}
    if setting.is_grouped:
        examples, arguments["train_sampling_strategy"] = grouped(examples, rows), "sequential"
    given = {"train_dataset": datasets.Dataset.from_list(examples), "callbacks": [clock]}
    with tempfile.TemporaryDirectory() as folder:
        if setting.is_trl:
            settings = trl.SFTConfig(folder, **arguments)
            trainer = trl.SFTTrainer(model, settings, processing_class=tokenizer, peft_config=lora, **given)
        else:
            settings = transformers.TrainingArguments(folder, **arguments)
            collator = transformers.DataCollatorForSeq2Seq(tokenizer)
            trainer = transformers.Trainer(peft.get_peft_model(model, lora), settings, collator, **given)
        trainer.train()
    return clock.end - clock.start


def main(name: str, path: str, step_rows: int, settings: list[str]) -> None:
    _kept = use_our_kernels()
    keep_freed_memory()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    examples = tokenised(tokenizer, path)
    warmup, timed = examples[:step_rows], examples[step_rows:]
    train(name, tokenizer, warmup, step_rows, SETTINGS[settings[0]])
    for setting in settings:
        seconds = train(name, tokenizer, timed, step_rows, SETTINGS[setting])
        if torch.distributed.get_rank() == 0:
            tokens = sum(len(example["input_ids"]) for example in timed)
            print(json.dumps({"setting": setting, "tokens_per_second": tokens / seconds}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), sys.argv[4:])
