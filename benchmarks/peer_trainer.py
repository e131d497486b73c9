"""LoRA under transformers' Trainer and peft, on the rows of a chat file. Rank 0 prints the median step's seconds.

torchrun --nproc-per-node=2 benchmarks/peer_trainer.py MODEL FILE ROWS LENGTH STEPS
"""

import itertools
import json
import statistics
import sys
import tempfile
import time

import peft
import torch
import transformers


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.ends.append(time.perf_counter())


def main(name: str, path: str, rows: int, length: int, steps: int) -> None:
    tokenizer, examples = transformers.AutoTokenizer.from_pretrained(name), []
    with open(path) as file:
        for line in itertools.islice(file, rows * steps):
            messages = json.loads(line)["messages"]
            ids = tokenizer.apply_chat_template(messages)["input_ids"][:length]
            prompt = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])
            examples.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_strategy": "no"}
        on_cpu = {} if torch.cuda.is_available() else {"use_cpu": True, "ddp_backend": "gloo"}
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=rows // 2,
            max_steps=steps,
            ddp_find_unused_parameters=False,
            **quiet | on_cpu,
        )
        transformers.Trainer(model, arguments, train_dataset=examples, callbacks=[clock := Clock()]).train()
    if arguments.process_index == 0:
        print(statistics.median(later - earlier for earlier, later in itertools.pairwise(clock.ends)))


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
