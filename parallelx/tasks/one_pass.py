"""The float64 model's logits along known tokens, from one forward in the place of one for each token."""

from collections.abc import Callable
from typing import Any

import torch

from parallelx.data.batch import ModelInputs
from parallelx.models.calls import argument_names
from parallelx.models.structure import is_built_in
from parallelx.verdict.compare.outputs import Tokens

# The steps that are decoded all the same: the prompt's, and the first that reads the cache.
DECODED_STEPS = 2
# The one pass must equal them to this share of the noise, which is the narrower model's error.
_SHARE_OF_NOISE = 0.1
# How much larger than theirs the noise of any other step may be. GPT-2's is up to four times as large by chance.
_MOST_NOISE = 8.0
# In float64, attention takes memory for the square of its length.
_MOST_POSITIONS = 1024


def can_take_one_pass(model: Any, prompts: ModelInputs, tokens: Tokens) -> bool:
    """Whether one of transformers' own decoders continues a short text, with all rows to the same length."""
    if model.config.is_encoder_decoder or not is_built_in(model):
        return False
    if prompts.keys() != {"input_ids", "attention_mask"} or "logits_to_keep" not in argument_names(model):
        return False
    is_even = len(set(map(len, tokens))) == 1 and len(tokens[0]) > 2 * DECODED_STEPS
    return is_even and prompts["input_ids"].numel() + sum(map(len, tokens)) <= _MOST_POSITIONS


def logits_in_one_pass(
    model: Any, generate: Callable[..., Any], prompts: ModelInputs, tokens: Tokens
) -> torch.Tensor | None:
    """The logits from which each of `tokens` was picked. `generate` makes the masks and positions, as for a prompt."""
    given = torch.tensor(tokens)[:, :-1]
    longer = {
        "input_ids": torch.cat([prompts["input_ids"], given], 1),
        "attention_mask": torch.cat([prompts["attention_mask"], torch.ones_like(given)], 1),
    }
    calls: list[torch.Tensor] = []
    with model.register_forward_hook(lambda _module, _inputs, output: calls.append(output.logits)):
        generate(longer, max_new_tokens=1, logits_to_keep=len(tokens[0]))
    # `generate` hands on its logits in float32.
    return calls[0].float().cpu() if len(calls) == 1 else None


def stands_for_decoding(one_pass: torch.Tensor, decoded: torch.Tensor, narrow: torch.Tensor) -> bool:
    """Whether decoding every step would give the logits of the one pass. For most models it does.

    Where a position depends on the length, as under dynamic RoPE, the first steps differ from those `decoded`.
    Where the cache departs from the whole sequence later on, the logits that the plain model decoded in
    float32, `narrow`, move away. That would be taken for rounding, and widen the limit.
    """
    if one_pass.shape != narrow.shape:
        return False
    steps = decoded.shape[1]
    noise = _error_by_step(narrow[:, :steps], decoded).max()
    is_equal = _error_by_step(one_pass[:, :steps], decoded).max() <= _SHARE_OF_NOISE * noise
    return bool(is_equal and _error_by_step(narrow, one_pass).max() <= _MOST_NOISE * noise)


def _error_by_step(logits: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(logits - truth, dim=(0, 2))
