"""Records one call of a module: its inputs, a sample of its outputs, and the gradients that come back to them."""

import contextlib
import functools
import inspect
import sys
import traceback
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from parallelx.check.pickling import LenientPickler, pickled
from parallelx.check.record import Arguments, WatchedCall, plain_name
from parallelx.check.values import change_tensors, is_cache, left_on_modules, tensors_in
from parallelx.check.watch.engines.base import whole
from parallelx.models.structure import transformers_model
from parallelx.utils.trees import raw_bytes
from parallelx.verdict.record.recorder import OutputSample
from parallelx.verdict.record.tensor_file import TensorFile

OnSeed = Callable[[WatchedCall, str, torch.Tensor], None]


def named_inputs(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name, with those that were given by position first."""
    names = _positional_names(module) or _positional_names(transformers_model(module))
    names += [f"argument {at}" for at in range(len(names), len(args))]
    return dict(zip(names, args, strict=False)) | kwargs


def _positional_names(module: nn.Module) -> list[str]:
    parameters = inspect.signature(type(module).forward).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD][1:]


def record_inputs(call: WatchedCall, inputs: dict[str, Any], positional: int, file: TensorFile) -> list[torch.Tensor]:
    """Give the call its `inputs` and its `site`, and add to its `section`. Returns the tensors among the inputs."""
    found: dict[int, torch.Tensor] = {}
    places: dict[int, int] = {}

    def reference(value: Any) -> int | None:
        if not isinstance(value, torch.Tensor):
            return None
        found[id(value)] = value
        return places.setdefault(id(value), len(places))

    if caches := [name for name, value in inputs.items() if is_cache(value)]:
        call.missing = f"{caches[0]} (a {type(inputs[caches[0]]).__name__})"
    contents = pickled(inputs | dict.fromkeys(caches), dict, LenientPickler(reference).dumps)
    values = [whole(each) for each in found.values()]
    call.inputs = Arguments(contents, [file.keep(each) for each in values], list(inputs)[:positional])
    call.section += str([(tuple(each.shape), zlib.crc32(raw_bytes(each))) for each in values])
    call.site = hash(tuple((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())))
    return list(found.values())


@dataclass
class OpenCall:
    """A call of `module` whose forward is running. `hooks` are taken off when it ends."""

    call: WatchedCall
    module: nn.Module
    mask: torch.Tensor | None
    file: TensorFile
    hooks: contextlib.ExitStack
    on_seed: OnSeed
    # On a pipeline stage that is not the last, a plain dict stands in for the model's output.
    may_be_a_stage: bool

    def end(self, output: Any) -> Any:
        """The output, with each tensor that has a gradient passed through a node that reports it."""
        self.hooks.close()
        if self.may_be_a_stage and not hasattr(output, "to_tuple"):
            return output
        values = {name: value for name, value in tensors_in(output).items() if value.is_floating_point()}
        # Lists of every layer's states are large, and lead to the outputs that are compared.
        for name in [name for name in values if "." not in name] or values:
            self._keep(name, values[name])
        watched: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def watch(name: str, value: torch.Tensor) -> torch.Tensor:
            if value.requires_grad and id(value) not in watched:
                watched[id(value)] = value, _reporting(value, self.call, name, self.on_seed)
            return watched[id(value)][1] if value.requires_grad else value

        output = change_tensors(watch, output)
        for name, (holder, attribute) in left_on_modules(self.module).items():
            if not isinstance(vars(holder)[attribute].grad_fn, Seed._backward_cls):
                vars(holder)[attribute] = watch(plain_name(name), vars(holder)[attribute])
        return output

    def _keep(self, name: str, value: torch.Tensor) -> None:
        if not value.ndim:
            self.call.scalars[name] = whole(value).to("cpu", copy=True)
        # An encoder's states reach the logits, and are checked through them.
        elif value.numel() and not name.startswith("encoder_"):
            value = whole(value)
            sample = self.call.samples[name] = OutputSample.spread_over((name,), value, self.mask)
            self.call.outputs[name] = self.file.keep(sample.of(value))


def _reporting(value: torch.Tensor, call: WatchedCall, name: str, on_seed: OnSeed) -> torch.Tensor:
    """The tensor that the script gets in the place of an output.

    The model may have used the output itself, as it does the logits for its loss. Unwatched, a hook that is put on
    the output would change that part of its gradient too, and so it must here.
    """
    passed: list[torch.Tensor] = []
    given: Any = Seed.apply(value, call, name, on_seed, passed)
    given.register_hook(print).remove()
    hooks = given._backward_hooks

    def on_all(gradient: torch.Tensor | None) -> torch.Tensor | None:
        outer = passed.pop() if passed else None
        if gradient is None or not hooks or (outer is not None and whole(gradient).equal(whole(outer))):
            return None
        inner = gradient if outer is None else gradient - outer
        for hook in list(hooks.values()):
            inner = inner if (changed := hook(inner)) is None else changed
        return inner if outer is None else inner + outer

    if value.grad_fn:
        value.register_hook(on_all)
    return given


class Seed(torch.autograd.Function):
    """An identity that reports the gradient which reaches an output.

    It is a node and not a tensor hook, so that it runs after any hook that an engine later puts on the output.
    """

    @staticmethod
    def forward(
        context: Any, value: torch.Tensor, call: WatchedCall, name: str, on_seed: OnSeed, passed: list[torch.Tensor]
    ) -> torch.Tensor:
        context.set_materialize_grads(False)
        context.passed = passed
        context.call, context.output, context.note = call, name, functools.partial(on_seed, call, name)
        # Not a view, which the script could not write into.
        return value.detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if gradient is not None:
            context.note(gradient)
            context.passed[:] = [gradient]
        return gradient, None, None, None, None
