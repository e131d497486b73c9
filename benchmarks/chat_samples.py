"""A small chat model, and chat files of any size, for the fine-tuning benchmarks."""

import itertools
import json
import random
from pathlib import Path

import torch
import transformers

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WORDS = ["the", "a", "river", "stone", "market", "winter", "lamp", "garden", "quietly", "carries", "finds", "under"]


def save_small_model(folder: Path, width: int = 256, layers: int = 4) -> Path:
    """A random Llama with dropout, and the chat model's template over a vocabulary of 1,024."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL).train_new_from_iterator([_WORDS], 1024)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 4, "vocab_size": 1024}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=layers, attention_dropout=0.1)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_chats(path: Path, megabytes: float) -> Path:
    """Each row has over 128 tokens, so that rows which are cut to that length are all alike."""
    draws = random.Random(0)

    def row() -> str:
        turns = [("user", 10), ("assistant", 140)]
        messages = [{"role": role, "content": " ".join(draws.choices(_WORDS, k=words))} for role, words in turns]
        return json.dumps({"messages": messages}) + "\n"

    rows = itertools.cycle([row() for _ in range(1000)])
    with path.open("w") as file:
        while file.tell() < megabytes * 1e6:
            file.writelines(itertools.islice(rows, 100))
    return path


def write_uneven_chats(path: Path, lengths: list[int]) -> Path:
    """Rows with these numbers of the chat model's tokens, of which half are the assistant's."""
    tokenizer, draws = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL), random.Random(0)

    def messages(asked: int, answered: int) -> list[dict[str, str]]:
        # After a space, each of the words is one token.
        turns = [("system", 0), ("user", asked), ("assistant", answered)]
        return [{"role": role, "content": " ".join(["a", *draws.choices(_WORDS, k=words)])} for role, words in turns]

    least = len(tokenizer.apply_chat_template(messages(0, 0))["input_ids"])
    with path.open("w") as file:
        for length in lengths:
            answered = min(length // 2 - 2, length - least)
            row = messages(length - least - answered, answered)
            assert len(tokenizer.apply_chat_template(row)["input_ids"]) == length
            file.write(json.dumps({"messages": row}) + "\n")
    return path
