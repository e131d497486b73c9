"""Tells a quantised copy from other weights, and ranks its modules by the harm that they do."""

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.func import functional_call

from parallelx.diff.models.distance import Outputs
from parallelx.diff.rounding import Weight
from parallelx.utils import progress
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.compare.outputs import outputs_of
from parallelx.verdict.record.recorder import main_output
from parallelx.verdict.record.tensor_file import Reader, Readers
from parallelx.verdict.reference.model import ReferenceModel

# So many neighbours in a row share their scale, whatever the format's size of a block.
_GROUP = 16
_SAMPLED_GROUPS = 2**14
# As shares of the largest value: int8 after a cast to 16 bits, and half of a 2-bit grid's step.
_FINE_STEP, _COARSE_STEP = 0.015, 0.5
_BACKWARDS = 4
MEASURED_MODULES = 5


def is_quantised_copy(one: Weight, other: Weight, formats: Sequence[str | None] = ()) -> bool:
    """Rounding to a grid keeps the order of the values that share a scale. Training, noise or an adapter does not.

    Unless `formats` has the one that either is packed in, the grid must also show: it makes neighbours equal.
    """
    first, second = one.values.float(), other.values.float()
    if first.ndim < 2 or first.numel() < _GROUP:
        return False
    pairs = [(first, second)]
    # Under QLoRA, the base is quantised and the adapter is not.
    pairs += [(first - update, second - update) for each in (one, other) if (update := each.update) is not None]
    pairs += [(left.mT, right.mT) for left, right in pairs]
    step = _FINE_STEP if set(formats) == {"int8"} else _COARSE_STEP * max(1, len(formats))
    return any(_is_near(*pair, step) and _keeps_order(*pair, is_declared=bool(formats)) for pair in pairs)


def _is_near(first: torch.Tensor, second: torch.Tensor, step: float) -> bool:
    """A grid is scaled to the largest value, moves none by more than its `step` times that, and shrinks no row."""
    largest, sizes = first.abs().max(), first.square().sum(-1)
    slopes = ((first * second).sum(-1) / sizes)[sizes > 0.01 * sizes.median()]
    is_scaled_alike = abs(float(second.abs().max() / largest) - 1) < 0.02 and bool(((slopes - 1).abs() < 0.5).all())
    scales = first.abs().amax(-1, keepdim=True) if step == _FINE_STEP else largest
    return is_scaled_alike and bool(((first - second).abs() <= step * scales).all())


def _keeps_order(first: torch.Tensor, second: torch.Tensor, *, is_declared: bool) -> bool:
    width = next(each for each in (_GROUP, 8, 4, 2, 1) if first.shape[-1] % each == 0)
    first, second = (each.reshape(-1, width) for each in (first, second))
    first, second = (each[:: len(each) // _SAMPLED_GROUPS | 1] for each in (first, second))
    # A merge in 16 bits may have swapped two close values before they were quantised.
    slack = 2**-7 * first.abs().amax(1, keepdim=True) if is_declared else 0.0
    ordered, order = first.sort(1)
    steps, other_steps = ordered.diff(dim=1), second.gather(1, order).diff(dim=1)
    if width == 1 or ((steps > slack) & (other_steps < -slack)).any():
        return False
    ties = [float((each.sort(1).values.diff(dim=1) == 0).float().mean()) for each in (first, second)]
    # Pruning and clamping keep the order too, and leave most values as they are.
    return is_declared or (abs(ties[0] - ties[1]) > 0.01 and float((first != second).float().mean()) > 0.8)


def rank_modules(
    build: Callable[[Readers], ReferenceModel], own: Readers, quantised: Readers, batch: dict[str, Any], exact: Outputs
) -> list[dict[str, Any]]:
    """Each module with the divergence from the `exact` outputs when it alone is quantised, from the largest down.

    One run estimates it for all modules. The first few are then measured, each in a run of its own.
    """
    by_module: dict[str, dict[str, Reader]] = collections.defaultdict(dict)
    for name, read in quantised.items():
        by_module[name.rpartition(".")[0]][name] = read
    estimates = _estimates(build(own), by_module, batch, exact)
    order = sorted(estimates, key=estimates.__getitem__, reverse=True)
    measured = {}
    for module in order[:MEASURED_MODULES]:
        progress.report("Measuring the quantisation error of single modules")
        measured[module] = exact.divergence(Outputs.of(build({**own, **by_module[module]}), batch))
    ranked = sorted(measured, key=measured.__getitem__, reverse=True) + order[MEASURED_MODULES:]
    return [
        {"module": each, "harm": measured.get(each, estimates[each]), "measured": each in measured} for each in ranked
    ]


def _estimates(
    plain: ReferenceModel, by_module: Mapping[str, Readers], batch: dict[str, Any], exact: Outputs
) -> dict[str, float]:
    """To second order, the divergence is half the mean square of a change's effect on a sampled token's score."""
    progress.report("Estimating each module's quantisation error")
    sums, is_inside = dict.fromkeys(by_module, 0.0), False

    def add(name: str, change: Reader, gradient: torch.Tensor) -> None:
        sums[name] += _squared_effect(*torch.atleast_2d(change().to(gradient), gradient))

    def watch(name: str, module: nn.Module, args: tuple, kwargs: dict, output: Any) -> None:
        nonlocal is_inside
        if is_inside or (value := main_output(output)) is None:
            return
        is_inside = True
        with torch.no_grad():
            weights = {key.rpartition(".")[2]: read().to(value) for key, read in by_module[name].items()}
            other: Any = main_output(functional_call(module, weights, args, kwargs))
            change = plain.spool.keep(other - value)
        is_inside = False
        value.requires_grad_().register_hook(functools.partial(add, name, change))

    with contextlib.ExitStack() as hooks:
        for name in by_module:
            hook = functools.partial(watch, name)
            hooks.enter_context(plain.model.get_submodule(name).register_forward_hook(hook, with_kwargs=True))
        logits = outputs_of(plain.call(batch), len(exact.values))["logits"]
    generator = torch.Generator().manual_seed(0)
    for _ in range(_BACKWARDS if logits.requires_grad else 0):
        logits.backward(exact.random_gradient(generator).to(logits), retain_graph=True)
    return {name: total / (2 * _BACKWARDS * exact.positions) for name, total in sums.items()}


def _squared_effect(change: torch.Tensor, gradient: torch.Tensor) -> float:
    """What a row's positions have in common adds up, as attention averages its values. The rest adds at random."""
    is_used = gradient.any(-1, keepdim=True)
    common = (change * is_used).sum(-2, keepdim=True) / is_used.sum(-2, keepdim=True).clamp(min=1)
    return norm_of((gradient * common).sum((-2, -1))) ** 2 + norm_of((gradient * (change - common)).sum(-1)) ** 2
