"""Proves that a model keeps packed documents apart. The verdict cannot: the reference would mix them too."""

from typing import Any

import torch

from parallelx.data.batch import pack
from parallelx.data.tokenizer import ordinary_tokens
from parallelx.errors import Unsupported, first_line
from parallelx.planning.sketch import Sketch

_LIMIT = 1e-4


def refuse_unless_packable(meta_model: Any) -> None:
    """Each document of a packed batch must get the logits that it gets alone."""
    name, fix = type(meta_model).__name__, "drop data.pack"
    if not meta_model.can_generate() or meta_model.config.is_encoder_decoder:
        raise Unsupported(f"Only a decoder's documents can be packed, and {name} is none; {fix}.")
    if "flash" in (meta_model.config._attn_implementation or ""):
        fix = f"set model.config.attn_implementation=sdpa, or {fix}"
        raise Unsupported(f"Flash attention keeps packed documents apart only in a batch of one row; {fix}.")
    tokens = ordinary_tokens(meta_model.config)
    tokens = tokens[torch.randint(len(tokens), (14,), generator=torch.Generator().manual_seed(0))]
    first, second = ({"input_ids": part, "labels": part} for part in tokens.split([6, 8]))
    batch = pack([[first, second], [second, first]], 0)
    try:
        sketch = Sketch.of(meta_model, batch)
        packed = sketch.run({key: batch[key] for key in ("input_ids", "position_ids")}).logits[0, 6:]
        alone = sketch.run({"input_ids": second["input_ids"][None]}).logits[0]
    except Exception as error:
        raise Unsupported(f"{name} cannot run packed documents ({first_line(error)}); {fix}.") from error
    if not (packed - alone).norm() <= _LIMIT * (alone - alone.mean(0)).norm():
        raise Unsupported(f"In {name}, a packed document would depend on those before it; {fix}.")
