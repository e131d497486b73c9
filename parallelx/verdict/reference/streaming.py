"""Runs a plain model that does not fit in memory, with one block's weights loaded at a time."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from parallelx.models.structure import aliases, ancestors, assign, block_names
from parallelx.utils import progress
from parallelx.utils.hooks import after_accumulating
from parallelx.verdict.record.tensor_file import LazyTensors, Reader, StoredTensor, Tensors, times
from parallelx.verdict.reference.spool import Spool

# Smaller tensors that the backward needs stay where they are.
_SPOOLED_BYTES = 2**16


def block_members(model: nn.Module) -> dict[str, list[str]]:
    """The parameters that only one block has, under its name; under "", all others."""
    members: dict[str, list[str]] = {name: [] for name in [*block_names(model), ""]}
    for name, names in aliases(model).items():
        homes = {next((module for module in ancestors(alias) if module in members), "") for alias in names}
        members[homes.pop() if len(homes) == 1 else ""].append(name)
    return members


class Streamer:
    """Takes over a model whose parameters are on the meta device. `read` gives a parameter's values by its name.

    A block's weights are NaN except while it runs, and its backward reads them again. The activations that the backward
    needs, and the gradients, wait in the `spool`.
    """

    def __init__(
        self, model: nn.Module, read: Callable[[str], torch.Tensor], device: torch.device, spool: Spool
    ) -> None:
        self._read, self._device, self._spool = read, device, spool
        # A copy has files of its own, which outlast those of the activations.
        self._gradient_spool = copy.copy(spool)
        self._gradients: dict[str, Reader] = {}
        # By the address of its values, each weight that is loaded: its name, and its version at that time.
        self._loaded: dict[int, tuple[str, int]] = {}
        for name, names in aliases(model).items():
            assign(model, names, self._absent(model.get_parameter(name)))
        self._parameters = dict(model.named_parameters())
        members = block_members(model)
        self._resident = members.pop("")
        self._load(self._resident)
        for block, names in members.items():
            module = model.get_submodule(block)
            module.register_forward_pre_hook(functools.partial(self._load, names))
            module.register_forward_hook(functools.partial(self._drop, names), always_call=True)
        for name, parameter in self._parameters.items():
            if parameter.requires_grad:
                after_accumulating(parameter, self._spool_gradient, name)

    def reload(self) -> None:
        """Read the weights outside the blocks again, after a change to what `read` gives."""
        self._load(self._resident)

    def running(self) -> contextlib.AbstractContextManager:
        """A context for a forward, in which what is saved for the backward is spooled."""
        self._spool.start_file()
        # Several layers may save one input. By storage, each view of it that has been kept.
        kept = WeakIdKeyDictionary()

        def pack(tensor: torch.Tensor) -> tuple[Reader, torch.device]:
            storage, view = tensor.untyped_storage(), (tensor.shape, tensor.stride(), tensor.storage_offset())
            name, version = self._loaded.get(storage.data_ptr(), (None, None))
            if storage.nbytes() < _SPOOLED_BYTES or name in self._resident:
                return tensor.detach().detach, tensor.device
            if name and version == tensor._version and tensor.dtype == self._parameters[name].dtype:
                return lambda: self._values(name).as_strided(*view), tensor.device
            views = kept.setdefault(storage, weakref.WeakValueDictionary())
            key = *view, tensor.dtype, tensor._version
            views[key] = read = views.get(key) or self._spool.keep(tensor)
            return read, tensor.device

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0]().to(packed[1]))

    def take_gradients(self, scale: float) -> Tensors:
        gradients, self._gradients = self._gradients, {}
        self._gradient_spool.start_file()
        return LazyTensors({name: times(gradients[name], 1 / scale) for name in self._parameters if name in gradients})

    def _absent(self, like: torch.Tensor) -> torch.Tensor:
        return torch.full((), torch.nan, dtype=like.dtype, device=self._device).expand(like.shape)

    def _values(self, name: str) -> torch.Tensor:
        """A weight in a storage of its own, which tells it from any other."""
        values = self._read(name).to(self._device, self._parameters[name].dtype).contiguous()
        return values if values.untyped_storage().nbytes() == values.nbytes else values.clone()

    def _load(self, names: list[str], *_: object) -> None:
        self._drop(names)
        for name in names:
            parameter = self._parameters[name]
            parameter.data = self._values(name)
            self._loaded[parameter.untyped_storage().data_ptr()] = name, parameter._version
        progress.report()

    def _drop(self, names: list[str], *_: object) -> None:
        for name in names:
            parameter = self._parameters[name]
            self._loaded.pop(parameter.untyped_storage().data_ptr(), None)
            parameter.data = self._absent(parameter)

    def _spool_gradient(self, name: str, parameter: torch.Tensor) -> None:
        """Add this backward's gradient to those before it, where they lie."""
        if parameter.grad is None:
            return
        gradient, parameter.grad = parameter.grad.to_dense(), None
        if (earlier := self._gradients.get(name)) is None:
            self._gradients[name] = self._gradient_spool.keep(gradient)
            return
        total = earlier()
        total.add_(gradient.to(total.device))
        if isinstance(earlier, StoredTensor):
            earlier.write_rows(0, total)
