"""Whether an optimizer does the same to a part of a model as it would to the whole."""

import collections
import contextlib
import functools
import math
from typing import Any

import torch
from torch import optim
from torch.distributed.optim import ZeroRedundancyOptimizer

from parallelx.config.schema import Layout
from parallelx.errors import ConfigError, Refused, Unsupported, first_line

# These update each element from its own gradient alone. The last passes its work to another, which is checked.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop, optim.Adadelta, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.ASGD, optim.Rprop, ZeroRedundancyOptimizer),
)
_LIBRARIES = ("torch.optim.", "transformers.", "bitsandbytes.optim.")
# Quantised optimizers keep full precision for tensors of under 4,096 elements, so a smaller trial would pass them.
_TRIAL_SHAPE = (192, 128)


def is_per_parameter(kind: type) -> bool:
    """Whether the class is known to update each parameter, and count its steps, without regard to the others."""
    return getattr(kind, "__module__", "").startswith(_LIBRARIES) and kind is not optim.LBFGS


def check_optimizer(make: functools.partial, layout: Layout, model: torch.nn.Module) -> None:
    """Refuse an optimizer that cannot step the model's parameters, or that would do so wrongly under `layout`."""
    name = getattr(make.func, "__name__", "The optimizer")
    parameter = _small_parameter()
    try:
        parameter.grad = torch.ones_like(parameter)
        make([parameter]).step()
    except Exception as error:
        raise ConfigError(
            [f"{name} fails with the keys of `optimizer` ({first_line(error)}). Correct them."]
        ) from error
    for ndim, example in {each.ndim: key for key, each in model.named_parameters() if each.requires_grad}.items():
        try:
            make([torch.nn.Parameter(torch.ones([2] * ndim))])
        except Exception as error:
            cause = f"{name} does not take {example} ({first_line(error)})"
            raise ConfigError([f"{cause}. A run has one optimizer for all weights, so choose another."]) from error
    if (layout.tensor > 1 or layout.expert > 1 or layout.shards_weights) and not is_elementwise(make):
        raise Unsupported(f"{name} needs whole matrices, and {layout.name} cuts them; choose dp2, pp2 or the like.")
    if (layout.pipeline > 1 or (layout.zero and layout.token_ranks > 1)) and not is_elementwise(make, cut=False):
        raise Unsupported(f"{name} needs the whole model, and {layout.name} divides it; choose dp2 or the like.")


def is_elementwise(make: functools.partial, *, cut: bool = True) -> bool:
    """Whether each element's update depends on that element alone; without `cut`, each parameter's."""
    if make.func in ELEMENTWISE:
        return True
    optimizer = make([parameter := _small_parameter()])
    return works_on_parts(optimizer, optimizer.param_groups[0], [parameter], cut=cut)


def works_on_parts(optimizer: optim.Optimizer, group: dict[str, Any], held: list[torch.Tensor], *, cut: bool) -> bool:
    """Whether a few steps on two small tensors give the same when each is stepped alone.

    With `cut`, each is also cut in two: by rows, and then by columns, as the tensor axis does either.
    """
    if isinstance(optimizer, optim.LBFGS):
        return False
    shape = _TRIAL_SHAPE if any(parameter.ndim > 1 for parameter in held) else (math.prod(_TRIAL_SHAPE),)
    values = torch.randn(2, 4, *shape, generator=torch.Generator().manual_seed(0)).to(held[0].device)
    # Unequal sizes, so that any norm differs between the parts.
    values[1] *= 10
    values[:, :, : shape[0] // 3] *= 3

    def updates(*histories: torch.Tensor) -> list[torch.Tensor]:
        """Each history is a parameter's first value, and then its gradients."""
        parameters = [torch.nn.Parameter(history[0].clone()) for history in histories]
        trial = _trial_copy(optimizer, group, parameters)
        for step in range(1, 4):
            for parameter, history in zip(parameters, histories, strict=True):
                parameter.grad = history[step].clone()
            trial.step()
        return [parameter.detach() - history[0] for parameter, history in zip(parameters, histories, strict=True)]

    def updates_in_parts(history: torch.Tensor, dim: int) -> torch.Tensor:
        parts = history.tensor_split([shape[dim] // 3 + 1], dim + 1) if cut else [history]
        return torch.cat([updates(part.contiguous())[0] for part in parts], dim)

    try:
        pairs = [
            (together, updates_in_parts(history, dim))
            for history, together in zip(values, updates(*values), strict=True)
            for dim in range(len(shape))
        ]
    except Exception as error:
        if getattr(optimizer, "is_elementwise", False):
            return True
        raise Refused(
            f"{type(optimizer).__name__} cannot be tried on a small tensor ({first_line(error)}), so it is not known "
            "to be right on shards. If it updates each element from that element's gradient alone, give its class "
            "`is_elementwise = True`. Otherwise split on the data axis alone."
        ) from error
    return all((one - other).norm() <= 1e-3 * one.norm() for one, other in pairs)


def quantises_state(optimizer: optim.Optimizer, group: dict[str, Any], device: torch.device) -> bool:
    """Whether a step on a small tensor leaves integer tensors in its state. False if that step cannot be taken."""
    parameter = torch.nn.Parameter(torch.ones(_TRIAL_SHAPE, device=device))
    parameter.grad = torch.ones_like(parameter)
    trial = _trial_copy(optimizer, group, [parameter])
    with contextlib.suppress(Exception):
        trial.step()
    return is_quantised(trial.state[parameter])


def is_quantised(state: dict[str, Any]) -> bool:
    return any(isinstance(each, torch.Tensor) and each.ndim and not each.is_floating_point() for each in state.values())


def _trial_copy(optimizer: optim.Optimizer, group: dict[str, Any], parameters: list[Any]) -> optim.Optimizer:
    """The optimizer without its state and its hooks, for other parameters with this group's settings."""
    trial = object.__new__(type(optimizer))
    # A warm-up may have the rate at zero, and a scheduler has wrapped `step`.
    vars(trial).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    vars(trial).update({name: collections.OrderedDict() for name in vars(optimizer) if name.endswith("_hooks")})
    rate = {"lr": 0.01} if group.get("lr") is not None else {}
    trial.param_groups = [group | rate | {"params": parameters}]
    trial.state = collections.defaultdict(dict)
    return trial


def _small_parameter() -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.ones(8, 6))
