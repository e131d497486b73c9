"""Turns captured operators into a flat list of calls on fixed memory.

As in a CUDA graph, every tensor has its address for good. So views are made once, and few calls allocate.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch

from parallelx.backends.capturing.operators import Buffer, Operator, View, buffers_in
from parallelx.utils.trees import map_leaves

# With a number for an operand, torch makes a tensor of it and casts that in every call.
_ARITHMETIC = (torch.add, torch.sub, torch.mul, torch.div)


class Program:
    """Runs the operators again. It reads and writes what they found in place, and leaves their result in `output`."""

    def __init__(self, operators: list[Operator], output: Any) -> None:
        """`output` is what the code returned, with a `View` for each tensor."""
        operators = _needed(operators, buffers_in(output))
        self._memory = _Memory(operators, buffers_in(output))
        self._calls: list[Callable[[], object]] = []
        with torch.inference_mode():
            for position, operator in enumerate(operators):
                call = self._bind(operator, position)
                if self._memory.is_constant(operator):
                    call()
                else:
                    self._calls.append(call)
                self._memory.release(operator, position)
            self.output = self._memory.tensors_for(output)
        # The memory from before the capture that a run may change, such as a cache.
        self.written = {buffer.storage for operator in operators for buffer in operator.written} - {None}

    def __len__(self) -> int:
        return len(self._calls)

    def run(self) -> None:
        with torch.inference_mode():
            for call in self._calls:
                call()

    def _bind(self, operator: Operator, position: int) -> Callable[[], object]:
        args, kwargs = self._memory.tensors_for((operator.args, operator.kwargs))
        self._memory.allocate(operator)
        results = self._memory.tensors_for(operator.results)
        if operator.function in _ARITHMETIC and type(args[1]) is float and args[0].dtype == torch.float32:
            args = (args[0], torch.tensor(args[1], dtype=torch.float32), *args[2:])
        if operator.takes_out:
            return functools.partial(operator.function, *args, **kwargs, out=results[0])
        call = functools.partial(operator.function, *args, **kwargs)
        wanted = [
            (index, results[index])
            for index, view in enumerate(operator.results)
            if view and self._memory.is_read_after(view.buffer, position)
        ]
        return functools.partial(_call_and_copy, call, wanted) if wanted else call


def _call_and_copy(call: Callable[[], Any], wanted: list[tuple[int, torch.Tensor]]) -> None:
    output = call()
    results = (output,) if isinstance(output, torch.Tensor) else [x for x in output if isinstance(x, torch.Tensor)]
    for index, target in wanted:
        target.copy_(results[index])


def _needed(operators: list[Operator], outputs: list[Buffer]) -> list[Operator]:
    """Without the operators whose results nothing reads."""
    live, needed = set(outputs), []
    for operator in reversed(operators):
        changed = [*operator.made, *operator.written]
        if operator.is_opaque or any(buffer in live or buffer.storage is not None for buffer in changed):
            live.update(operator.read)
            needed.append(operator)
    return needed[::-1]


class _Memory:
    """Gives each buffer its memory, which goes to another of the same size after its last use."""

    def __init__(self, operators: list[Operator], outputs: list[Buffer]) -> None:
        self._last_use = {buffer: at for at, operator in enumerate(operators) for buffer in operator.read}
        self._last_use |= dict.fromkeys(outputs, len(operators))
        self._written = {buffer for operator in operators for buffer in operator.written}
        self._constants: set[Buffer] = set()
        self._storages: dict[Buffer, torch.UntypedStorage] = {}
        self._free: dict[tuple, list[torch.UntypedStorage]] = collections.defaultdict(list)

    def is_constant(self, operator: Operator) -> bool:
        """Whether it gives the same in every run, as `arange` does. Its results then keep their memory."""
        is_pure = not (operator.is_opaque or operator.is_random or operator.written)
        return is_pure and self._constants.issuperset(operator.read) and self._written.isdisjoint(operator.made)

    def is_read_after(self, buffer: Buffer, position: int) -> bool:
        return self._last_use.get(buffer, position) > position

    def allocate(self, operator: Operator) -> None:
        is_constant = self.is_constant(operator)
        for buffer in operator.made:
            free = self._free[buffer.nbytes, buffer.device]
            if free and not is_constant:
                self._storages[buffer] = free.pop()
            else:
                self._storages[buffer] = torch.UntypedStorage(buffer.nbytes, device=buffer.device)
            if is_constant:
                self._constants.add(buffer)

    def release(self, operator: Operator, position: int) -> None:
        for buffer in dict.fromkeys([*operator.read, *operator.made]):
            if buffer in self._storages and buffer not in self._constants and not self.is_read_after(buffer, position):
                self._free[buffer.nbytes, buffer.device].append(self._storages.pop(buffer))

    def tensors_for(self, tree: Any) -> Any:
        return map_leaves(lambda leaf: self._tensor(leaf) if isinstance(leaf, View) else leaf, tree)

    def _tensor(self, view: View) -> torch.Tensor:
        storage = view.buffer.storage
        return view.on(self._storages[view.buffer] if storage is None else storage)
