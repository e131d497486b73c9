"""Records one forward operator by operator: every tensor's size and lifetime. Matmuls are skipped."""

import collections
import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from parallelx.models.mixed_precision import cast_by_autocast
from parallelx.utils.trees import map_tensors, tensors

_aten = torch.ops.aten
_MATMULS = {_aten.mm.default, _aten.addmm.default, _aten.bmm.default, _aten.baddbmm.default}
_COPIES = {_aten._to_copy.default, _aten.clone.default}
_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
# A weight with more elements than this is one number, repeated.
_MOST_REAL_ELEMENTS = 2**16
NEVER = 2**31


@dataclass
class Allocation:
    """One tensor's size and lifetime in a trace.

    Times are counted in operators. The size is for one row at the job's length.
    """

    born: int
    bytes: float
    # False for what is made from weights alone, such as their 16-bit copies.
    per_row: bool
    # Computed from weights, unlike a mask: it has a gradient, and a tensor split can divide it.
    learned: bool
    last_read: int = 0
    died: int = NEVER
    saved: bool = False
    # For a tensor in the cache, how many times larger it is at the last token. Otherwise 0.
    growth: float = 0.0
    # Autocast's copy of a weight, which FSDP gathers in 16 bits to begin with.
    is_cast: bool = False


@dataclass(frozen=True)
class CallSpan:
    """One call of a module."""

    start: int
    stop: int
    output_bytes: float


@dataclass
class Trace:
    """One recorded forward: its tensors, each operator's cost, and when each module and parameter is used."""

    # One record for each Allocation, with its fields.
    tensors: Any
    # For each operator: its FLOP for one row, and the bytes of the weights that it multiplies by.
    flops: numpy.ndarray
    weight_bytes: numpy.ndarray
    calls: dict[str, list[CallSpan]] = field(default_factory=dict)
    # When each parameter is read.
    uses: dict[str, list[int]] = field(default_factory=dict)

    @property
    def end(self) -> int:
        return len(self.flops)


def stand_in(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """Zeros in place of a weight. A large one is a single expanded value, so it takes no memory."""
    repeated = torch.zeros((), dtype=dtype).expand(shape)
    return repeated if shape.numel() > _MOST_REAL_ELEMENTS else repeated.contiguous()


class Tracer(TorchDispatchMode):
    """Records a `Trace` of a model whose weights come from `stand_in`.

    `lengths` maps each probe length, a prime, to the job's own length.
    """

    def __init__(self, model: nn.Module, lengths: dict[int, int]) -> None:
        super().__init__()
        self._model, self._lengths = model, lengths
        self._parameters = {id(value.untyped_storage()): name for name, value in model.named_parameters()}
        self._castable = {id(model.get_parameter(name).untyped_storage()) for name in cast_by_autocast(model)}
        self._live: dict[int, tuple[Allocation, weakref.ref]] = {}
        self._allocations: list[Allocation] = []
        self._flops: list[float] = []
        self._weight_bytes: list[float] = []
        self._calls: dict[str, list[CallSpan]] = collections.defaultdict(list)
        self._uses: dict[str, list[int]] = collections.defaultdict(list)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        starts: list[int] = []

        def leave(name: str, output: Any) -> None:
            size = sum(self._scaled(tensor.numel()) * tensor.itemsize for tensor in tensors(output)[:1])
            self._calls[name].append(CallSpan(starts.pop(), len(self._flops), size))

        def save(tensor: torch.Tensor) -> None:
            """Mark a tensor as saved for backward. No backward follows, so it is freed like any other."""
            if allocation := self.allocation_of(tensor):
                allocation.saved = True

        for name, module in self._model.named_modules():
            module.register_forward_pre_hook(lambda *_: starts.append(len(self._flops)))
            module.register_forward_hook(lambda _, __, output, name=name: leave(name, output))
        with torch.autograd.graph.saved_tensors_hooks(save, lambda _: torch.empty(0)), self:
            yield

    def allocation_of(self, tensor: torch.Tensor) -> Allocation | None:
        entry = self._live.get(id(tensor.untyped_storage()))
        return entry[0] if entry else None

    def trace(self) -> Trace:
        """The trace so far. Tensors that are still alive count as the model's output."""
        rows = [tuple(vars(allocation).values()) for allocation in self._allocations]
        records = numpy.rec.array(rows, dtype=list(Allocation.__annotations__.items()))
        flops, weight_bytes = numpy.array(self._flops), numpy.array(self._weight_bytes)
        return Trace(records, flops, weight_bytes, dict(self._calls), dict(self._uses))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func is _aten._unsafe_view.default:
            return func(*args, **kwargs)
        now, inputs = len(self._flops), tensors((args, kwargs))
        sources, weights, is_learned = set(), [], False
        for tensor in inputs:
            key = id(tensor.untyped_storage())
            sources.add(key)
            if key in self._parameters:
                self._uses[self._parameters[key]].append(now)
                weights.append(tensor)
            elif allocation := self.allocation_of(tensor):
                allocation.last_read = now
                is_learned = is_learned or allocation.learned
                if not allocation.per_row:
                    weights.append(tensor)
        from_weights = bool(weights) and len(weights) == len(inputs)
        result, flops = _run(func, args, kwargs, from_weights=from_weights)
        is_shifted = any(self._scaled(tensor.numel()) > tensor.numel() for tensor in inputs)
        for tensor in tensors(result):
            if id(tensor.untyped_storage()) not in sources:
                size = tensor.numel() if from_weights else self._elements(tensor, may_be_shifted=is_shifted)
                learned = (is_learned or bool(weights)) and tensor.is_floating_point()
                allocation = Allocation(now, size * tensor.itemsize, not from_weights, learned, now)
                is_copy = func in _COPIES and sources <= self._castable
                allocation.is_cast = is_copy and tensor.itemsize < args[0].itemsize
                self._watch(tensor, allocation)
        self._flops.append(self._scaled(flops))
        self._weight_bytes.append(sum(weight.numel() * weight.itemsize for weight in weights) if flops else 0)
        return result

    def _watch(self, tensor: torch.Tensor, allocation: Allocation) -> None:
        key = id(tensor.untyped_storage())

        def died(_: object) -> None:
            allocation.died = len(self._flops)
            del self._live[key]

        self._allocations.append(allocation)
        self._live[key] = allocation, weakref.ref(tensor.untyped_storage(), died)

    def _elements(self, tensor: torch.Tensor, *, may_be_shifted: bool) -> float:
        count = self._scaled(tensor.numel())
        if count == tensor.numel() and may_be_shifted:
            # A loss that drops each row's last position.
            return count * math.prod((job - 1) / (p - 1) for p, job in self._lengths.items() if p - 1 in tensor.shape)
        return count

    def _scaled(self, count: int) -> float:
        """Scale an element or FLOP count from the probe lengths to the job's lengths.

        No width is a multiple of a probe length, so its powers in a count are the dims that run over tokens.
        """
        scaled = float(count)
        for probe, job in self._lengths.items():
            dims = sum(count % probe**power == 0 for power in (1, 2))
            scaled *= (job / probe) ** dims
        return scaled


def _run(func: Any, args: Any, kwargs: dict[str, Any], *, from_weights: bool) -> tuple[Any, int]:
    """The operator's result, or zeros of its shape where it would read a whole weight; and its FLOP."""
    if func in _MATMULS:
        left, right = args[-2:]
        return left.new_zeros(*left.shape[:-1], right.shape[-1]), 2 * left.numel() * right.shape[-1]
    if func is _aten.convolution.default:
        output = _shapes_only(func, args, kwargs, lambda shape, dtype: torch.zeros(shape, dtype=dtype))
        return output, 2 * output.numel() * args[1][0].numel()
    if from_weights and any(tensor.numel() > _MOST_REAL_ELEMENTS for tensor in tensors(args)):
        if func in _COPIES:
            return stand_in(args[0].shape, kwargs.get("dtype") or args[0].dtype), 0
        return _shapes_only(func, args, kwargs, stand_in), 0
    flops = 4 * args[0].numel() * args[1].shape[-2] if func is _ATTENTION else 0
    return func(*args, **kwargs), flops


def _shapes_only(func: Any, args: Any, kwargs: Any, make: Callable[[torch.Size, torch.dtype], torch.Tensor]) -> Any:
    args, kwargs = map_tensors(lambda tensor: torch.empty_like(tensor, device="meta"), (args, kwargs))
    return map_tensors(lambda tensor: make(tensor.shape, tensor.dtype), func(*args, **kwargs))
