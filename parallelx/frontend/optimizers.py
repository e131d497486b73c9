"""Stops torch's optimizers and clipping from treating one rank's part of a model as the whole.

They are given bare tensors and know nothing of the model, so the checks hook into torch itself.
"""

import collections
import functools
import warnings
import weakref
from typing import Any

import torch
from torch import optim
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.utils import clip_grad
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from parallelx.errors import UserError

# These update each element from its own gradient alone. The last passes its work to another, which is checked.
_ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.RMSprop, optim.Adadelta, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.ASGD, optim.Rprop, ZeroRedundancyOptimizer),
)


class WatchedParameters:
    """The parameters of one split model on this rank."""

    def __init__(self, held: list[Any], *, cut: list[Any], replaced: list[Any], is_partial: bool) -> None:
        """`cut` are shares of matrices, `replaced` those that others have taken the place of. `is_partial` says
        that other ranks hold other parts."""
        _install()
        self.is_partial = is_partial
        # Whether an optimizer has stepped since this was last read; None until one has.
        self.stepped: bool | None = None
        self.held = WeakIdKeyDictionary(dict.fromkeys(held))
        self.cut = WeakIdKeyDictionary(dict.fromkeys(cut))
        self.replaced = WeakIdKeyDictionary(dict.fromkeys(replaced))
        self._checked: weakref.WeakKeyDictionary[optim.Optimizer, int] = weakref.WeakKeyDictionary()
        _WATCHED.add(self)

    def before_step(self, optimizer: optim.Optimizer) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if self._checked.get(optimizer) != len(parameters):
            self._check(optimizer, parameters)
            self._checked[optimizer] = len(parameters)
        if any(parameter in self.held for parameter in parameters):
            self.stepped = True

    def _check(self, optimizer: optim.Optimizer, parameters: list[torch.Tensor]) -> None:
        kind = type(optimizer).__name__
        rebuild = "Build it after parallelize, from the returned model's parameters."
        if any(parameter in self.replaced for parameter in parameters):
            raise UserError(
                f"This {kind} has the parameters from before FSDP sharded them, or from the meta device. {rebuild}"
            )
        for group in optimizer.param_groups if self.is_partial and type(optimizer) not in _ELEMENTWISE else ():
            held = [parameter for parameter in group["params"] if parameter in self.held]
            if held and not _works_on_parts(optimizer, group, held, cut=any(each in self.cut for each in held)):
                raise UserError(
                    f"{kind} needs whole matrices or the whole model, and this rank has a part. Use an elementwise "
                    "optimizer such as AdamW, or split on the data axis alone."
                )
        for parameter in filter(self.cut.__contains__, parameters):
            moments = [value for value in optimizer.state.get(parameter, {}).values() if getattr(value, "ndim", 0)]
            if type(optimizer) in _ELEMENTWISE and any(value.shape != parameter.shape for value in moments):
                raise UserError(f"This {kind} has state for the unsplit parameters. {rebuild}")


_WATCHED: weakref.WeakSet[WatchedParameters] = weakref.WeakSet()


@functools.cache
def _install() -> None:
    total_norm = clip_grad._get_total_norm

    def before_step(optimizer: optim.Optimizer, *_: Any) -> None:
        for watched in list(_WATCHED):
            watched.before_step(optimizer)

    @functools.wraps(total_norm)
    def checked_total_norm(tensors: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
        parts = {id(parameter.grad) for watched in _WATCHED if watched.is_partial for parameter in watched.held}
        if not parts.isdisjoint(map(id, tensors)):
            raise UserError(
                "torch would take the norm of one rank's part of the gradients. Call model.clip_grad_norm_(max_norm) "
                "on what parallelize returned; with None it only returns the norm."
            )
        return total_norm(tensors, *args, **kwargs)

    register_optimizer_step_pre_hook(before_step)
    clip_grad._get_total_norm = torch.nn.utils.get_total_norm = checked_total_norm


def _works_on_parts(optimizer: optim.Optimizer, group: dict[str, Any], held: list[torch.Tensor], *, cut: bool) -> bool:
    """Whether a few steps on two small tensors give the same when they are taken apart, and `cut` in two."""
    if isinstance(optimizer, optim.LBFGS):
        return False
    shape = (8, 6) if any(parameter.ndim > 1 for parameter in held) else (8,)
    values = torch.randn(2, 4, *shape, generator=torch.Generator().manual_seed(0)).to(held[0].device)
    # Unequal sizes, so that any norm differs between the parts.
    values[1] *= 10
    values[:, :, :3] *= 3

    def updates(*histories: torch.Tensor) -> list[torch.Tensor]:
        """Each history is a parameter's first value, and then its gradients."""
        parameters = [torch.nn.Parameter(history[0].clone()) for history in histories]
        trial = object.__new__(type(optimizer))
        # A warm-up may have the rate at zero, and a scheduler has wrapped `step`.
        vars(trial).update({name: value for name, value in vars(optimizer).items() if name != "step"})
        vars(trial).update({name: collections.OrderedDict() for name in vars(optimizer) if name.endswith("_hooks")})
        rate = {"lr": 0.01} if group.get("lr") is not None else {}
        trial.param_groups, trial.state = [group | rate | {"params": parameters}], collections.defaultdict(dict)
        for step in range(1, 4):
            for parameter, history in zip(parameters, histories, strict=True):
                parameter.grad = history[step].clone()
            trial.step()
        return [parameter.detach() - history[0] for parameter, history in zip(parameters, histories, strict=True)]

    try:
        together = updates(*values)
        apart = [torch.cat([updates(part)[0] for part in each.split([3, 5] if cut else 8, 1)]) for each in values]
    except Exception as error:
        warnings.warn(
            f"{type(optimizer).__name__} could not be tried on a small tensor ({error}). It is right on a split model "
            "only if it updates each element from that element's gradient alone.",
            stacklevel=2,
        )
        return True
    return all((one - other).norm() <= 1e-3 * one.norm() for one, other in zip(together, apart, strict=True))
