"""Names the first module whose output differs, from a second run with a hook on every module."""

import collections
import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from parallelx.models.cut import Cut
from parallelx.models.structure import join
from parallelx.planning.plan import Plan
from parallelx.result import LayerError
from parallelx.utils.hooks import OutputReader, as_it_is
from parallelx.verdict.compare.distance import explain
from parallelx.verdict.compare.tolerance import Tolerance
from parallelx.verdict.record.recorder import main_output

_PROJECTIONS = 8
_MOST_ROWS = 256


@dataclass
class ModuleOutput:
    """One output of a module, with its last dim projected onto a few fixed directions."""

    name: str
    time: int
    shape: tuple[int, ...]
    rows: Any
    # The module's bias, projected likewise, if it has one as wide as its output.
    bias: Any = None


@contextlib.contextmanager
def tracing(
    model: nn.Module, computes: Callable[[str], bool], plan: Plan | None = None, watch: OutputReader = as_it_is
) -> Iterator[list[ModuleOutput]]:
    """Yields a list that gets the output of each module that this rank `computes`.

    The unsplit model is given the `plan`, and then also records each rank's shard of a column layer's output.
    """
    splits = plan.tensor.splits if plan and plan.tensor else []
    cuts: dict[str, Cut] = {
        join(scope, name): split.cuts[f"{name}.weight"].along(-1)
        for split in splits
        for scope in split.scopes
        for name in split.columns
    }
    calls: list[ModuleOutput] = []

    @torch.compiler.disable
    def record(name: str, module: nn.Module, _inputs: Any, output: Any) -> None:
        if (value := main_output(output)) is None or (value := watch(name, value).values()) is None:
            return
        cut, now = cuts.get(name), time.time_ns()
        shards = [cut.take(value, rank) for rank in range(len(cut.ranges))] if cut else []
        for shard in [value, *shards]:
            directions, bias = _directions(shard.shape[-1]).to(shard.device), getattr(module, "bias", None)
            projected = (shard.detach().double() @ directions).nan_to_num(1e30, 1e30, 1e30)
            calls.append(ModuleOutput(name, now, tuple(shard.shape[1:]), projected.flatten(1).cpu().numpy()))
            if type(bias) is nn.Parameter and bias.shape == shard.shape[-1:]:
                calls[-1].bias = (bias.detach().double() @ directions).cpu().numpy()

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name and computes(name) and not _is_inside_stacked_experts(model, name):
                hooks.enter_context(module.register_forward_hook(functools.partial(record, name)))
        yield calls


def _is_inside_stacked_experts(model: nn.Module, name: str) -> bool:
    """Each kernel hands such a module its tokens in its own way, so a wrong input would pass for a wrong module."""
    parent = name.rpartition(".")[0]
    return "expert" in parent and any(each.ndim == 3 for each in model.get_submodule(parent).parameters(recurse=False))


@functools.lru_cache(64)
def _directions(width: int) -> torch.Tensor:
    return torch.randn(width, _PROJECTIONS, generator=torch.Generator().manual_seed(width), dtype=torch.float64)


def error_by_module(
    actual: list[ModuleOutput], truth: list[ModuleOutput], noise_run: list[ModuleOutput], tolerance: Tolerance
) -> list[LayerError]:
    """Modules in the order they ran, or for those that differ, in the order they first did.

    Each row is compared with the nearest that the reference's module ever gave, so it does not matter how a backend
    divides the batch. Outputs of another shape, such as those inside a split, are passed over.
    """
    known = collections.defaultdict(list)
    for call in truth:
        known[call.name, call.shape].append(torch.from_numpy(call.rows))
    candidates = {key: torch.cat(rows) for key, rows in known.items()}

    def errors(calls: list[ModuleOutput]) -> Iterator[tuple[ModuleOutput, float]]:
        for call in calls:
            if (expected := candidates.get((call.name, call.shape))) is not None:
                rows = torch.from_numpy(call.rows)[:: math.ceil(len(call.rows) / _MOST_ROWS)]
                nearest = _nearest(rows, expected)
                error = float((rows - nearest).norm() / nearest.norm().clamp(min=1e-30))
                yield call, math.inf if rows.max() >= 1e30 > expected.max() else error

    noises: dict[str, float] = collections.defaultdict(float)
    for call, error in errors(noise_run):
        noises[call.name] = max(noises[call.name], min(error, 1.0))
    layers: dict[str, LayerError] = {}
    for call, error in errors(sorted(actual, key=lambda call: call.time)):
        limit, earlier = tolerance.limit(noises[call.name]), layers.get(call.name)
        if earlier is None or (earlier.error or 0) <= limit < error:
            layers.pop(call.name, None)
            layers[call.name] = LayerError(call.name, error, limit)
        elif (earlier.error or 0) < error <= limit:
            earlier.error = error
    return list(layers.values())


def likeness_at(name: str, actual: list[ModuleOutput], truth: list[ModuleOutput], ranks: tuple[int, ...]) -> str | None:
    """What the named module's output looks like, in the first of its calls on any rank where that is plain."""
    for call in (each for each in actual if each.name == name):
        known = [each for each in truth if (each.name, each.shape) == (name, call.shape)]
        if not known:
            continue
        if call.rows.max() >= 1e30:
            return "it has NaN or infinity"
        rows = torch.from_numpy(call.rows)[:_MOST_ROWS]
        nearest = _nearest(rows, torch.cat([torch.from_numpy(each.rows) for each in known]))
        bias = None if known[0].bias is None else torch.from_numpy(known[0].bias)
        words = explain(rows.reshape(-1, _PROJECTIONS), nearest.reshape(-1, _PROJECTIONS), bias=bias, ranks=ranks)
        # The projection has mixed the columns.
        if words and "columns" not in words and (rows - nearest).norm() >= 1e-5 * nearest.norm():
            return words
    return None


def _nearest(rows: torch.Tensor, candidates: torch.Tensor) -> torch.Tensor:
    return candidates[torch.cdist(rows, candidates, compute_mode="donot_use_mm_for_euclid_dist").argmin(1)]
