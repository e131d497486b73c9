"""Runs a plain model that does not fit in memory, with one block's weights loaded at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from parallelx.models.structure import aliases, ancestors, assign, block_names
from parallelx.utils import progress
from parallelx.utils.hooks import after_accumulating
from parallelx.verdict.record.tensor_file import LazyTensors, StoredTensor, TensorFile, Tensors

# Smaller tensors that the backward needs stay in memory.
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

    A block's weights are NaN except while it runs. What the backward needs, and the gradients, wait on disk.
    """

    def __init__(
        self, model: nn.Module, read: Callable[[str], torch.Tensor], device: torch.device, folder: Path
    ) -> None:
        self._read, self._device, self._folder = read, device, folder
        self._gradient_file = TensorFile.temporary(folder)
        # What each backward gave each parameter.
        self._gradients: dict[str, list[StoredTensor]] = {}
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

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A context for a forward, in which the large tensors that are saved for the backward go to disk."""
        file = TensorFile.temporary(self._folder)
        resident = {self._parameters[name].untyped_storage().data_ptr() for name in self._resident}

        def pack(tensor: torch.Tensor) -> Any:
            is_small = tensor.untyped_storage().nbytes() < _SPOOLED_BYTES
            if is_small or tensor.untyped_storage().data_ptr() in resident:
                # A parameter's own values are dropped when its block returns.
                return tensor.detach(), None
            return file.keep(tensor), tensor.device

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda kept: kept[0]().to(kept[1]) if kept[1] else kept[0]):
            yield

    def take_gradients(self, scale: float) -> Tensors:
        parts, self._gradients = self._gradients, {}
        self._gradient_file = TensorFile.temporary(self._folder)
        names = [name for name in self._parameters if name in parts]
        return LazyTensors({name: functools.partial(_summed, parts[name], scale) for name in names})

    def _absent(self, like: torch.Tensor) -> torch.Tensor:
        return torch.full((), torch.nan, dtype=like.dtype, device=self._device).expand(like.shape)

    def _load(self, names: list[str], *_: object) -> None:
        self._drop(names)
        for name in names:
            parameter = self._parameters[name]
            parameter.data = self._read(name).to(self._device, parameter.dtype).contiguous()
        progress.report()

    def _drop(self, names: list[str], *_: object) -> None:
        for name in names:
            self._parameters[name].data = self._absent(self._parameters[name])

    def _spool_gradient(self, name: str, parameter: torch.Tensor) -> None:
        if parameter.grad is not None:
            self._gradients.setdefault(name, []).append(self._gradient_file.keep(parameter.grad.to_dense()))
            parameter.grad = None


def _summed(parts: list[StoredTensor], scale: float) -> torch.Tensor:
    return functools.reduce(torch.Tensor.add_, (read() for read in parts)).div_(scale)
