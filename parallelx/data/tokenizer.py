"""A model's tokenizer as the keys of `data` set it up, and which tokens are special."""

import inspect
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from parallelx.config.schema import DataConfig
from parallelx.data.chat.template import ChatTemplate
from parallelx.data.chat.turns import end_of_turn_mark
from parallelx.errors import ConfigError, UserError, first_line
from parallelx.models.spec import ModelSpec

# transformers reads these while it loads a tokenizer, which may keep no trace of them.
_LOADING_ARGUMENTS = {
    *("add_bos_token", "add_eos_token", "add_prefix_space", "additional_special_tokens", "extra_special_tokens"),
    *("backend", "fix_mistral_regex", "from_slow", "legacy", "tokenizer_file", "tokenizer_type", "use_fast"),
    *("cache_dir", "local_files_only", "revision", "subfolder", "token", "trust_remote_code"),
}


def configured_tokenizer(spec: ModelSpec, data: DataConfig) -> Any | None:
    """The tokenizer that the job reads with, and saves."""
    try:
        tokenizer = spec.tokenizer(**data.tokenizer)
    except (AttributeError, TypeError) as error:
        if not data.tokenizer:
            raise
        raise ConfigError([f"The tokenizer refuses data.tokenizer ({first_line(error)}). Fix or drop it."]) from error
    if tokenizer is None:
        return None
    _refuse_unread_arguments(tokenizer, data)
    if data.add_tokens:
        # To add an ordinary token again would cut it out of every word that has it.
        known = tokenizer.get_vocab()
        tokenizer.add_tokens([token for token in data.add_tokens if token not in known])
    return with_template(tokenizer, data)


def with_template(tokenizer: Any, data: DataConfig) -> Any:
    if data.chat_template:
        try:
            tokenizer.chat_template = Path(data.chat_template).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            cause = f"data.chat_template={data.chat_template} cannot be read ({first_line(error)})"
            raise UserError(f"{cause}. Give a Jinja file in UTF-8.") from error
    return tokenizer


def _refuse_unread_arguments(tokenizer: Any, data: DataConfig) -> None:
    """transformers takes any argument without a word: a misspelt one, or one for calling a tokenizer."""
    constructors = [vars(kind)["__init__"] for kind in type(tokenizer).__mro__ if "__init__" in vars(kind)]
    named = {name for constructor in constructors for name in inspect.signature(constructor).parameters}
    for key in data.tokenizer:
        if key not in named | _LOADING_ARGUMENTS and not hasattr(tokenizer, key):
            is_for_calls = key in inspect.signature(tokenizer.__call__).parameters
            fix = "Set task.seq_len to cut the rows" if is_for_calls else "Check its spelling"
            raise ConfigError([f"A {type(tokenizer).__name__} does not read data.tokenizer.{key}. {fix}, or drop it."])


_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def byte_tokenizer() -> Any:
    """Each byte of UTF-8 is the token with that number."""
    # The byte-level step keeps the printable characters of Latin-1, and moves the other bytes past 255 in order.
    kept = {ord(character) for character in pre_tokenizers.ByteLevel.alphabet()}
    moved = (chr(code) for code in range(256, 512))
    tokenizer = Tokenizer(models.BPE({chr(byte) if byte in kept else next(moved): byte for byte in range(256)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=_TEMPLATE)


def pad_token_id(config: Any) -> int:
    text = config.get_text_config()
    for name in ("pad_token_id", "eos_token_id"):
        token = getattr(text, name, None)
        token = token[0] if isinstance(token, list) and token else token
        if isinstance(token, int) and 0 <= token < text.vocab_size:
            return token
    return 0


def stop_token_ids(tokenizer: Any, generation_config: Any, *, learns_turns: bool) -> list[int]:
    """The tokens at which the saved model stops: the model's own, then the tokenizer's end token.

    If the model `learns_turns` and its chat template ends them with none of those, that end-of-turn mark is added.
    """
    own = getattr(generation_config, "eos_token_id", None)
    given = [*(own if isinstance(own, list | tuple) else [own]), tokenizer.eos_token_id]
    ids = [token for token in dict.fromkeys(given) if token is not None and 0 <= token < len(tokenizer)]
    templates = tokenizer.chat_template
    source = templates.get("default") if isinstance(templates, dict) else templates
    if not (learns_turns and source):
        return ids
    marks = {text: token for text, token in tokenizer.get_added_vocab().items() if text.strip()}
    mark = end_of_turn_mark(ChatTemplate(tokenizer, source), [tokenizer.decode([token]) for token in ids], list(marks))
    return [*ids, marks[mark]] if mark else ids


def target_language_tokens(tokenizer: Any) -> dict[str, int]:
    """The generation settings that start a translation as its labels start.

    Those begin with the language or, where the decoder starts from their last token, end with it.
    """
    first, *_, last = tokenizer(text_target="a")["input_ids"]
    if first in tokenizer.all_special_ids:
        return {"forced_bos_token_id": first}
    return {} if last == tokenizer.eos_token_id else {"decoder_start_token_id": last}


def ordinary_tokens(config: Any) -> torch.Tensor:
    """Token ids with no special meaning."""
    text = config.get_text_config()
    settings = config.to_dict() | text.to_dict()
    special = [value for key, value in settings.items() if key.endswith(("token_id", "token_index", "pad_index"))]
    ids = [token for value in special for token in (value if isinstance(value, list) else [value])]
    tokens = torch.arange(text.vocab_size)
    return tokens[~torch.isin(tokens, torch.tensor([token for token in ids if isinstance(token, int)]))]
