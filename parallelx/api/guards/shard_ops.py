"""What a script's own tensor operations mean on a shard of a weight: what they would on the whole, or a refusal.

An elementwise operation runs on the shard. One that writes by position or at random runs on a tensor of the whole's
shape, of which the rank keeps its part, so nothing is sent. One that needs other ranks' values is refused.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

import torch
from torch.distributed.tensor import DTensor

from parallelx.errors import UserError
from parallelx.parallel.placement import STAMP, Place
from parallelx.utils.trees import map_tensors, tensors

_ALIASES = {"data", "detach", "grad", "requires_grad_", "detach_", "share_memory_"}
_COPIES = {"clone", "contiguous", "to", "cpu", "cuda", "pin_memory", "type", "type_as", "__deepcopy__", "copy_"}
_COPIES |= {"float", "double", "half", "bfloat16", "bool", "int", "long", "fill_", "zero_", "constant_", "where"}
_COPIES |= {"zeros_like", "ones_like", "full_like", "empty_like", "isclose", "isfinite", "masked_fill", "masked_fill_"}
_OPERATORS = {"rsub", "rdiv", "truediv", "floordiv", "mod", "invert", "and", "or", "xor", "multiply", "divide"}
_RANDOM = {"normal_", "uniform_", "bernoulli_", "random_", "exponential_", "cauchy_", "log_normal_", "geometric_"}
_RANDOM |= {"rand_like", "randn_like", "randint_like", "bernoulli", "dropout"}
# Those of torch.nn.init that read the tensor's shape. They are made to ask the guard first.
INITIALISERS = (
    *("xavier_uniform_", "xavier_normal_", "kaiming_uniform_", "kaiming_normal_", "trunc_normal_"),
    *("orthogonal_", "sparse_", "eye_", "dirac_"),
)
_BY_POSITION = {"__setitem__", "index_fill_", "index_copy_", "index_add_", "index_put_", "fill_diagonal_", "tril_"}
_BY_POSITION |= {"triu_", "scatter_", "scatter_add_"}
# These say nothing of the whole that its shard would make untrue, or only rearrange the shard.
_OF_THE_SHARD = {"any", "all", "flatten", "ravel", "view", "reshape", "cat", "stack", "T", "t", "mT"}
_FIX = (
    "Read the whole tensor from model.whole_parameters() or whole_gradients() on every rank, and copy_ a whole one "
    "back. to_local() gives this rank's shard as a plain tensor, to read or to write into."
)


@dataclass(frozen=True)
class Region:
    """Which values of a parameter this rank has."""

    place: Place
    tensor_rank: int
    expert_rank: int
    # Another pipeline stage has all of them.
    is_elsewhere: bool = False

    @property
    def layout(self) -> tuple:
        return self.place.shape, self.place.cut, self.place.experts, self.is_elsewhere

    @property
    def stamp(self) -> str:
        return repr((self.layout, self.tensor_rank, self.expert_rank))

    @property
    def needs_other_ranks(self) -> bool:
        """Whether torch takes the values here for all. A DTensor knows that FSDP has sharded it."""
        return self.place.is_cut or self.is_elsewhere

    def is_alike_everywhere(self, operand: torch.Tensor) -> bool:
        """Whether a plain operand is broadcast along every dim in which the ranks differ."""
        ndim = len(self.place.shape)
        dims = range(ndim) if self.is_elsewhere else [cut.dim for cut in (self.place.cut, self.place.experts) if cut]
        sizes = [1] * (ndim - operand.ndim) + list(operand.shape)
        return operand.ndim <= ndim and all(sizes[dim] == 1 for dim in dims)

    def spread(self, shard: torch.Tensor) -> torch.Tensor:
        """A tensor of the whole's shape, with the shard's values in their places."""
        whole = torch.zeros(self.place.shape, dtype=shard.dtype, device=shard.device)
        for chunk in self._chunks(shard):
            chunk.within(whole).copy_(chunk.values)
        return whole

    def keep(self, whole: torch.Tensor, shard: torch.Tensor) -> None:
        """Copy this rank's values of `whole` into `shard`."""
        for chunk in self._chunks(shard):
            chunk.values.copy_(chunk.within(whole))

    def _chunks(self, shard: torch.Tensor) -> list[Any]:
        return [] if self.is_elsewhere else self.place.shard(shard, self.tensor_rank, self.expert_rank).chunks()


@dataclass(frozen=True)
class Mark:
    """How a tensor came from a shard.

    `stored` is a weight or its gradient, and `copy` has a value for each of the shard's. `view` shares memory with one
    of those in another arrangement. `partial` was computed from some of the values, and so differs between the ranks.
    `absent` is the NaN that a layer has for a weight of another stage.
    """

    region: Region
    kind: Literal["stored", "copy", "view", "partial", "absent"]

    @property
    def is_aligned(self) -> bool:
        return self.kind in ("stored", "copy")


def name_of(func: Callable) -> str:
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]


class Operation:
    """One call of a torch function on plain tensors, some of which have marks."""

    def __init__(self, func: Callable, args: tuple, kwargs: dict[str, Any], marks: dict[int, Mark]) -> None:
        self._func, self._args, self._kwargs = func, args, kwargs
        self._name = name_of(func).removeprefix("_foreach_")
        self._operands = tensors(args[0] if self._name == "__deepcopy__" else (args, kwargs))
        self._marks = {id(each): marks[id(each)] for each in self._operands if id(each) in marks}
        if self._marks:
            region = next(iter(self._marks.values())).region
            loaded = (each for each in self._operands if STAMP in vars(each) and vars(each)[STAMP] == region.stamp)
            self._marks |= {id(each): Mark(region, "copy") for each in loaded if id(each) not in self._marks}

    def run(self) -> tuple[Any, Mark | None]:
        """The result, and the mark of the tensors in it."""
        if not self._marks:
            return self._call(), None
        name, mark = self._name, next(iter(self._marks.values()))
        is_setter = getattr(self._func, "__name__", "") == "__set__"
        if name in _ALIASES and not is_setter:
            return self._call(), self._marks.get(id(self._operands[0]))
        if any(each.kind == "absent" for each in self._marks.values()):
            # The stage that has the weight draws for it, and all must draw alike for the weights that follow.
            if self._is_random:
                return self._on_whole(mark.region, self._operands[0]), None
            return self._call(), None
        if is_setter:
            return self._assign() if len(self._operands) > 1 else self._call(), None
        if (target := self._target()) is not None:
            return self._write(target)
        if mark.is_aligned and (_is_elementwise(name) or self._is_random):
            return self._compute(mark)
        return self._read(mark)

    def _target(self) -> torch.Tensor | None:
        """The tensor that the operation writes into."""
        if outputs := tensors(self._kwargs.get("out")):
            return outputs[0]
        name = self._name
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.startswith("_"))
        is_in_place |= name.startswith("__i") and name[3:-2] in {"add", "sub", "mul", "div", "pow", *_OPERATORS}
        return self._operands[0] if is_in_place or self._kwargs.get("inplace") else None

    def _write(self, target: torch.Tensor) -> tuple[Any, Mark | None]:
        mark = self._marks.get(id(target))
        is_elementwise = _is_elementwise(self._name)
        if mark is None or mark.kind == "partial":
            source = next(iter(self._marks.values()))
            follows = is_elementwise and all(each.is_aligned for each in self._marks.values())
            # A running average that began as zeros is now a copy.
            is_copy = follows and all(each.shape == target.shape for each in self._operands if id(each) in self._marks)
            return self._call(), mark or (Mark(source.region, "copy") if is_copy and not target.requires_grad else None)
        if mark.kind == "view":
            self._refuse("writes through a view of")
        self._check_sources(mark.region)
        if is_elementwise and self._fits_the_shard(mark.region):
            return self._call(), mark
        if not (is_elementwise or self._is_random or (self._name in _BY_POSITION and self._keeps_places(target))):
            self._refuse("mixes the values of")
        return self._on_whole(mark.region, target), mark

    def _assign(self) -> Any:
        """`parameter.data = value` or `parameter.grad = value`."""
        target, value = self._operands
        if (mark := self._marks.get(id(target))) is None or not mark.is_aligned:
            return self._call()
        self._check_sources(mark.region)
        if self._name == "data" and isinstance(target, DTensor):
            # `data -= x` assigns what is there already.
            if isinstance(value, DTensor) and value.to_local().is_set_to(target.to_local()):
                return None
            raise UserError("FSDP would keep using the old shard after an assignment to `data`. Use data.copy_.")
        if id(value) not in self._marks and not isinstance(value, DTensor):
            if value.shape != mark.region.place.shape:
                self._refuse("assigns a tensor that does not have the unsplit shape to")
            whole, value = value, torch.empty_like(target, dtype=value.dtype, requires_grad=False)
            mark.region.keep(whole.detach(), value)
        return self._func(target, value)

    def _compute(self, mark: Mark) -> tuple[Any, Mark | None]:
        if not all(each.is_aligned and each.region.layout == mark.region.layout for each in self._marks.values()):
            return self._call(), Mark(mark.region, "partial")
        first = next(each for each in self._operands if id(each) in self._marks)
        if self._name in ("to", "type_as"):
            # These read only the dtype and device of a second tensor.
            return self._call(), replace(mark, kind="copy") if first is self._operands[0] else None
        if not self._is_random and self._fits_the_shard(mark.region):
            return self._call(), replace(mark, kind="copy")
        if not self._is_random and not self._fits_the_whole(mark.region):
            return self._call(), Mark(mark.region, "partial")
        is_recorded = torch.is_grad_enabled() and any(each.requires_grad for each in self._operands)
        if is_recorded and not self._name.endswith("_like"):
            self._refuse("would record a gradient for")
        whole = tensors(self._call_on_wholes(mark.region, {}))[0]
        result = torch.empty_like(first, dtype=whole.dtype)
        mark.region.keep(whole, result)
        return result, replace(mark, kind="copy")

    def _read(self, mark: Mark) -> tuple[Any, Mark | None]:
        needs_other_ranks = any(each.region.needs_other_ranks for each in self._marks.values())
        if self._name in ("__getitem__", "__iter__", "unbind") and needs_other_ranks:
            self._refuse("indexes into")
        result = self._call()
        if self._name in ("numpy", "__array__") and mark.kind in ("stored", "view"):
            result.flags.writeable = False
        if self._name.startswith("new") or not (results := tensors(result)):
            return result, None
        if needs_other_ranks and not (self._name in _OF_THE_SHARD or _is_elementwise(self._name)):
            self._refuse("needs all of")
        if mark.kind != "partial" and (results[0]._base is not None or _is_view(self._name)):
            return result, Mark(mark.region, "view")
        return result, Mark(mark.region, "partial") if needs_other_ranks else None

    def _check_sources(self, region: Region) -> None:
        for each in self._operands:
            mark = self._marks.get(id(each))
            is_right = mark is None or (mark.is_aligned and mark.region.layout == region.layout)
            # A DTensor computes what it is asked for from all of FSDP's shards.
            if not (is_right or (isinstance(each, DTensor) and mark and not mark.region.needs_other_ranks)):
                self._refuse("writes a result that was computed from only this rank's values into")

    def _keeps_places(self, target: torch.Tensor) -> bool:
        """Whether no value of a shard moves to another position, which may be another rank's."""
        moved = [each for each in self._operands if each is not target and self._is_aligned(each)]
        if self._name == "__setitem__" and (self._args[1] is Ellipsis or isinstance(self._args[1], slice)):
            return self._args[1] in (Ellipsis, slice(None)) or not moved
        has_plain_values = any(each.ndim for each in self._operands if id(each) not in self._marks)
        return not moved or (all(each.dtype == torch.bool for each in moved) and not has_plain_values)

    def _fits_the_shard(self, region: Region) -> bool:
        others = [each for each in self._operands if not self._is_aligned(each) and each.ndim]
        if any(isinstance(each, DTensor) for each in self._operands):
            return all(isinstance(each, DTensor) for each in others)
        return all(map(region.is_alike_everywhere, others))

    def _fits_the_whole(self, region: Region) -> bool:
        shapes = [each.shape for each in self._operands if not self._is_aligned(each)]
        whole = region.place.shape
        pairs = (pair for shape in shapes for pair in zip(shape[::-1], whole[::-1], strict=False))
        return all(len(shape) <= len(whole) for shape in shapes) and all(size in (1, full) for size, full in pairs)

    def _on_whole(self, region: Region, target: torch.Tensor) -> Any:
        if self._name not in _BY_POSITION and not self._fits_the_whole(region):
            self._refuse("got a tensor that does not fit the unsplit shape of")
        whole = region.spread(target)
        result = self._call_on_wholes(region, {id(target): whole})
        region.keep(whole, target)
        return map_tensors(lambda each: target if each is whole else each, result)

    @torch.no_grad()
    def _call_on_wholes(self, region: Region, known: dict[int, torch.Tensor]) -> Any:
        def whole(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in known:
                return known[id(tensor)]
            if self._is_aligned(tensor):
                return region.spread(tensor)
            return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

        return self._func(*map_tensors(whole, self._args), **map_tensors(whole, self._kwargs))

    def _is_aligned(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._marks and self._marks[id(tensor)].is_aligned

    @property
    def _is_random(self) -> bool:
        return self._name in _RANDOM or self._name in INITIALISERS

    def _call(self) -> Any:
        return self._func(*self._args, **self._kwargs)

    def _refuse(self, does: str) -> NoReturn:
        weight = next(iter(self._marks.values())).region.place.names[0]
        raise UserError(f"{self._name} {does} {weight}, of which this rank has a shard or nothing. {_FIX}")


@functools.cache
def _is_elementwise(name: str) -> bool:
    bare = name.strip("_")
    # As in `__radd__` and `__iadd__`.
    names = {bare, bare[1:]} if name.startswith(("__r", "__i")) else {bare}
    tags = (overload.tags for each in names for overload in _overloads(each))
    return name in _COPIES or not names.isdisjoint(_OPERATORS) or any(torch.Tag.pointwise in each for each in tags)


@functools.cache
def _is_view(name: str) -> bool:
    return name in ("__getitem__", "T", "mT") or any(overload.is_view for overload in _overloads(name))


def _overloads(name: str) -> list[Any]:
    """aten's operators of this name. `max` and `min` are elementwise only for two tensors, and count as reductions."""
    packet = getattr(torch.ops.aten, name, None) if name not in ("max", "min") else None
    return [getattr(packet, each) for each in packet.overloads()] if hasattr(packet, "overloads") and packet else []
