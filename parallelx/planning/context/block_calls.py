"""Runs a sketch, and records what each block and the modules inside it are called with."""

import collections
import contextlib
import copy
import functools
import operator
import threading
from collections.abc import Callable, Collection, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from parallelx.data.batch import ModelInputs
from parallelx.models.calls import map_arguments, map_outputs
from parallelx.models.structure import ancestors, relative
from parallelx.parallel.context.attention import intercepting_attention
from parallelx.planning.plan import CallLayout, Positions
from parallelx.planning.sketch import Sketch
from parallelx.utils.trees import map_leaves, tensors

# Operators that count or rank positions. A short sequence may not show their effect, such as a capacity that is full.
_COUNTING = {"arange", "tril", "triu"}
_ALONG_A_DIM = {"cumsum": 1, "cumprod": 1, "sort": 1, "topk": 2}
_OVER_ALL = {"max", "min"}


@dataclass
class RecordedCall:
    args: tuple
    kwargs: dict[str, Any]
    output: Any = None
    # For a call of the attention interface, the function.
    function: Callable | None = None


@dataclass
class BlockCall:
    """The first call of a block. Modules are named relative to it."""

    name: str
    rows: int
    length: int
    signatures: dict[str, CallLayout] = field(default_factory=dict)
    # Modules whose own code counts or ranks positions or tests the length, and those whose attention function does.
    counting: set[str] = field(default_factory=set)
    counting_attention: set[str] = field(default_factory=set)
    # For each module that attends from the sequence, whether its keys are of another.
    is_cross: dict[str, bool] = field(default_factory=dict)
    calls: dict[str, list[RecordedCall]] = field(default_factory=lambda: collections.defaultdict(list))
    attention: dict[str, list[RecordedCall]] = field(default_factory=lambda: collections.defaultdict(list))


def is_in_experts(name: str) -> bool:
    """Whether the module is or lies in the experts, which get the router's tokens and treat each alone."""
    return "experts" in name.split(".")


class BlockCalls(TorchDispatchMode):
    """Records one forward of a sketch. Argument and output values are stored only for the blocks in `kept`."""

    def __init__(self, sketch: Sketch, inputs: ModelInputs, kept: Collection[str] = ()) -> None:
        super().__init__()
        self.blocks: dict[str, BlockCall] = {}
        # Every block that ran, even if its input was not a sequence.
        self.ran: set[str] = set()
        self._kept = kept
        self._names = set(sketch.blocks)
        self._lengths = [value.shape[1] for name, value in inputs.items() if name.endswith("input_ids")]
        self._block: BlockCall | None = None
        self._open: list[tuple[str, CallLayout, RecordedCall | None]] = []
        self._attending: str | None = None
        # Dicts that arrive empty, for the blocks to pass values on in.
        self._mailboxes: dict[int, Any] = {}
        self._paths: dict[nn.Module, str] = {}
        with contextlib.ExitStack() as hooks:
            for name, module in sketch.model.named_modules():
                if not self._names.isdisjoint(ancestors(name)):
                    self._paths[module] = name
                    enter = functools.partial(self._enter, name)
                    hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(self._leave, prepend=True))
            with intercepting_attention(self._attend), self, _WatchedLengths(self._sizes, self._note_counting):
                self.output = sketch.run(inputs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self._sizes().isdisjoint(_sizes_ordered_by(func.overloadpacket.__name__, args, kwargs or {}, result)):
            self._note_counting()
        return result

    def _sizes(self) -> set[int]:
        """The sizes of a dim that runs along the sequence, in the block that is running."""
        if not (self._block and self._open):
            return set()
        return {self._block.length, self._block.rows * self._block.length}

    def _note_counting(self) -> None:
        if self._block and self._open and not is_in_experts(name := self._open[-1][0]):
            if self._attending is None:
                self._block.counting.add(name)
            else:
                self._block.counting_attention.add(name)

    def _enter(self, name: str, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if not self._open:
            self.ran.add(name)
            self._block = self._start(name, tensors((args, kwargs)))
        if self._block is None:
            self._open.append((name, CallLayout({}, {}), None))
            return
        block, signature = self._block.name, CallLayout({}, {})
        self._mailboxes |= {id(each): each for each in (*args, *kwargs.values()) if isinstance(each, dict) and not each}

        def note(path: str, value: torch.Tensor) -> torch.Tensor:
            # A mask stays whole, for attention to read.
            if "mask" not in path and (at := self._positions(value)):
                signature.arguments[path] = at
            return value

        def closed(value: Any) -> Any:
            return None if id(value) in self._mailboxes else value

        map_arguments(note, module, tuple(map(closed, args)), {key: closed(each) for key, each in kwargs.items()})
        call = RecordedCall(*snapshot((args, kwargs))) if block in self._kept else None
        self._open.append((relative(name, block), signature, call))

    def _leave(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        name, signature, call = self._open.pop()
        if self._block is None:
            return

        def note(path: str, value: torch.Tensor) -> torch.Tensor:
            signature.outputs[path] = self._positions(value)
            return value

        map_outputs(note, output)
        self._block.signatures.setdefault(name, signature)
        if call:
            call.output = snapshot(output)
            self._block.calls[name].append(call)

    def _start(self, name: str, given: list[torch.Tensor]) -> BlockCall | None:
        """Begin a block's record. Returns None for a repeated call, and for an input that is not a sequence."""
        if name in self.blocks or name not in self._names or not given or not given[0].is_floating_point():
            return None
        shape = given[0].shape
        known = [dim for dim, size in enumerate(shape[:-1]) if size in self._lengths]
        if not known and len(shape) not in (2, 3):
            return None
        dim = known[-1] if known else len(shape) - 2
        self.blocks[name] = BlockCall(name, shape[0] if dim else 1, shape[dim])
        return self.blocks[name]

    def _positions(self, value: torch.Tensor) -> Positions | None:
        assert self._block is not None
        length, rows = self._block.length, self._block.rows
        dims = [dim for dim, size in enumerate(value.shape) if size == length]
        if len(dims) == 1 or (dims == [1, 2] and value.ndim == 3 and length not in self._lengths):
            return Positions(dims[0], value.ndim)
        if not dims and value.shape[:1] == (rows * length,):
            return Positions(0, value.ndim, folded=True)
        return None

    def _attend(self, function: Callable, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self._block is None or module not in self._paths:
            return function(module, *args, **kwargs)
        block = self._block
        path = relative(self._paths[module], block.name)
        call = RecordedCall(snapshot(args), snapshot(kwargs), function=function)
        self._attending = path
        output = function(module, *args, **kwargs)
        self._attending = None
        query, key, *_ = tensors((args, kwargs))
        if query.ndim == 4 and query.shape[2] == block.length:
            block.is_cross[path] = key.shape[2] != block.length
            call.output = output[0].clone()
            if block.name in self._kept:
                block.attention[path].append(call)
        return output


def snapshot(tree: Any) -> Any:
    """A copy that later writes to the original do not change."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.clone()
        return copy.copy(leaf) if isinstance(leaf, MutableMapping) else leaf

    return map_leaves(copied, tree)


def _sizes_ordered_by(name: str, args: tuple, kwargs: dict[str, Any], result: Any) -> list[int]:
    """The sizes of the dims along which an operator counts, accumulates or ranks."""
    if name in _COUNTING:
        return list(result.shape[-2:])
    if name in _OVER_ALL and len(args) == 1:
        return list(args[0].shape)
    if name in _ALONG_A_DIM and args[0].ndim:
        position = _ALONG_A_DIM[name]
        return [args[0].shape[kwargs.get("dim", args[position] if len(args) > position else -1)]]
    return []


class _Length(int):
    """A sequence's length, or a number that was computed from it."""

    on_branch: Callable[[], None]

    @classmethod
    def of(cls, value: int, on_branch: Callable[[], None]) -> "_Length":
        length = cls(value)
        length.on_branch = on_branch
        return length


class _WatchedLengths(TorchFunctionMode):
    """Calls `on_branch` when code reads one of `sizes` from a tensor's shape, and compares it with a threshold.

    The planner's short rows would not show such a branch, and a context rank would take the one for a shorter sequence.
    """

    def __init__(self, sizes: Callable[[], set[int]], on_branch: Callable[[], None]) -> None:
        super().__init__()
        self._sizes, self._on_branch = sizes, on_branch

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Size):
            return torch.Size(map(self._watched, result))
        return self._watched(result) if func is torch.Tensor.size else result

    def _watched(self, size: int) -> int:
        return _Length.of(size, self._on_branch) if size in self._sizes() else size


def _method(name: str, is_threshold: Callable[[int, Any], bool]) -> Callable:
    def method(length: _Length, other: Any) -> Any:
        if type(other) in (int, float) and is_threshold(int(length), other):
            length.on_branch()
        result = getattr(int, name)(length, other)
        return _Length.of(result, length.on_branch) if type(result) is int else result

    return method


for _names, _is_threshold in (
    # Every rank has at least two positions, so a test for a single one comes out as it does for the whole.
    (("lt", "le", "gt", "ge"), lambda _, other: other >= 2),
    # Chunks that are longer than the planner's rows.
    (("floordiv", "truediv", "mod", "divmod"), operator.lt),
    (("add", "radd", "sub", "rsub", "mul", "rmul"), lambda *_: False),
):
    for _name in _names:
        setattr(_Length, f"__{_name}__", _method(f"__{_name}__", _is_threshold))


T = TypeVar("T")


class ThreadRanks:
    """A group whose ranks take turns, and hand over only in collectives, so they can share one model."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._own = threading.local()

    @property
    def rank(self) -> int:
        return self._own.rank

    @property
    def host(self) -> "ThreadRanks":
        return self

    def run(self, work: Callable[[], T]) -> list[T]:
        """What `work` returns on each rank, without gradients and from the seed of `repeatably`."""
        self._turn = threading.Lock()
        self._barrier = threading.Barrier(self.size)
        self._slots: list[Any] = [None] * self.size

        def as_rank(rank: int) -> T:
            self._own.rank = rank
            with self._turn, torch.no_grad():
                try:
                    torch.default_generator.manual_seed(0)
                    result = work()
                    self._exchange("end", None)
                    return result
                except BaseException:
                    self._barrier.abort()
                    raise

        with torch.random.fork_rng(devices=[]), ThreadPoolExecutor(self.size) as pool:
            return list(pool.map(as_rank, range(self.size)))

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.stack(self._exchange("all-reduce", tensor)).sum(0)

    def gather_uneven(self, tensor: torch.Tensor, dim: int, sizes: list[int]) -> list[torch.Tensor]:
        return self._exchange("all-gather", tensor.clone())

    def all_to_all(self, parts: list[torch.Tensor], shape: Callable[[int, int], Sequence[int]]) -> list[torch.Tensor]:
        sent = self._exchange("all-to-all", [part.clone() for part in parts])
        return [each[self.rank].reshape(shape(source, self.rank)) for source, each in enumerate(sent)]

    def _exchange(self, kind: str, value: Any) -> list[Any]:
        generator = torch.get_rng_state()
        self._slots[self.rank] = kind, value
        self._turn.release()
        try:
            self._barrier.wait()
            kinds, values = zip(*self._slots, strict=True)
            self._barrier.wait()
        finally:
            self._turn.acquire()
        torch.set_rng_state(generator)
        if len(set(kinds)) > 1:
            raise RuntimeError("The ranks entered different collectives.")
        return list(values)
