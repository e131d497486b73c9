"""A small model of each kind that can be fine-tuned, with data for it."""

import numpy
import soundfile
import transformers

from tests.finetune.samples import SIZES, chat_tokenizer, conversations, save_model, write_rows

TOKENS = {"vocab_size": 264, "eos_token_id": 256, "bos_token_id": None}


def save_vision_language_model(folder):
    """A checkpoint of which AutoModelForCausalLM loads the text part alone, under other paths."""
    # Its tokenizer's class adds a token beyond this vocabulary.
    text = SIZES | TOKENS | {"vocab_size": 259, "num_key_value_heads": 4, "head_dim": 16, "initializer_range": 0.1}
    text |= {"layer_types": ["full_attention"] * 2}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
    marks = {"image_token_id": 1, "video_token_id": 2, "vision_start_token_id": 3, "vision_end_token_id": 4}
    save_model(folder, "Qwen3_5ForConditionalGeneration", text_config=text, vision_config=vision, **marks)
    chat_tokenizer().save_pretrained(folder)
    (folder / "video_preprocessor_config.json").write_text('{"video_processor_type": "Qwen3VLVideoProcessor"}')
    return folder


def _chats(data):
    rows = [{"messages": messages} for messages in conversations(3)[1:]]
    return f"data=chat data.path={write_rows(data / 'metadata.jsonl', rows)}"


def _labelled(data):
    rows = [{"text": text, "label": label} for text, label in [("sun", "hot"), ("an ice", "cold"), ("May", "mild")]]
    return f"data=dataset data.path={write_rows(data / 'metadata.jsonl', rows)}"


def decoder(base, data):
    """A base model, whose own end token is not the one that ends a turn."""
    save_model(base, "LlamaForCausalLM", **SIZES, **TOKENS | {"eos_token_id": 258}, tie_word_embeddings=True)
    chat_tokenizer().save_pretrained(base)
    return f"{_chats(data)} model.config.rms_norm_eps=0.01"


def vision_language(base, data):
    save_vision_language_model(base)
    return _chats(data)


def classifier(base, data):
    """A decoder with a new head, and without a pad token."""
    save_model(base, "LlamaForCausalLM", **SIZES, **TOKENS, initializer_range=0.1)
    tokenizer = chat_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = None, "left"
    tokenizer.init_kwargs["padding_side"] = "left"
    tokenizer.save_pretrained(base)
    return f"{_labelled(data)} model.architecture=LlamaForSequenceClassification data.labels=[mild,hot,cold]"


def t5(base, data):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    tokenizer = transformers.T5Tokenizer(
        vocab=[(piece, -1.0) for piece in ["<pad>", "</s>", "<unk>", "▁", *"Macdehilmnostuy"]], extra_ids=0
    )
    save_model(base, "T5ForConditionalGeneration", **sizes, vocab_size=len(tokenizer), decoder_start_token_id=0)
    tokenizer.save_pretrained(base)
    return _labelled(data)


def whisper(base, data):
    marks = ["endoftext", "startoftranscript", "en", "zh", "de", "es", "translate", "transcribe", "notimestamps"]
    ids = {token: at for at, token in enumerate([*"abcdefghijklmnopqrstuvwxyzĠ", *(f"<|{mark}|>" for mark in marks)])}
    tokens = {f"{name}_token_id": ids["<|endoftext|>"] for name in ("bos", "eos", "pad")}
    tokens["decoder_start_token_id"] = ids["<|startoftranscript|>"]
    sizes = {"d_model": 16, "max_source_positions": 50, "vocab_size": len(ids), "begin_suppress_tokens": None}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    save_model(base, "WhisperForConditionalGeneration", **sizes, **tokens, init_std=0.2)
    transformers.GenerationConfig(
        **tokens,
        is_multilingual=True,
        lang_to_id={f"<|{name}|>": ids[f"<|{name}|>"] for name in marks[2:6]},
        task_to_id={name: ids[f"<|{name}|>"] for name in marks[6:8]},
        no_timestamps_token_id=ids["<|notimestamps|>"],
    ).save_pretrained(base)
    tokenizer = transformers.WhisperTokenizer(vocab=ids, merges=[], extra_special_tokens=list(ids)[-8:])
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(chunk_length=1), tokenizer).save_pretrained(base)
    for word, pitch in (("bajo", 0.1), ("agudo", 1.1)):
        soundfile.write(data / f"{word}.wav", numpy.sin(numpy.arange(6000) * pitch) / 2, 16000)
    write_rows(data / "metadata.jsonl", [{"file_name": f"{word}.wav", "text": word} for word in ("bajo", "agudo")])
    return f"data=dataset data.path={data} data.tokenizer.language=es"


def prepare(kind, folder):
    """Save the model as base/ and its data as data/, and return the overrides of a short run that evaluates on that."""
    (folder / "data").mkdir(parents=True)
    own = kind(folder / "base", folder / "data")
    return f"model={folder}/base task=finetune task.steps=2 task.lr=1e-2 data.eval_path=${{data.path}} {own}"
