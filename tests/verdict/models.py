"""The table's models and their rows. Each function writes a Hugging Face folder, with the rows in rows.txt."""

import json

import torch
import transformers

from parallelx.data.tokenizer import byte_tokenizer

ROWS = [
    "Two ranks share one batch today.",
    "A short row",
    "Every caller gets the same words",
    "and pads this one too",
]
# Each matrix has the 4,096 elements from which bitsandbytes keeps its state in 8 bits.
_SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
_TOKENS = {"vocab_size": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LLAMA = {"intermediate_size": 96, "num_key_value_heads": 4, "initializer_range": 0.1}


def load(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def batch_of(folder, padding_side="right"):
    """The batch that a job makes of rows.txt, or the same with its padding on the left."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [torch.tensor(ids) for ids in tokenizer((folder / "rows.txt").read_text().splitlines()).input_ids]

    def padded(rows):
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=padding_side)

    ids, mask = padded(rows), padded([torch.ones_like(row) for row in rows])
    is_target = (mask == 1) & (mask.cumsum(1) > 1)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(is_target, -100)}


def _save(folder, model, tokenizer=None, rows=ROWS):
    model.save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    (folder / "rows.txt").write_text("\n".join(rows) + "\n")


def _random(model_type, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_SIZES, **_TOKENS, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def llama(folder):
    _save(folder, _random("llama", **_LLAMA))


def tied_llama(folder):
    _save(folder, _random("llama", **_LLAMA, tie_word_embeddings=True))


def bloom(folder):
    _save(folder, _random("bloom", initializer_range=0.1))


def windowed_mistral(folder):
    """Padding on the right is further than the window from any token, so like BLOOM's on the left it sees nothing."""
    _save(folder, _random("mistral", **_LLAMA, sliding_window=4))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attn_implementation": "eager"}))


def mixtral(folder):
    """Its experts come in pairs that the router can hardly tell apart, so that rounding changes its choice."""
    model = _random("mixtral", **_LLAMA, num_local_experts=6, num_experts_per_tok=3)
    for layer in model.model.layers:
        weight = layer.mlp.gate.weight.data
        weight[3:] = weight[:3] + 0.002 * torch.randn_like(weight[:3])
    _save(folder, model)


def opt_on_the_edge(folder):
    """Each of sixteen ReLUs gets zero, to within rounding, for one token of the batch."""
    model = _random("opt", ffn_dim=96, word_embed_proj_dim=64, init_std=0.1, dropout=0.0)
    _save(folder, model)
    layer, outputs = model.model.decoder.layers[1].fc1, []
    layer.register_forward_hook(lambda _, __, output: outputs.append(output.detach().flatten(0, -2)))
    model.double()(**batch_of(folder))
    layer.bias.data[:16] -= outputs[0][:16, :16].diagonal()
    _save(folder, model.float())


def distilgpt2(folder):
    """A pretrained model of 50,257 tokens, on rows whose next token it knows."""
    name = "distilbert/distilgpt2"
    rows = [", ".join(map(str, range(1, end))) for end in (25, 23)]
    _save(folder, load(name), transformers.AutoTokenizer.from_pretrained(name), rows)
