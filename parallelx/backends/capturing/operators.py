"""Captures the operators that some code runs, and the memory that each one reads and writes."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from parallelx.utils.opaque import ON_OPAQUE_CALL
from parallelx.utils.scopes import binding, temporarily
from parallelx.utils.trees import leaves, map_tensors, tensors

_ATEN = torch.ops.aten
# These reach a tensor's values without an operator.
_READS_MEMORY = {"tolist", "numpy", "data_ptr", "untyped_storage", "__array__", "__dlpack__"}
_READS_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}


@dataclass(eq=False)
class Buffer:
    """The memory behind some tensors."""

    nbytes: int
    device: torch.device
    # Set for what was there before the capture, such as a weight or the cache. Other memory is not kept alive.
    storage: torch.UntypedStorage | None = None


@dataclass(frozen=True)
class View:
    """Where a tensor lies in its buffer."""

    buffer: Buffer
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]

    def on(self, storage: torch.UntypedStorage) -> torch.Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=self.buffer.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


@dataclass
class Operator:
    """One call, with a `View` in the place of each tensor."""

    function: Callable
    args: tuple
    kwargs: dict[str, Any]
    # For each tensor that it returns, the view if the memory is new.
    results: list[View | None]
    # The arguments that it changes in place.
    written: list[Buffer]
    # The function takes the tensor for its one result as `out`.
    takes_out: bool = False
    # It is a collective or a compiled kernel, and runs whether or not anything reads its result.
    is_opaque: bool = False
    is_random: bool = False

    @property
    def read(self) -> list[Buffer]:
        return buffers_in((self.args, self.kwargs))

    @property
    def made(self) -> list[Buffer]:
        return buffers_in(self.results)


def buffers_in(tree: Any) -> list[Buffer]:
    return [leaf.buffer for leaf in leaves(tree) if isinstance(leaf, View)]


class Capture(TorchDispatchMode):
    """The operators that ran inside `running`, without those that only make views.

    They stand for the code only if Python never learned a tensor's values, since it could then take another path
    the next time. `obstacle` says how it did. Nothing is raised, so that all ranks finish their collectives.
    """

    def __init__(self) -> None:
        super().__init__()
        self.operators: list[Operator] = []
        self.obstacle: str | None = None
        self.is_paused = False
        self._buffers = weakref.WeakKeyDictionary[torch.UntypedStorage, Buffer]()
        self._bindings: dict[str, tuple[Callable, bool]] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with binding(ON_OPAQUE_CALL, self._opaque_call), _MemoryReads(self), self:
            yield

    def as_kernel(self, kernel: Callable) -> Callable:
        """Wrap a compiled kernel, which returns nothing and may write to any of its arguments."""

        def call(*args: Any) -> None:
            with temporarily(self, is_paused=True):
                _, operator = self._call(kernel, args, {})
            operator.written, operator.is_opaque = operator.read, True
            self.operators.append(operator)

        return call

    def view_of(self, tensor: torch.Tensor, *, is_new: bool = False) -> View:
        storage = tensor.untyped_storage()
        if storage not in self._buffers:
            self._buffers[storage] = Buffer(storage.nbytes(), tensor.device, None if is_new else storage)
        return View(self._buffers[storage], tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_paused:
            self.obstacle = self.obstacle or _obstacle_in(func, args, kwargs)
        if self.is_paused or self.obstacle or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func.namespace == "parallelx":
            # A compiled graph's collective. Its Python is captured, which saves a way through the dispatcher.
            with self:
                return func._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        # A literal tensor may be changed in place afterwards, so each run needs a copy of it.
        func = _ATEN.clone.default if func is _ATEN.lift_fresh.default else func
        with temporarily(self, is_paused=True):
            output, operator = self._call(func, args, kwargs)
            operator.written = [self.view_of(each).buffer for each in _written_by(func, args, kwargs)]
            if operator.written or operator.made:
                kind = repr((func, map_tensors(lambda each: (each.shape, each.stride(), each.dtype), (args, kwargs))))
                if kind not in self._bindings:
                    self._bindings[kind] = _fastest_binding(func, args, kwargs, output)
                operator.function, operator.takes_out = self._bindings[kind]
                operator.is_random = torch.Tag.nondeterministic_seeded in func.tags
                self.operators.append(operator)
            elif not tensors(output):
                self.obstacle = f"Python reads a tensor's value, by {func}"
        return output

    def _opaque_call(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        if self.is_paused or self.obstacle:
            return function(*args, **kwargs)
        with temporarily(self, is_paused=True):
            output, operator = self._call(function, args, kwargs)
            operator.written = [] if operator.made else [self.view_of(output).buffer]
        operator.is_opaque = True
        self.operators.append(operator)
        return output

    def _call(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> tuple[Any, Operator]:
        views, named_views = map_tensors(self.view_of, (args, kwargs))
        output = function(*args, **kwargs)
        if not all(map(is_plain, tensors(output))):
            self.obstacle = f"{function} returns a tensor that is not a plain dense tensor"
            return output, Operator(function, views, named_views, results=[], written=[])
        is_new = [each.untyped_storage() not in self._buffers for each in tensors(output)]
        results = [
            self.view_of(each, is_new=True) if new else None for each, new in zip(tensors(output), is_new, strict=True)
        ]
        return output, Operator(function, views, named_views, results, written=[])


class _MemoryReads(TorchFunctionMode):
    """Notices the ways to a tensor's values that pass by the dispatcher."""

    def __init__(self, capture: Capture) -> None:
        super().__init__()
        self._capture = capture

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, capture = getattr(func, "__name__", ""), self._capture
        lists = [each for each in args if isinstance(each, list | tuple)]
        if not capture.is_paused and (name in _READS_MEMORY or (name in _READS_LISTS and tensors(lists))):
            capture.obstacle = capture.obstacle or f"Python reads a tensor's value, by {name}"
        return func(*args, **(kwargs or {}))


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a `View` says all that there is to say about a tensor."""
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_conj() or tensor.is_neg())


def _obstacle_in(func: Any, args: tuple, kwargs: dict[str, Any]) -> str | None:
    given = tensors((args, kwargs))
    if not all(map(is_plain, given)):
        return f"{func} gets a tensor that is not a plain dense tensor"
    # Indexing has the tag for the sake of masks alone.
    is_lookup = func is _ATEN.index.Tensor and all(each.dtype not in (torch.bool, torch.uint8) for each in given[1:])
    if torch.Tag.dynamic_output_shape in func.tags and not is_lookup:
        return f"the shape that {func} returns depends on a tensor's values"
    if func.overloadpacket in (_ATEN.resize_, _ATEN.resize_as_, _ATEN.set_):
        return f"{func} replaces a tensor's storage"
    return None


def _written_by(func: Any, args: tuple, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    parameters = func._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    return tensors([given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write])


def _fastest_binding(func: Any, args: tuple, kwargs: dict[str, Any], output: Any) -> tuple[Callable, bool]:
    """The function that runs an operator soonest, and whether it takes `out`.

    `torch.add` parses its arguments in a third of the time that `torch.ops.aten.add.Tensor` takes. Not every
    operator has such a function with the same arguments, so it is tried.
    """
    name = func.overloadpacket.__name__ if func.namespace == "aten" else ""
    if func._schema.is_mutable:
        is_method = name.endswith("_") and hasattr(torch.Tensor, name) and not kwargs
        return getattr(torch.Tensor, name) if is_method else func, False
    public = getattr(torch._C._VariableFunctions, name, None) or getattr(torch._C._nn, name, None)
    if public is None or torch.Tag.nondeterministic_seeded in func.tags:
        return func, False
    if isinstance(output, torch.Tensor):
        with contextlib.suppress(TypeError, RuntimeError):
            if _are_equal(public(*args, **kwargs, out=torch.empty_like(output)), output):
                return public, True
    with contextlib.suppress(TypeError, RuntimeError):
        if _are_equal(public(*args, **kwargs), output):
            return public, False
    return func, False


def _are_equal(one: Any, other: Any) -> bool:
    ours, theirs = tensors(one), tensors(other)
    return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))
