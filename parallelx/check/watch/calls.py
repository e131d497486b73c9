"""Records one call of a model: its inputs, a sample of its outputs, and the gradients that come back to them."""

import contextlib
import functools
import inspect
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn

from parallelx.check.record import WatchedCall, plain_name
from parallelx.check.watch.engines.base import whole
from parallelx.errors import Unsupported
from parallelx.models.structure import adapter_state, transformers_model
from parallelx.utils.hooks import nodes_behind
from parallelx.utils.trees import map_leaves, map_tensors, named_tensors, raw_bytes, tensors
from parallelx.verdict.record.recorder import OutputPath, OutputSample
from parallelx.verdict.record.tensor_file import TensorFile

_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.Size, slice, numpy.number, numpy.ndarray)


def named_inputs(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = inspect.signature(type(transformers_model(model)).forward).parameters.values()
    positional = [each.name for each in names if each.kind is each.POSITIONAL_OR_KEYWORD][1:]
    if len(args) > len(positional):
        raise Unsupported(f"{type(model).__name__} is called with arguments that have no name.")
    return dict(zip(positional, args, strict=False)) | kwargs


def start_call(index: int, model: nn.Module, inputs: dict[str, Any], file: TensorFile, step: int) -> WatchedCall:
    digest = [(tuple(each.shape), zlib.crc32(raw_bytes(whole(each)).data)) for each in tensors(inputs)]
    adapters = {plain_name(name): state for name, state in adapter_state(model).items()}
    section = f"step {step}, {digest}, {zlib.crc32(repr(adapters).encode())}"
    call = WatchedCall(index, {}, section, model.training, adapters)

    def keep(name: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return file.keep(whole(leaf))
        if isinstance(leaf, Mapping):
            return map_leaves(functools.partial(keep, name), dict(leaf))
        if isinstance(leaf, _PLAIN):
            return leaf
        call.missing = call.missing or f"{name} (a {type(leaf).__name__})"
        return None

    call.stored_inputs = {name: map_leaves(functools.partial(keep, name), value) for name, value in inputs.items()}
    return call


@dataclass
class OpenCall:
    """A call whose forward is running. `hooks` are taken off when it ends."""

    call: WatchedCall
    mask: torch.Tensor | None
    file: TensorFile
    hooks: contextlib.ExitStack
    on_seed: Callable[[WatchedCall, OutputPath, torch.Tensor], None]
    # On a pipeline stage that is not the last, a plain dict stands in for the model's output.
    may_be_a_stage: bool

    def end(self, output: Any) -> Any:
        """The output, with each tensor that has a gradient passed through a node that reports it."""
        self.hooks.close()
        if self.may_be_a_stage and not hasattr(output, "to_tuple"):
            return output
        watched = {}
        for path, value in named_tensors(output):
            if value.is_floating_point() and len(path) <= 1:
                self._keep(path, value)
            if value.requires_grad and id(value) not in watched:
                watched[id(value)] = _Seed.apply(value, functools.partial(self.on_seed, self.call, path))
        if not isinstance(output, dict):
            return map_tensors(lambda value: watched.get(id(value), value), output)
        for name, entry in list(output.items()):
            if tensors(entry):
                output[name] = map_tensors(lambda value: watched.get(id(value), value), entry)
        return output

    def _keep(self, path: OutputPath, value: torch.Tensor) -> None:
        name = str(path[0]) if path else "the output"
        if not value.ndim:
            self.call.scalars[path] = whole(value).to("cpu", copy=True)
        # An encoder's states reach the logits, and are checked through them.
        elif value.numel() and not name.startswith("encoder_"):
            value = whole(value)
            sample = self.call.samples[name] = OutputSample.spread_over(path, value, self.mask)
            self.call.outputs[name] = self.file.keep(sample.of(value))


class _Seed(torch.autograd.Function):
    """An identity that reports the gradient which reaches an output.

    It is a node and not a tensor hook, so that it runs after any hook that an engine later puts on the output.
    """

    @staticmethod
    def forward(context: Any, value: torch.Tensor, note: Callable[[torch.Tensor], None]) -> torch.Tensor:
        context.set_materialize_grads(False)
        context.note = note
        # Not a view, which the script could not write into.
        return value.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        if gradient is not None:
            context.note(gradient)
        return gradient, None


def leaves_beside_outputs(roots: Any) -> list[torch.Tensor]:
    """The tensors that get a gradient from `roots` by a way that leads through no watched call."""
    return [node.variable for node in nodes_behind(roots, kind=_Seed._backward_cls) if hasattr(node, "variable")]
