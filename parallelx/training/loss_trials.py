"""Trial calls in a loss's first step, which tell whether it may be computed piece by piece."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from parallelx.data.batch import Batch
from parallelx.data.joining import join_batches
from parallelx.utils.trees import map_tensors, tensors

# Calls the loss with an output and a batch, and takes back what that did. Returns None if the loss has raised.
TrialCall = Callable[[Any, Batch], Any]


@torch.no_grad()
def changes_its_answer(call: TrialCall, output: Any, batch: Batch) -> torch.Tensor | bool:
    """Whether two calls with the same arguments, state and random numbers differ by more than rounding."""
    first, second = (tensors(call(map_tensors(torch.clone, output), batch)) for _ in range(2))
    if not (first and second and first[0].is_floating_point()):
        return False
    return ~first[0].isclose(second[0], rtol=8 * torch.finfo(first[0].dtype).eps, atol=0, equal_nan=True).all()


@torch.no_grad()
def adds_up(call: TrialCall, output: Any, batch: Batch, entries: list[str]) -> bool:
    """Whether the (total, count) of two rows that differ in their outputs and `entries` is the sum of each one's.

    It is not if such an entry is a table that happens to be as long as the batch, such as a weight for each class or
    domain, or if the loss normalises it over the rows.
    """
    first = batch.take(0, 1)
    second = first.with_options(**{name: _altered(first[name]) for name in entries if name in first})
    values = [
        call(map_tensors(functools.partial(_first_row, of=batch.rows, divisors=divisors), output), rows)
        for rows, divisors in ((first, [1]), (second, [2]), (join_batches([first, second]), [1, 2]))
    ]
    try:
        one, other, both = ([float(total), float(count)] for total, count in values)
    except (TypeError, ValueError, RuntimeError):
        return False
    rounding = max(1e-5, *(4 * torch.finfo(each.dtype).eps for each in tensors(output) if each.is_floating_point()))
    is_sum = all(abs(a + b - c) <= rounding * (abs(a) + abs(b)) for a, b, c in zip(one, other, both, strict=True))
    # Zeros, as for a row without labels, prove nothing.
    return is_sum and other[0] != 0


def _altered(value: torch.Tensor) -> torch.Tensor:
    """Other values that are likely to be valid too. Masks and tokens stay as they are."""
    if value.is_floating_point():
        return value / 2 + 0.1234
    return value // 2 if value.ndim == 1 and value.dtype != torch.bool else value


def _first_row(value: torch.Tensor, *, of: int, divisors: list[int]) -> torch.Tensor:
    """An output's first row, once for each divisor. The piece may have no second one."""
    if not value.ndim or len(value) != of:
        return value.clone()
    return torch.cat([value[:1] / each if value.is_floating_point() else value[:1] for each in divisors])
