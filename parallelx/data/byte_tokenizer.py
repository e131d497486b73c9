"""The tokenizer of a random model that has none, so that a tiny twin can still read a user's files."""

from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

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
