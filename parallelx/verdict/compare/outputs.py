"""Which of a model's outputs are compared, and at which positions."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from parallelx.errors import Unsupported
from parallelx.result import Check
from parallelx.verdict.compare.distance import Distance, distance_between, explain
from parallelx.verdict.compare.tolerance import Tolerance, verdict_on
from parallelx.verdict.record.sampling import LogitSketch
from parallelx.verdict.record.tensor_file import Reader, StoredTensor


def outputs_of(output: Mapping[str, Any], rows: int, sketch: LogitSketch | None = None) -> dict[str, torch.Tensor]:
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
    if sketch and "logits" in found:
        found["logits"] = sketch.of(found["logits"])
    first = "logits" if "logits" in found else next(iter(found))
    return {"logits" if name == first else name: value for name, value in found.items()}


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
    if actual is None or actual.shape != truth.shape:
        found = "missing" if actual is None else f"of shape {actual.shape}"
        detail = f"{found}, where the reference has {truth.shape}"
        return Check(name, False, None, None, name, detail, where_kind="output"), None

    def distance_in(rows: slice) -> Distance:
        sides = actual.rows(rows), truth.rows(rows), noisy.rows(rows)
        return distance_between(*sides, tolerance, mask=None if mask is None else mask[rows], noise=noise)

    distance, rows = max(((distance_in(rows), rows) for rows in actual.spans()), key=lambda pair: pair[0].share)
    check = verdict_on(name, distance.error, distance.limit, name)
    if not check.passed:
        likeness = explain(actual.rows(rows), truth.rows(rows), ranks=factors)
        check.detail = f"measured on {distance.measure}" + (f"; {likeness}" if likeness else "")
        check.where_kind = "output"
    elif distance.resolution > tolerance.too_noisy:
        check.decided = False
        check.detail = "the unsplit model's own rounding error is too large to decide"
    return check, distance.resolution


def unpadded(batch: Mapping[str, Any], config: Any) -> torch.Tensor | None:
    """The positions that are not padding. Outputs at the others mean nothing, and attention kernels differ on them."""
    mask = None if getattr(config, "is_encoder_decoder", False) else batch.get("attention_mask")
    return mask.bool() if isinstance(mask, torch.Tensor) and mask.ndim == 2 else None


Tokens = list[list[int]]
# A step and a row, both from 0.
Place = tuple[int, int]
NO_TIE = "the reference's scores for the two tokens differ by more than rounding error"


def partings(actual: Tokens, expected: Tokens) -> list[Place]:
    """For each row that differs, the first step at which it does."""
    places = []
    for row, pair in enumerate(itertools.zip_longest(actual, expected, fillvalue=list[int]())):
        steps = (step for step, (one, other) in enumerate(itertools.zip_longest(*pair)) if one != other)
        if (step := next(steps, None)) is not None:
            places.append((step, row))
    return places


def place_of(step: int, row: int) -> str:
    return f"token {step + 1} of row {row + 1}"


def first_false_tie(
    logits: tuple[Reader, Reader, Reader], tolerance: Tolerance, tokens: Tokens, rivals: Tokens
) -> Place | None:
    """The first place where a token gained more on its rival, the truth's best, than the noise in the logits allows.

    `logits` are the actual ones, the truth's and the noise run's.
    """
    places = sorted(
        (step, row) for row, own in enumerate(tokens) for step, token in enumerate(own) if token != rivals[row][step]
    )
    if not places:
        return None
    actual, truth, noisy = (read() for read in logits)
    noises = (noisy - truth).where(truth.abs() < 1e4, 0).square().mean(-1).sqrt().nan_to_num(0)
    for step, row in places:
        pair = torch.tensor([tokens[row][step], rivals[row][step]])
        errors = actual[row, step, pair].double() - truth[row, step, pair]
        rounding = tolerance.floor * float(truth[row, step, pair].abs().max())
        # Either logit may be off, and each by more than the typical one is.
        limit = 4 * tolerance.multiple * max(float(noises[row, step]), float(noises.median()), rounding / 2)
        if not errors[0] - errors[1] <= limit:
            return step, row
    return None
