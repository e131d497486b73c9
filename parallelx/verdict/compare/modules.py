"""Replays each module on the ranks' input to it, forward and backward.

The plain model runs a micro-batch as usual, but whenever a module returns, its output is put aside and the ranks' takes
its place; likewise for the gradient that comes back to it. So all that lies between two boundaries, be it a layer or
the code between layers, is judged on the ranks' input to it, with no gap, and noise cannot compound. Where the
ranks kept only some positions, the others go on from the plain model's own values until the block's end.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from parallelx.errors import Unsupported
from parallelx.models.structure import ancestors, config_of
from parallelx.result import LOCATED, Check, LayerError
from parallelx.utils.internals import in_backward
from parallelx.verdict.compare.distance import Distance, distance_between, explain, norm_of
from parallelx.verdict.compare.outputs import unpadded
from parallelx.verdict.compare.tolerance import Tolerance, verdict_on
from parallelx.verdict.record.micro_batches import ALIKE, Boundary, MicroBatchTrace
from parallelx.verdict.record.recorder import main_output, replaced
from parallelx.verdict.record.sampling import Positions
from parallelx.verdict.record.tensor_file import Reader, Tensors
from parallelx.verdict.reference.spool import Spool

# The micro-batch's number, the module's name, and which of its calls.
_Key = tuple[int, str, int]
_SPREAD = "the difference between the tensor ranks"


@dataclass
class _Replayed:
    own: Reader
    actual: Reader
    mask: torch.Tensor | None = None
    spread: float = 0.0


@dataclass
class ModuleReplay:
    """One run of the plain model over the micro-batches, with what it would have computed at each boundary."""

    spool: Spool
    # Modules whose calls cannot be matched with the ranks' one for one.
    unmatched: set[str]
    # Whether the ranks may have made more calls at the end than the plain model does.
    may_run_on: bool = False
    outputs: dict[_Key, _Replayed] = field(default_factory=dict)
    gradients: dict[_Key, _Replayed] = field(default_factory=dict)
    biases: dict[str, torch.Tensor] = field(default_factory=dict)
    # The parameters' gradients, if the run had a backward.
    parameters: Tensors = field(default_factory=dict)
    # Where the plain model ran, and its outputs are compared.
    device: torch.device | None = None
    # What the run returned for each micro-batch.
    returned: list[Any] = field(default_factory=list)

    @contextlib.contextmanager
    def substituting(self, model: Any, number: int, trace: MicroBatchTrace) -> Iterator[None]:
        """A context in which `model` runs the traced micro-batch."""
        modules, counts = dict(model.named_modules()), collections.Counter[str]()
        names = [name for name in trace.modules if name not in self.unmatched and _is_alike(name, modules, trace)]
        mask = unpadded(trace.inputs, config_of(model))

        def substitute(name: str, module: nn.Module, _inputs: Any, output: Any) -> Any:
            # A model that computes its own backward calls its modules again.
            if in_backward():
                return None
            call, own = counts[name], main_output(output)
            counts[name] += 1
            if own is None or call >= len(trace.modules[name]):
                return None
            if isinstance(bias := getattr(module, "bias", None), torch.Tensor) and bias.ndim == 1:
                self.biases.setdefault(name, bias.detach().cpu().clone())
            actual = self._exchange((number, name, call), own, trace.modules[name][call], mask)
            return None if actual is None or not name else replaced(output, own, actual)

        with contextlib.ExitStack() as hooks:
            for name in names:
                hooks.enter_context(modules[name].register_forward_hook(functools.partial(substitute, name)))
            yield
        for name in names:
            made = len(trace.modules[name])
            if counts[name] > made or (0 < counts[name] < made and not self.may_run_on):
                self.unmatched.add(name)

    def _exchange(self, key: _Key, own: torch.Tensor, boundary: Boundary, mask: Any) -> torch.Tensor | None:
        if boundary.output is None:
            return None
        positions, values = boundary.positions, boundary.output()
        if positions and not positions.fits(own, len(values)):
            return None
        kept = positions.of(own.detach()) if positions else own.detach()
        if values.shape != kept.shape:
            return None
        if boundary.spread and not norm_of(values.to(kept) - kept) <= ALIKE * norm_of(kept):
            return None
        real = _unpadded(mask, own, positions)
        self.outputs[key] = _Replayed(self.spool.keep(kept, copy=True), boundary.output, real, boundary.spread)
        if real is not None:
            # What is not compared must not be taken over: in some models, padding reaches the other positions.
            values = values.to(kept).where(real.to(kept.device).view(*kept.shape[:-1], 1), kept)
        self.device, actual = own.device, own.clone()
        if positions:
            positions.put(actual.data, values)
        else:
            actual.data.copy_(values)
        if actual.requires_grad and boundary.gradient:
            actual.register_hook(functools.partial(self._exchange_gradient, key, boundary.gradient, positions))
        return actual

    def _exchange_gradient(
        self, key: _Key, read: Reader, positions: Positions | None, own: torch.Tensor | None
    ) -> torch.Tensor | None:
        if own is None or own.is_sparse:
            return None
        self.gradients[key] = _Replayed(self.spool.keep(positions.of(own) if positions else own, copy=True), read)
        if positions is None:
            return read().to(own)
        actual = own.clone()
        positions.put(actual, read())
        return actual


@dataclass
class ModuleVerdict:
    """The verdict on one direction of a replay. `layers` has each module, in the order they ran."""

    check: Check
    layers: list[LayerError]
    # The limit of the noisiest module: any larger fault in a module's whole output would have shown.
    resolution: float
    # False if the plain model overflowed at some module, which then went unjudged.
    is_complete: bool = True


def judge_modules(
    truth: ModuleReplay, noise_run: ModuleReplay, tolerance: Tolerance, ranks: tuple[int, ...], backward: bool = False
) -> ModuleVerdict | None:
    """Judge each module's outputs, or with `backward` the gradients that reached it. None if none could be compared."""
    true, noisy = (run.gradients if backward else run.outputs for run in (truth, noise_run))
    calls = collections.defaultdict(list)
    for key in true:
        if key in noisy:
            calls[key[1]].append((true[key], noisy[key]))
    distances: dict[str, Distance] = {}
    wrong: tuple[str, str | None] | None = None
    is_complete = True
    tolerance = (tolerance.for_one_backward if backward else tolerance.for_one_module)(ranks[0] if ranks else 1)
    for name, pairs in calls.items():
        for actual, expected, plain in _by_width(pairs, truth.device):
            try:
                distance = distance_between(actual, expected, plain, tolerance)
            except Unsupported:
                # The plain model overflows here too, or has been handed the ranks' NaN, which failed where it arose.
                is_complete = False
                continue
            is_right_on_first_rank = distance.passed
            if is_right_on_first_rank and (spread := max(true.spread for true, _ in pairs)) > distance.resolution:
                distance = Distance(spread, distance.resolution, _SPREAD, distance.resolution)
            earlier = distances.get(name)
            if earlier is None or (earlier.passed and distance.share > earlier.share):
                distances[name] = distance
            if not distance.passed and wrong is None:
                bias = None if backward else truth.biases.get(name)
                likeness = explain(actual.cpu(), expected.cpu(), bias=bias, ranks=ranks)
                wrong = name, None if is_right_on_first_rank else likeness
    if not distances:
        return None
    name, likeness = wrong or (max(distances, key=lambda name: distances[name].share), None)
    shown = distances[name]
    resolution = max(distance.resolution for distance in distances.values())
    check = verdict_on("modules", shown.error, shown.limit, name or "the model's output")
    if wrong:
        what = f"the backward first differs at the output of {check.where}" if backward else LOCATED
        check.detail = f"{what}, given the same input, measured on {shown.measure}"
        if likeness:
            check.detail += f"; {likeness}"
        check.where_kind = None if backward else "module"
    else:
        check.detail = f"{len(distances)} modules, each on its own input"
        check.decided = resolution <= tolerance.too_noisy
    layers = [LayerError(name, distance.error, distance.limit) for name, distance in distances.items()]
    return ModuleVerdict(check, layers, resolution, is_complete)


def _by_width(pairs: list[tuple[_Replayed, _Replayed]], device: torch.device | None) -> Iterator[list[torch.Tensor]]:
    """The actual values, the truth and the noise run, each with all of a module's calls in one matrix."""
    groups = collections.defaultdict(list)
    for true, noisy in pairs:
        three = [read().to(device).flatten(0, -2) for read in (true.actual, true.own, noisy.own)]
        groups[three[0].shape[-1]].append(three if true.mask is None else [each[true.mask] for each in three])
    for group in groups.values():
        yield group[0] if len(group) == 1 else [torch.cat(side) for side in zip(*group, strict=True)]


def _unpadded(mask: Any, output: torch.Tensor, positions: Positions | None) -> torch.Tensor | None:
    """Which of an output's kept vectors are not padding, where kernels may differ. None for all of them."""
    if mask is None or output.shape[:-1] not in (mask.shape, (mask.numel(),)):
        return None
    return None if mask.all() else (positions.of(mask[..., None]) if positions else mask).flatten().bool()


def _is_alike(name: str, modules: dict[str, nn.Module], trace: MicroBatchTrace) -> bool:
    """Whether the plain model has this module, inside modules of the same classes as the ranks'.

    An engine may swap a layer for one that does the same, but inside a swapped block, names may mean other things.
    """
    return name in modules and all(
        trace.classes.get(path, "").endswith(type(modules[path]).__name__) for path in list(ancestors(name))[1:]
    )
