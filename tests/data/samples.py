"""Jobs that are resolved as far as their first batches, without weights or ranks."""

from pathlib import Path

import tokenizers

from parallelx.config.validate import validate
from parallelx.jobs.resolve import resolve_job
from tests.finetune.samples import SIZES, chat_tokenizer, save_model

START, END, PAD = 259, 256, 257
_TASKS = {"finetune": "Finetune", "train": "Train", "forward": "Forward", "generate": "Generate"}


def save_text_model(folder, class_name="LlamaForCausalLM", *, ends=False, **config):
    """Its tokenizer reads bytes and starts each text with <s>. With `ends`, it adds an end token too."""
    save_model(folder, class_name, **{**SIZES, "vocab_size": 260, "eos_token_id": END, "pad_token_id": PAD} | config)
    tokenizer = chat_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    end = " <|im_end|>" if ends else ""
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"<s> $A{end}", pair=f"<s> $A $B{end}", special_tokens=[("<s>", START), ("<|im_end|>", END)]
    )
    tokenizer.save_pretrained(folder)
    return folder


def resolved(model, path, task="finetune", *, batch_size=None, seq_len=None, config=None, **data):
    """The job, and its notes. Its rows keep their order."""
    settings = {"name": task, "_target_": f"parallelx.tasks.{task}.{_TASKS[task]}"}
    values = {
        "model": {"name_or_path": str(model), "config": config or {}},
        "task": settings | {"batch_size": batch_size, "seq_len": seq_len},
        "data": {"name": "dataset", "path": str(path), "shuffle": False} | data,
        "dry_run": True,
    }
    notes = []
    job, _ = resolve_job(validate(values), Path(), Path(), notes)
    return job, " ".join(notes + job.workload.notes)


def first_batch(*arguments, **keys):
    return resolved(*arguments, **keys)[0].workload.example


def targets(labels):
    return [row[row != -100].tolist() for row in labels]
