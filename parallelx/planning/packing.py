"""Proves that a model keeps the documents in one row apart: those of `data.pack`, and a batch's joined rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from parallelx.data.batch import IGNORED_LABEL, pack
from parallelx.data.tokenizer import ordinary_tokens
from parallelx.errors import Unsupported, first_line
from parallelx.models.structure import is_causal
from parallelx.parallel.padding_free.attention import IMPLEMENTATIONS, attending_by_row, call_joined
from parallelx.parallel.padding_free.rows import JoinedRows
from parallelx.planning.sketch import Sketch

_LIMIT, _LOSS_LIMIT = 1e-4, 1e-5
_FAR = 2**22


def refuse_unless_packable(meta_model: Any) -> None:
    """Each document of a packed batch must get the logits that it gets alone.

    The verdict cannot tell, since the reference would mix the documents too.
    """
    name, fix = type(meta_model).__name__, "drop data.pack"
    if not is_causal(meta_model):
        raise Unsupported(f"Packing needs a decoder-only model, which {name} is not; {fix}.")
    if "flash" in (meta_model.config._attn_implementation or ""):
        fix = f"set model.config.attn_implementation=sdpa, or {fix}"
        raise Unsupported(f"Flash attention keeps packed documents apart only in a batch of one row; {fix}.")
    tokens = _random_tokens(meta_model, 14)
    first, second = ({"input_ids": part, "labels": part} for part in tokens.split([6, 8]))
    batch = pack([[first, second], [second, first]], 0)
    try:
        sketch = Sketch.of(meta_model, batch)
        packed = sketch.run({key: batch[key] for key in ("input_ids", "position_ids")}).logits[0, 6:]
        alone = sketch.run({"input_ids": second["input_ids"][None]}).logits[0]
    except Exception as error:
        raise Unsupported(f"{name} cannot run packed documents ({first_line(error)}); {fix}.") from error
    if not _is_close(packed, alone):
        raise Unsupported(f"In {name}, a packed document would depend on those before it; {fix}.")


def why_not_joinable(meta_model: Any) -> str | None:
    """A clause on why the model's rows need their padding. None if joining them changes no logit and no loss."""
    name = type(meta_model).__name__
    if not is_causal(meta_model):
        return f"{name} is not a decoder-only model"
    if (attention := meta_model.config.get_text_config()._attn_implementation) not in IMPLEMENTATIONS:
        return f"its attention is {attention}"
    lengths = [6, 11, 3]
    tokens = _random_tokens(meta_model, len(lengths), max(lengths) + 1)
    mask = torch.arange(tokens.shape[1]) < torch.tensor(lengths)[:, None]
    padded = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, IGNORED_LABEL)}
    try:
        sketch = Sketch.of(meta_model, padded)
        expected = sketch.run(padded)
        for is_attended_singly in (True, False):
            rows = JoinedRows(lengths, tokens.shape[1], tokens.device, is_attended_singly)
            with attending_by_row(), _FarAlong(rows.length):
                joined = call_joined(lambda **inputs: sketch.run(inputs), rows, padded)
            has_same_loss = (joined.loss - expected.loss).abs() <= _LOSS_LIMIT * expected.loss.abs()
            if not (has_same_loss and _is_close(rows.padded(joined.logits)[mask], expected.logits[mask])):
                return f"{name} does not keep joined rows apart"
    except Exception as error:
        return f"{name} cannot run joined rows ({first_line(error)})"
    return None


class _FarAlong(TorchFunctionMode):
    """Has code that counts a joined row's tokens by itself, and not by their positions, find them far along in it.

    Llama 4 scales its queries by such a count, in steps that a short row would never reach.
    """

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        return output + _FAR if func is torch.arange and args in ((self._length,), (0, self._length)) else output


def _random_tokens(meta_model: Any, *shape: int) -> torch.Tensor:
    tokens = ordinary_tokens(meta_model.config)
    return tokens[torch.randint(len(tokens), shape, generator=torch.Generator().manual_seed(0))]


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Relative to how much the logits vary between positions."""
    return bool((actual - expected).norm() <= _LIMIT * (expected - expected.mean(0)).norm())
