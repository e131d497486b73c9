"""Which of a model's outputs are compared, and at which positions."""

from collections.abc import Mapping
from typing import Any

import torch

from parallelx.errors import Unsupported
from parallelx.result import Check
from parallelx.verify.compare import Evidence
from parallelx.verify.observation import Observation

# The name under which a forward without gradients is watched.
FORWARD = "forward pass"


def outputs_of(output: Mapping[str, Any], rows: int) -> dict[str, torch.Tensor]:
    """The outputs that have a row for each example. The first is named `logits`, whatever the model calls it."""
    found = {
        name: value
        for name, value in output.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.shape[:1] == (rows,)
        # An encoder's states reach the logits, and are checked through them.
        if "loss" not in name and not name.startswith("encoder_")
    }
    if not found:
        raise Unsupported("The model returns no tensor with a row for each example, so there is nothing to compare.")
    first = "logits" if "logits" in found else next(iter(found))
    return {"logits" if name == first else name: value for name, value in found.items()}


def record_outputs(observation: Observation, output: Mapping[str, Any], rows: int) -> None:
    outputs = outputs_of(output, rows)
    observation.values["outputs"] = list(outputs)
    for name, value in outputs.items():
        observation.record(name, value)


def check_outputs(evidence: Evidence, batch: Mapping[str, Any], config: Any) -> list[Check]:
    """A check of each output. That of `logits` comes first."""
    names = sorted(evidence.truth.values["outputs"], key=lambda name: name != "logits")
    return [evidence.output(name, mask=unpadded(batch, config)) for name in names]


def unpadded(batch: Mapping[str, Any], config: Any) -> torch.Tensor | None:
    """The positions that are not padding. Outputs at the others mean nothing, and attention kernels differ on them."""
    mask = None if config.is_encoder_decoder else batch.get("attention_mask")
    return mask.bool() if isinstance(mask, torch.Tensor) else None
