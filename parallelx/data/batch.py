"""A batch: the keyword arguments of one call of a model."""

import torch

ModelInputs = dict[str, torch.Tensor]
IGNORED_LABEL = -100


def batch_rows(batch: ModelInputs) -> int:
    """A tensor with one row, such as position ids, may serve them all."""
    return max(len(value) for value in batch.values())


def batch_tokens(batch: ModelInputs) -> int:
    """Tokens that are not padding; 0 for images and sound."""
    if "input_ids" not in batch:
        return 0
    return int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()


def place(batch: ModelInputs, device: torch.device, dtype: torch.dtype) -> ModelInputs:
    return {name: value.to(device, dtype if value.is_floating_point() else None) for name, value in batch.items()}
