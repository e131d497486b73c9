"""Whether two copies of a weight differ by no more than the rounding of the dtypes that they have been through."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from parallelx.verdict.compare.distance import norm_of, root_mean_square
from parallelx.verdict.compare.tolerance import FLOAT32_EPSILON
from parallelx.verdict.record.tensor_file import CHUNK

_NARROW = (torch.bfloat16, torch.float16)
# A merge in float32 sums its products in any order.
_FLOAT32_ROUNDING = 8 * FLOAT32_EPSILON
# The step between float16's smallest values.
_SMALLEST_STEP = 2.0**-24
# Fewer different values than this may fit into 16 bits by chance, as a new norm's ones do.
_TELLING_VALUES = 16
_SAMPLED = 2**12


@dataclass(frozen=True)
class Weight:
    values: torch.Tensor
    # If an adapter has been merged into the values: the weight without it, and the dtype of the adapter's own.
    base: torch.Tensor | None = None
    adapter_dtype: torch.dtype = torch.float32

    @property
    def update(self) -> torch.Tensor | None:
        """What the adapter adds."""
        return None if self.base is None else self.values.float() - self.base.float()


@dataclass(frozen=True)
class Likeness:
    """`last bit` is more than one cast does: as much as merging in another order, or very light training."""

    kind: Literal["equal", "rounded", "last bit", "different"]
    # Relative to the weight's root mean square: over all of it, or else at the value that is furthest past its limit.
    error: float = 0.0
    limit: float = _FLOAT32_ROUNDING
    # The coarser of the two sides' precisions.
    dtype: torch.dtype = torch.float32


def precision_of(values: torch.Tensor, of_model: Callable[[], torch.dtype] = lambda: torch.float32) -> torch.dtype:
    """The narrowest dtype that holds these values, however they are stored. If they are too few, the model's."""
    flat = values.reshape(-1)
    sample = flat[:: len(flat) // _SAMPLED | 1].float()
    fitting = [dtype for dtype in _NARROW if sample.to(dtype).float().equal(sample)]
    if len(sample.unique()) < _TELLING_VALUES:
        return values.dtype if values.dtype in _NARROW else of_model() if fitting else torch.float32
    return fitting[0] if fitting else torch.float32


def likeness(one: Weight, other: Weight, precisions: tuple[torch.dtype, torch.dtype]) -> Likeness:
    """`precisions` are those of each side's values, or under an adapter of its base's. The shapes must be equal."""
    if one.values.dtype == other.values.dtype and one.values.equal(other.values):
        return Likeness("equal")
    if not one.values.is_floating_point():
        return Likeness("different", math.inf)
    sides = list(zip((one, other), precisions, strict=True))
    dtypes = [own if side.base is None else side.adapter_dtype for side, own in sides]
    if one.base is not None and other.base is not None:
        if one.base.float().equal(other.base.float()):
            return _of_two_adapters(one, other)
        dtypes += precisions
    dtype = max(dtypes, key=lambda each: torch.finfo(each).eps)
    size = max(root_mean_square(one.values.float().nan_to_num(0, 0, 0)), 1e-30)
    unit = torch.finfo(dtype).eps / 2 if dtype in _NARROW else 0.0
    distance, worst = 0.0, (-math.inf, 0.0, 0.0)
    is_equal = is_rounded = is_near = True
    for first, second, allowed in _with_allowance(one, other, dtypes):
        error = (first - second).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(first == second, 0)
        magnitude = first.abs().nan_to_num_(0, 0)
        exact = (magnitude + size).mul_(_FLOAT32_ROUNDING)
        near = (magnitude * 2 + size / 2).mul_(unit).add_(allowed).add_(exact)
        is_equal &= bool((error <= exact).all())
        is_rounded &= bool((error <= allowed + exact).all())
        is_near &= bool((error <= near).all())
        at = int((error - near).argmax())
        worst = max(worst, (float(error[at] - near[at]), float(error[at]), float(near[at])))
        distance = math.hypot(distance, norm_of(error))
    overall, limit = distance / math.sqrt(one.values.numel()) / size, max(2 * unit, _FLOAT32_ROUNDING)
    if is_near:
        return Likeness("equal" if is_equal else "rounded" if is_rounded else "last bit", overall, limit, dtype)
    if overall > limit:
        return Likeness("different", overall, limit, dtype)
    return Likeness("different", worst[1] / size, worst[2] / size, dtype)


def _of_two_adapters(one: Weight, other: Weight) -> Likeness:
    """On one base, only what the adapters add can have been rounded."""
    assert one.update is not None and other.update is not None
    dtype = max(one.adapter_dtype, other.adapter_dtype, key=lambda each: torch.finfo(each).eps)
    size = max(root_mean_square(one.update), root_mean_square(other.update))
    exact = _FLOAT32_ROUNDING * root_mean_square(one.values) / size
    error = root_mean_square(one.update - other.update) / size
    limit = exact + (torch.finfo(dtype).eps if one.adapter_dtype != other.adapter_dtype else 0.0)
    return Likeness("equal" if error <= exact else "rounded" if error <= limit else "different", error, limit, dtype)


def _with_allowance(
    one: Weight, other: Weight, dtypes: list[torch.dtype]
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Both sides' values in chunks, with what casting and merging in 16 bits may have moved each by."""
    # A second cast to the same dtype changes nothing.
    adapted = next((each for each in (one, other) if each.base is not None), None)
    casts = set() if adapted is None and dtypes[0] == dtypes[1] else set(dtypes).intersection(_NARROW)
    unit = sum(torch.finfo(each).eps / 2 for each in casts)
    update = adapted.update if adapted else None
    spread = 0.0 if update is None else 3 * root_mean_square(update)
    floor = _SMALLEST_STEP if any(dtype in _NARROW for dtype in dtypes) else 0.0
    flat = [each.reshape(-1) for each in (one.values, other.values, update) if each is not None]
    for start in range(0, len(flat[0]), CHUNK):
        first, second, *added = (each[start : start + CHUNK].float() for each in flat)
        moved = torch.maximum(first.abs(), second.abs()).nan_to_num_(0, 0)
        # The base, the update and their sum are each rounded.
        moved = 2 * (2 * moved + 2 * added[0].abs() + spread) if added else moved
        yield first, second, moved.mul_(unit).add_(floor)
