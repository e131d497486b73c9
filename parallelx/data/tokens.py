"""What a model's config and tokenizer say of its tokens."""

from typing import Any

import torch

from parallelx.data.chat_template import ChatTemplate
from parallelx.data.turns import end_of_turn_mark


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


def most_positions(model: Any) -> int | None:
    """The longest row that the model was made for, if its config says."""
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    if not isinstance(limit, int) or limit <= 0:
        return None
    for name, module in model.named_modules():
        # RoBERTa and its kin number positions from after the padding token.
        if "position" in name and getattr(module, "num_embeddings", 0) == limit and module.padding_idx is not None:
            limit -= module.padding_idx + 1
    return limit
