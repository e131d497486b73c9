"""How far a tensor is from the truth: over all of it, and at its worst position, column and element.

A position is one vector along the last dim. A mean alone would hide one wholly wrong position or column.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from parallelx.verdict.compare.tolerance import Tolerance

MEASURES = ("all values", "the worst position", "the worst column", "the worst value")
_CHUNK = 2**20
_MANY_VALUES = 256
# The largest of many errors varies more from run to run than their mean does.
_ROOM_FOR_THE_WORST = 2.0


@dataclass(frozen=True)
class Distance:
    """The measure by which a tensor is nearest to its limit, or furthest past it."""

    error: float
    limit: float
    measure: str
    # The limit on the error over all values: the smallest fault in the whole tensor that would show.
    resolution: float

    @property
    def passed(self) -> bool:
        return self.error <= self.limit

    @property
    def share(self) -> float:
        """How much of the limit the error takes."""
        return math.inf if math.isnan(self.error) else self.error / self.limit


def distance_between(
    actual: torch.Tensor,
    truth: torch.Tensor,
    noise_run: torch.Tensor,
    tolerance: Tolerance,
    *,
    mask: torch.Tensor | None = None,
    noise: float = 0.0,
) -> Distance:
    """Compare at the positions in `mask`. Each measure's limit comes from the same measure of `noise_run`."""
    width = truth.shape[-1] if truth.ndim > 1 else 1
    matrices = [tensor.reshape(-1, width) for tensor in (truth, actual, noise_run)]
    if mask is not None and mask.shape == truth.shape[:-1] and not mask.all():
        matrices = [matrix[mask.flatten()] for matrix in matrices]
    sizes, errors, noises = _measure(*matrices)
    # In 32 bits, single positions are as steady as the mean.
    rooms = [1.0, _ROOM_FOR_THE_WORST if tolerance.is_coarse else 1.0, _ROOM_FOR_THE_WORST, _ROOM_FOR_THE_WORST]
    limits = [
        room * size * tolerance.limit(own / size, noise) for room, size, own in zip(rooms, sizes, noises, strict=True)
    ]
    if not tolerance.is_coarse:
        limits[0] = limits[1]
    elif matrices[0].numel() >= _MANY_VALUES:
        limits[0] *= tolerance.share_for_many
    # In a few rows, one value decides its column too.
    judged = range(len(MEASURES) if tolerance.judges_single_values else MEASURES.index("the worst column"))
    at = max(judged, key=lambda at: math.inf if math.isnan(errors[at]) else errors[at] / limits[at])
    return Distance(errors[at], limits[at], MEASURES[at], limits[0])


def _measure(truth: torch.Tensor, *others: torch.Tensor) -> list[list[float]]:
    """The four `MEASURES` of `truth` itself, and then of each other tensor's error.

    All are relative to the truth's root mean square.
    """
    if not truth.numel():
        return [[1.0] * 4, *[[0.0] * 4] * len(others)]
    rows, columns, elements = [], 0, []
    for scaled in _scaled_chunks(truth, others):
        squares = scaled.square_()
        rows.append(squares.mean(2))
        columns = columns + squares.sum(1).double()  # type: ignore[assignment]
        elements.append(squares.amax((1, 2)))
    by_row, by_column = torch.cat(rows, 1).double(), torch.as_tensor(columns) / len(truth)
    squared = torch.stack([by_row.mean(1), by_row.amax(1), by_column.amax(1), torch.stack(elements).amax(0)], 1)
    sizes, *errors = (squared / squared[0, 0].clamp(min=1e-300)).sqrt().tolist()
    return [[max(size, 1.0) for size in sizes], *errors]


def _scaled_chunks(truth: torch.Tensor, others: tuple[torch.Tensor, ...]) -> Iterator[torch.Tensor]:
    """Yield the truth and each other tensor's error, stacked, a few rows at a time.

    Outliers are scaled down to the usual size, so that they do not drown the other values.
    """
    usual, dtype = _usual_size(truth), torch.promote_types(truth.dtype, torch.float32)
    # Some heads rule tokens out with the lowest number there is. Where both do, they agree.
    lowest = max([-1e30, *(torch.finfo(other.dtype).min for other in others if other.is_floating_point())])
    step = max(1, _CHUNK // truth.shape[1])
    for start in range(0, len(truth), step):
        stacked = torch.stack([tensor[start : start + step].to(dtype) for tensor in (truth, *others)])
        true = stacked[0]
        if true.min() <= lowest:
            both = (stacked <= lowest) & (true <= lowest)
            stacked.masked_fill_(both, 0)
        size = true.abs()
        of_row = size[:, :: truth.shape[1] // 64 | 1].median(1, keepdim=True).values
        stacked[1:] -= true
        yield stacked.div_(torch.maximum(size, (10 * of_row).clamp_(usual, max(usual, 1e4))))


def _usual_size(truth: torch.Tensor) -> float:
    """Ten times the median magnitude, leaving out zeros and values that only mask."""
    sample = truth.reshape(-1)[:: truth.numel() // 2**12 | 1].abs().double()
    ordinary = sample[(sample > 0) & (sample < 1e4)]
    return 10 * float(ordinary.median()) if len(ordinary) else 1e4


def root_mean_square(tensor: torch.Tensor) -> float:
    return norm_of(tensor) / math.sqrt(max(1, tensor.numel()))


def norm_of(tensor: torch.Tensor) -> float:
    """The Euclidean norm. On CPU one long float32 sum is off by 1e-4, so runs of values are summed in float64."""
    flat = tensor.detach().reshape(-1).to(torch.promote_types(tensor.dtype, torch.float32))
    if len(flat) <= 2**16:
        return float(torch.linalg.vector_norm(flat, dtype=torch.float64))
    whole = len(flat) - len(flat) % 256
    runs = torch.cat([torch.linalg.vector_norm(flat[:whole].view(-1, 256), dim=1), flat[whole:]])
    return float(torch.linalg.vector_norm(runs, dtype=torch.float64))


# A guess must account for all but this share of the error.
_UNEXPLAINED = 0.25
_MOST_VALUES = 2**24


def explain(
    actual: torch.Tensor,
    truth: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    ranks: tuple[int, ...] = (),
    reference: str = "the reference",
) -> str | None:
    """A clause such as "it is 2 times the reference's". `ranks` are the sizes of the axes that split the model."""
    if actual.shape != truth.shape or not truth.numel():
        return None
    width = truth.shape[-1] if truth.ndim else 1
    actual, truth = (each.reshape(-1, width)[: max(1, _MOST_VALUES // width)].double() for each in (actual, truth))
    if not actual.isfinite().all():
        return "it has NaN or infinity"
    if not actual.any():
        return "it is all zeros"
    error = actual - truth

    def fits(guess: torch.Tensor) -> bool:
        return bool((actual - guess).norm() < _UNEXPLAINED * error.norm())

    for times, words in ((1, "its bias was added twice"), (-1, "its bias is missing")):
        if bias is not None and bias.shape == (width,) and fits(truth + times * bias.double().cpu()):
            return words
    slope = float((actual * truth).sum() / truth.square().sum().clamp(min=1e-300))
    if fits(slope * truth):
        for size in ranks:
            for factor, verb in ((size, "multiplied"), (1 / size, "divided")):
                if size > 1 and abs(slope / factor - 1) < 0.02:
                    return f"it is {reference}'s {verb} by the number of ranks, {size}"
        return _scaled_by(slope, reference)
    for dim, noun in ((0, "rows"), (1, "columns")):
        moved = (actual.sort(dim).values - truth.sort(dim).values).norm() < 0.1 * error.norm()
        if moved and truth.shape[dim] > 1:
            return f"its {noun} are in another order"
    few = []
    for dim, noun in ((1, "rows"), (0, "columns")):
        squares = error.square().sum(dim)
        wrong = squares > max(25 * float(squares.median()), 1e-3 * float(squares.max()))
        if squares[wrong].sum() > 0.6 * squares.sum():
            some = f"{int(wrong.sum())} of its {len(squares)} {noun}"
            words = f"most of the error is in {some}, from index {int(wrong.nonzero()[0])}"
            few.append((float(wrong.float().mean()), words))
    if few:
        return min(few)[1]
    # The terms of a sum are about at right angles, so one of them is at right angles to the rest.
    is_a_term = abs(float((actual * error).sum())) < 0.25 * float(actual.norm() * error.norm())
    if is_a_term and any(size > 1 and abs(slope * size - 1) < 0.4 for size in ranks):
        return "it looks like one rank's part of a sum"
    return None


def explain_scale(
    actual: torch.Tensor, expected: torch.Tensor, reference: str = "the reference", unexplained: float = 0.1
) -> str | None:
    """A clause, if one vector is a multiple of the other but for the share `unexplained` of their difference."""
    slope = float(actual @ expected) / max(norm_of(expected) ** 2, 1e-300)
    is_scaled = norm_of(actual - slope * expected) < unexplained * norm_of(actual - expected)
    return _scaled_by(slope, reference) if is_scaled else None


def _scaled_by(factor: float, reference: str) -> str:
    """The clause for a scaled tensor, with enough digits to tell the factor from 1."""
    digits = 4 if abs(factor - 1) >= 1e-3 else 7
    return f"it is {factor:.{digits}g} times {reference}'s"
