"""Puts several documents in each row. transformers keeps them apart by their positions, which start again in each."""

import torch

from parallelx.data.batch import IGNORED_LABEL, ModelInputs


def pack(rows: list[list[dict[str, torch.Tensor]]], pad_token_id: int) -> ModelInputs:
    """A batch with several documents in each row, which transformers keeps apart by their restarting positions.

    It has no attention mask: the padding is one more document.
    """
    lengths = [sum(len(document["input_ids"]) for document in row) for row in rows]
    batch: dict[str, list[torch.Tensor]] = {"input_ids": [], "position_ids": [], "labels": []}
    for row, length in zip(rows, lengths, strict=True):
        missing = (max(lengths) - length,)
        row = [*row, {"input_ids": torch.full(missing, pad_token_id), "labels": torch.full(missing, IGNORED_LABEL)}]
        for name in ("input_ids", "labels"):
            batch[name].append(torch.cat([document[name] for document in row]))
        batch["position_ids"].append(torch.cat([torch.arange(len(document["labels"])) for document in row]))
    return {name: torch.stack(values) for name, values in batch.items()}
