"""Small models in folders, data for them, and what a plain script computes."""

import json

import torch
import transformers

from parallelx.data.tokenizer import byte_tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def chat_tokenizer(template=CHATML):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "<|im_start|>", "mask_token": "<mask>"})
    tokenizer.chat_template = template
    return tokenizer


def save_model(folder, class_name, **config):
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model_class(model_class.config_class(**config)).save_pretrained(folder)
    return folder


def save_chat_model(folder):
    tokens = {"vocab_size": 260, "eos_token_id": 256, "bos_token_id": None, "pad_token_id": None}
    save_model(folder, "LlamaForCausalLM", **SIZES, **tokens, attention_dropout=0.1, initializer_range=0.1)
    chat_tokenizer().save_pretrained(folder)
    return folder


def conversations(count):
    """Of unequal lengths, and every third with two exchanges."""

    def exchange(number):
        question, answer = f"{number} + {number}?", f"It is {2 * number}" + "!" * (number % 5)
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    return [exchange(number) + (exchange(number + 1) if number % 3 == 0 else []) for number in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chatml_loss(model, tokenizer, rows):
    """The mean over what the assistant says, each part tokenised on its own and each row run alone."""
    total = count = 0
    for messages in rows:
        ids, labels = [], []
        for message in messages:
            header = tokenizer(f"<|im_start|>{message['role']}\n")["input_ids"]
            body = tokenizer(f"{message['content']}<|im_end|>")["input_ids"]
            ids += [*header, *body, ord("\n")]
            labels += [-100] * len(header) + (body if message["role"] == "assistant" else [-100] * len(body))
            labels.append(-100)
        targets = sum(label != -100 for label in labels)
        total = total + model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss * targets
        count += targets
    return total / count
