"""Pairs of models."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.planted.pairs import Pair

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_MERGES = [("t", "h"), ("th", "e"), ("i", "n"), ("a", "n"), ("e", "r")]
_UP, _QUERY = "model.layers.1.mlp.up_proj.weight", "model.layers.0.self_attn.q_proj.weight"


def tokenizer(merges=_MERGES, start="<s> $A", **settings):
    names = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    backend = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(start, special_tokens=[("<s>", 1)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special | settings)


def model(model_type="llama", auto=AutoModelForCausalLM, **settings):
    """Its weights are large enough for its predictions to depend on the text."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 272}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.15}
    if model_type not in ("gpt2", "t5"):
        sizes |= {"intermediate_size": 128, "num_key_value_heads": 2}
    torch.manual_seed(0)
    return auto.from_config(AutoConfig.for_model(model_type, **sizes | settings)).eval()


def saved(folder, made, **options):
    made.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def set_keys(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def edit_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    weights = change(weights) or weights
    save_file({name: each.contiguous() for name, each in weights.items()}, folder / "model.safetensors")


def copied(change, *model_type, **settings):
    """A model, and a copy of its folder that `change` has edited."""

    def make(folder):
        a = saved(folder / "a", model(*model_type, **settings))
        change(shutil.copytree(a, folder / "b"))
        return ["a", "b"]

    return make


def keyed(file, *model_type, **values):
    return copied(lambda folder: set_keys(folder / file, **values), *model_type)


def weight(name, change, *, dtype=torch.float32):
    def edit(weights):
        return {key: each.to(dtype) for key, each in (weights | {name: change(weights[name])}).items()}

    return copied(lambda folder: edit_weights(folder, edit))


def tokenized(**changes):
    return copied(lambda folder: tokenizer(**changes).save_pretrained(folder))


def resaved(*dtypes, model_type="llama", settings=None, **options):
    def make(folder):
        made = model(model_type, **settings or {})
        saved(folder / "a", made)
        for dtype in dtypes:
            made.to(dtype)
        saved(folder / "b", made, **options)
        return ["a", "b"]

    return make


def adapted(folder, base=None, config="LoraConfig", **settings):
    """Saves a base and an adapter that has learned something, and returns peft's model."""
    import peft

    made = base or model()
    saved(folder / "base", made)
    loaded = type(made).from_pretrained(folder / "base")
    if config == "LoraConfig":
        settings = {"target_modules": "all-linear", "lora_alpha": 16} | settings
    wrapped = peft.get_peft_model(loaded, getattr(peft, config)(**{"task_type": "CAUSAL_LM"} | settings))
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn_like(parameter)
    wrapped.save_pretrained(folder / "adapter")
    return wrapped


def merged(change=None, *, dtype=torch.float32, base=None, order=1, **settings):
    """An adapter, and the folder into which it was merged in `dtype`, after `change` has edited a copy of it."""

    def make(folder):
        import peft

        made = base() if base else model()
        adapted(folder, made, **settings)
        used = shutil.copytree(folder / "adapter", folder / "used")
        if change:
            change(used)
        loaded = type(made).from_pretrained(folder / "base", dtype=dtype)
        saved(folder / "merged", peft.PeftModel.from_pretrained(loaded, used).merge_and_unload())
        return ["adapter", "merged"][::order]

    return make


def quantised(change=None, **settings):
    def make(folder):
        made = model(intermediate_size=256)
        # One outlier in each block of 64 values makes this layer's grid coarse.
        made.get_parameter(_UP).data[:, 7] = 3.0
        saved(folder / "a", made)
        if change:
            change(made)
        made.save_pretrained(folder / "source")
        config = transformers.BitsAndBytesConfig(**settings)
        saved(folder / "b", AutoModelForCausalLM.from_pretrained(folder / "source", quantization_config=config))
        return ["a", "b"]

    return make


def _on_a_grid(weights):
    def rounded(values):
        scale = values.abs().amax(1, keepdim=True) / 7
        return (values / scale).round() * scale

    return {name: rounded(each) if "proj" in name else each for name, each in weights.items()}


def _not_merged(folder):
    adapted(folder)
    return ["adapter", "base"]


def _slight_and_not_merged(folder):
    """The update is below bfloat16's rounding of all but the smallest weights."""
    adapted(folder, model().bfloat16(), lora_alpha=0.01)
    return ["adapter", "base"]


def _slight_with_alpha(alpha, base_dtype):
    return merged(
        lambda used: set_keys(used / "adapter_config.json", lora_alpha=alpha),
        dtype=torch.bfloat16,
        base=lambda: model().to(base_dtype),
        lora_alpha=0.05,
    )


def _as_mistral(folder: Path):
    set_keys(folder / "config.json", model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=None)


def _untied(folder):
    set_keys(folder / "config.json", tie_word_embeddings=False)
    edit_weights(folder, lambda weights: weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()})


def _renamed(change):
    return lambda folder: edit_weights(folder, lambda weights: {change(name): each for name, each in weights.items()})


def _with_token(folder):
    added = tokenizer()
    added.add_tokens(["<tool>"])
    added.save_pretrained(folder)


def _with_processors_template(folder):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE.replace("<assistant>", "<bot>")}))


def _one_value(values):
    values[3, 5] += 1e-3
    return values


def _interleaved(values):
    """The order of the rotary halves in Meta's own checkpoints."""
    return values.view(4, 2, 8, 64).transpose(1, 2).reshape(64, 64)


def _classifier():
    return model("bert", transformers.AutoModelForSequenceClassification)


def _swapped_labels(folder):
    set_keys(
        shutil.copytree(saved(folder / "a", _classifier()), folder / "b") / "config.json", id2label={0: "b", 1: "a"}
    )
    return ["a", "b"]


_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_T5 = {"auto": transformers.AutoModelForSeq2SeqLM, "d_kv": 16, "d_ff": 128, "decoder_start_token_id": 0}
_ROPE = {"rope_type": "default", "rope_theta": 500000.0}

DIFFERENT = {
    "rope theta": Pair(keyed("config.json", rope_parameters=_ROPE), "settings", "rope_theta", "500000"),
    "norm epsilon": Pair(keyed("config.json", rms_norm_eps=1e-5), "settings", "rms_norm_eps"),
    "activation": Pair(
        keyed("config.json", hidden_act="gelu"), "settings", "hidden_act", "Later differences: modules, at .*act_fn"
    ),
    "a window longer than the text": Pair(keyed("config.json", "mistral", sliding_window=999), "settings", "sliding_w"),
    "stop token": Pair(keyed("generation_config.json", eos_token_id=[2, 7]), "settings", "generation_config.eos_token"),
    "repetition penalty": Pair(keyed("generation_config.json", repetition_penalty=1.3), "settings", "repetition_pen"),
    "names of the classes": Pair(_swapped_labels, "settings", "id2label"),
    "an added token": Pair(copied(_with_token), "tokenizer", "vocabulary", "<tool>"),
    "no start token": Pair(tokenized(start="$A"), "tokenizer", "encoding", "<s>"),
    "a lost merge": Pair(tokenized(merges=_MERGES[:-1]), "tokenizer", "encoding"),
    "the longest input": Pair(tokenized(model_max_length=16), "tokenizer", "model_max_length"),
    "a lost tokenizer.json": Pair(copied(lambda folder: (folder / "tokenizer.json").unlink()), "tokenizer", ""),
    "padding side": Pair(tokenized(padding_side="left"), "tokenizer", "padding_side"),
    "a space in the template": Pair(
        tokenized(chat_template=TEMPLATE.replace("<assistant>", "<assistant> ")), "chat template", "", "<assistant> "
    ),
    "a processor's template": Pair(copied(_with_processors_template), "chat template", "", "<bot>"),
    "a scaled weight": Pair(weight(_UP, lambda each: each * 1.01), "weights", _UP, "1.01 times"),
    "a new norm, scaled": Pair(weight("model.norm.weight", lambda each: each * 1.001), "weights", "model.norm"),
    "one value": Pair(weight(_UP, _one_value), "weights", _UP),
    "a transposed weight": Pair(weight(_QUERY, torch.t), "weights", _QUERY, "transposed"),
    "interleaved rotary halves": Pair(weight(_QUERY, _interleaved), "weights", _QUERY, "rows are in another order"),
    "NaN": Pair(weight(_UP, lambda each: each.fill_diagonal_(torch.nan)), "weights", _UP, "NaN"),
    "a scaled weight in a 16-bit copy": Pair(
        weight(_UP, lambda each: each * 1.02, dtype=torch.bfloat16), "weights", _UP, r"1\.02\d* times"
    ),
    "a pruned weight": Pair(weight(_UP, lambda each: each * (each.abs() > 0.05)), "weights", _UP),
    "keys of a compiled model": Pair(copied(_renamed("_orig_mod.{}".format)), "weights", "embed_tokens", "_orig_mod"),
    "an adapter that was not merged": Pair(_not_merged, "weights", _QUERY, "without what A's adapter adds"),
    "a slight adapter that was not merged": Pair(_slight_and_not_merged, "weights", _QUERY, "without what A's"),
    "merged with another alpha": Pair(
        merged(lambda used: set_keys(used / "adapter_config.json", lora_alpha=8), dtype=torch.bfloat16),
        *("weights", _QUERY, r"0\.(5|49)\d* times what A's adapter adds"),
    ),
    "a slight adapter, merged with twice its alpha": Pair(
        _slight_with_alpha(0.1, torch.bfloat16), "weights", _QUERY, r"has (2|2\.0\d|1\.9\d) times what A's"
    ),
    "a slight adapter, merged with half its alpha after a cast": Pair(
        _slight_with_alpha(0.025, torch.float32), "weights", _QUERY, r"has 0\.(5|49)\d* times what A's"
    ),
    "merged into tied embeddings": Pair(
        merged(base=lambda: model(tie_word_embeddings=True), target_modules=["embed_tokens"]),
        "weights",
        "lm_head",
        "tied",
    ),
    "a quantised copy of other weights": Pair(
        quantised(lambda made: made.get_parameter(_QUERY).data.add_(0.01 * torch.randn(64, 64)), **_NF4),
        *("weights", _QUERY),
    ),
}
EQUAL = {
    "bfloat16": Pair(resaved(torch.bfloat16)),
    "float16": Pair(resaved(torch.float16)),
    "bfloat16 and back": Pair(resaved(torch.bfloat16, torch.float32)),
    "shards": Pair(resaved(max_shard_size="50KB")),
    "experts in bfloat16": Pair(resaved(torch.bfloat16, model_type="mixtral", settings=_EXPERTS)),
    "an encoder-decoder in float16": Pair(resaved(torch.float16, model_type="t5", settings=_T5)),
    "a window that padding fills": Pair(resaved(model_type="gemma2", settings={"head_dim": 16, "sliding_window": 8})),
    "keys without the base's prefix": Pair(copied(_renamed(lambda name: name.removeprefix("transformer.")), "gpt2")),
    "keys without effect": Pair(keyed("config.json", use_cache=False, attention_dropout=0.1, made_by="a tool")),
    "the stop token in a list": Pair(keyed("generation_config.json", eos_token_id=[2], top_k=50)),
    "a comment in the template": Pair(tokenized(chat_template="{# Ours #}" + TEMPLATE.replace("{{ ", "{{"))),
    "a tied head that is stored": Pair(copied(_untied, tie_word_embeddings=True)),
    "Llama as Mistral": Pair(copied(_as_mistral, max_position_embeddings=4096)),
    "merged": Pair(merged()),
    "merged in bfloat16": Pair(merged(dtype=torch.bfloat16)),
    "a slight adapter, merged": Pair(merged(base=lambda: model().bfloat16(), lora_alpha=0.01)),
    "merged in float16, and given first": Pair(merged(dtype=torch.float16, order=-1)),
    "DoRA, merged in bfloat16": Pair(merged(dtype=torch.bfloat16, use_dora=True)),
    "GPT-2 with rsLoRA, merged": Pair(merged(base=lambda: model("gpt2"), use_rslora=True, fan_in_fan_out=True)),
    "a classifier's adapter, merged": Pair(merged(base=_classifier, task_type="SEQ_CLS")),
    "IA3, merged": Pair(merged(config="IA3Config")),
    "nf4": Pair(
        quantised(**_NF4), verdict="partial", cause=r"most when quantised alone: model.layers.1.mlp.up_proj \("
    ),
    "int8": Pair(quantised(load_in_8bit=True), verdict="partial", cause="quantised to int8"),
    "4 bits, stored as float32": Pair(copied(lambda b: edit_weights(b, _on_a_grid)), verdict="partial", cause="KL is"),
}
