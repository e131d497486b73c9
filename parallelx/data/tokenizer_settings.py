"""A model's tokenizer as `data.tokenizer` and `data.chat_template` set it up, and which tokens are special."""

import inspect
from pathlib import Path
from typing import Any

from parallelx.config.schema import DataConfig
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
