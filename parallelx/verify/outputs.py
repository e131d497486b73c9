"""Which of a model's outputs are compared, and at which positions."""

from collections.abc import Mapping
from typing import Any

import torch

from parallelx.errors import Unsupported
from parallelx.result import Check
from parallelx.verify.distance import Distance, distance_between
from parallelx.verify.explain import explain
from parallelx.verify.observation import Observation
from parallelx.verify.tensor_file import StoredTensor
from parallelx.verify.tolerance import Tolerance, verdict_on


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


def compare_output(
    name: str,
    actual: StoredTensor | None,
    truth: StoredTensor,
    noisy: StoredTensor,
    tolerance: Tolerance,
    factors: tuple[int, ...] = (),
    *,
    mask: torch.Tensor | None = None,
    noise: float = 0.0,
) -> tuple[Check, float | None]:
    """Compare the vectors along the last dim at the positions in `mask`, a few rows at a time.

    `noise` is a floor for the noise. Also returns the smallest fault in the whole output that would have shown.
    """
    if actual is None or actual.stored.shape != truth.stored.shape:
        found = "missing" if actual is None else f"of shape {actual.stored.shape}"
        detail = f"{found}, where the reference has {truth.stored.shape}"
        return Check(name, False, None, None, name, detail, where_kind="output"), None

    def distance_in(rows: slice) -> Distance:
        sides = actual.rows(rows), truth.rows(rows), noisy.rows(rows)
        return distance_between(*sides, tolerance, mask=None if mask is None else mask[rows], noise=noise)

    distance, rows = max(((distance_in(rows), rows) for rows in actual.spans()), key=lambda pair: pair[0].share)
    check = verdict_on(name, distance.error, distance.limit, name)
    if not check.passed:
        likeness = explain(actual.rows(rows), truth.rows(rows), ranks=factors)
        check.detail = f"judged by {distance.measure}" + (f"; {likeness}" if likeness else "")
        check.where_kind = "output"
    elif distance.resolution > tolerance.too_noisy:
        check.decided = False
        check.detail = "the plain model's own are too noisy to decide"
    return check, distance.resolution


def unpadded(batch: Mapping[str, Any], config: Any) -> torch.Tensor | None:
    """The positions that are not padding. Outputs at the others mean nothing, and attention kernels differ on them."""
    mask = None if config.is_encoder_decoder else batch.get("attention_mask")
    return mask.bool() if isinstance(mask, torch.Tensor) else None
