"""Loads saved models by the lines in the docs, with nothing of parallelx.

As a script, it prints the loss of each folder that it is given, on the rows in data/ beside its run.
"""

import json
import re
import sys
from pathlib import Path

import soundfile
import torch
import transformers

PAGE = Path(__file__).parents[2] / "docs/checkpoints.md"


def load_as_documented(folder, in_4_bits=False):
    whole, adapter, qlora, _ = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    adapter = qlora if in_4_bits else adapter
    names = {"folder": str(folder)}
    exec(adapter if (Path(folder) / "adapter_config.json").exists() else whole, names)
    return names["model"], names["tokenizer"]


def batch_for(model, tokenizer, folder, row):
    """One row of the data as a user would prepare it, with only what was saved."""
    if "messages" in row:
        # Less the line break that follows the stop token.
        ids = tokenizer.apply_chat_template(row["messages"], return_tensors="pt")["input_ids"][:, :-1]
        prompt = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)["input_ids"]
        return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)}
    if "file_name" in row:
        samples, rate = soundfile.read(folder.parents[1] / "data" / row["file_name"])
        batch = transformers.AutoProcessor.from_pretrained(folder)(samples, sampling_rate=rate, return_tensors="pt")
        started = model.generate(**batch, max_new_tokens=1, return_dict_in_generate=True).sequences[0, 1:-1].tolist()
        text = tokenizer.encode(row["text"], add_special_tokens=False)
        return dict(batch, labels=torch.tensor([[*started, *text, tokenizer.eos_token_id]]))
    if model.can_generate():
        return tokenizer(row["text"], text_target=row["label"], return_tensors="pt")
    # Beside a longer text, so that the head has to find the row's end.
    batch = tokenizer([row["text"], row["text"] * 2], padding=True, return_tensors="pt")
    return dict(batch, labels=torch.tensor([model.config.label2id[row["label"]], -100]))


def mean_loss(folder):
    model, tokenizer = load_as_documented(folder)
    total = count = 0
    for line in (folder.parents[1] / "data/metadata.jsonl").read_text().splitlines():
        batch = batch_for(model, tokenizer, folder, json.loads(line))
        targets = (batch["labels"] != -100).sum().item()
        total, count = total + model(**batch).loss.item() * targets, count + targets
    return total / count


if __name__ == "__main__":
    losses = {folder: mean_loss(Path(folder)) for folder in sys.argv[1:]}
    assert "parallelx" not in sys.modules
    print(f"\n{json.dumps(losses)}")
