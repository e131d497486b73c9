"""The list of planted faults, and the hooks that they are made from."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


@dataclass(frozen=True)
class Fault:
    patch: str
    # A model type, then overrides.
    job: str
    # What the verdict must name for the fault to count as located.
    place: str
    source: str | None


FAULTS: dict[str, Fault] = {}


def fault(job: str, place: str, source: str | None = None) -> Callable:
    def register(patch: Callable) -> Callable:
        FAULTS[patch.__name__] = Fault(f"{patch.__module__}.{patch.__name__}", job, place, source)
        return patch

    return register


def is_16_bit(model) -> Callable[[], bool]:
    """Whether the job computes in 16 bits. Its second run, in float32, must not show a fault that asks this."""
    mixed = []
    model.register_forward_pre_hook(lambda *_: mixed.append(torch.is_autocast_enabled("cpu")))
    return lambda: model.dtype.itemsize == 2 or any(mixed)


def on_output(module, change, when=lambda: True) -> None:
    def hook(_module, _inputs, output):
        if when():
            return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    module.register_forward_hook(hook)


def on_input(module, change, when=lambda: True) -> None:
    module.register_forward_pre_hook(lambda _, args: (change(args[0]), *args[1:]) if when() else None)


def on_gradient(module, change, when=lambda: True) -> None:
    """Change the gradient that goes back into `module`, and leave its output alone."""

    def through(output):
        output = output.clone()
        if output.requires_grad:
            output.register_hook(change)
        return output.clone()

    on_output(module, through, when)


def on_weight_gradient(parameter, change, when=lambda: True) -> None:
    parameter.register_hook(lambda gradient: change(gradient) if when() else gradient)


def before_step(action, when=lambda: True) -> None:
    def hook(optimizer, *_):
        if when():
            with torch.no_grad():
                action(optimizer)

    register_optimizer_step_pre_hook(hook)


def after_step(action, when=lambda: True) -> None:
    def hook(optimizer, *_):
        if when():
            with torch.no_grad():
                action(optimizer)

    register_optimizer_step_post_hook(hook)


def steps_taken() -> Callable[[], int]:
    taken = []
    after_step(taken.append)
    return lambda: len(taken)


def set_options(when=lambda: True, **options) -> None:
    before_step(lambda optimizer: [group.update(options) for group in optimizer.param_groups], when)


def scale_gradients(model, factor: Callable[[], float], when=lambda: True) -> None:
    """Just before the update, when the gradients have been read and clipped."""
    before_step(lambda _: [each.grad.mul_(factor()) for each in model.parameters() if each.grad is not None], when)


def every(count: int) -> Callable[[], bool]:
    """True at the last of each `count` calls."""
    calls = itertools.count(1)
    return lambda: next(calls) % count == 0


def zeroed(tensor, *index):
    tensor = tensor.clone()
    tensor[index] = 0
    return tensor


def is_rank(rank: int) -> bool:
    return torch.distributed.get_rank() == rank
