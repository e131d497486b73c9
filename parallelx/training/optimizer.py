"""A job's optimizer and learning rates. The reference builds its own optimizer from the same class and arguments."""

import collections
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from torch.distributed.optim import ZeroRedundancyOptimizer
from transformers.optimization import get_scheduler

from parallelx.config.schema import Config, TaskConfig
from parallelx.errors import ConfigError, first_line
from parallelx.training.elementwise import is_per_parameter

# How often a job's optimizer has updated each parameter: a witness for the step counts in its state.
UPDATE_COUNTS: weakref.WeakKeyDictionary[torch.optim.Optimizer, collections.Counter[torch.Tensor]] = (
    weakref.WeakKeyDictionary()
)


def configured_optimizer(config: Config) -> functools.partial:
    """The `optimizer` group as a class and its arguments. `task.lr` and `task.weight_decay` are their defaults."""
    try:
        optimizer = instantiate(config.optimizer.model_dump(exclude={"name"}), _partial_=True, _convert_="all")
    except InstantiationException as error:
        fix = "Give a dotted path that can be imported from the working folder or PYTHONPATH."
        cause = first_line(error.__cause__ or error)
        raise ConfigError([f"optimizer._target_={config.optimizer.target} cannot be used ({cause}). {fix}"]) from error
    accepted = inspect.signature(optimizer.func).parameters.values()
    decays = any(each.name == "weight_decay" or each.kind is each.VAR_KEYWORD for each in accepted)
    defaults = {"lr": config.task.lr}
    if decays:
        defaults["weight_decay"] = config.task.weight_decay
    return functools.partial(optimizer.func, **defaults | optimizer.keywords)


def learning_rates(task: TaskConfig, peak: float, total_steps: int) -> Callable[[int], float]:
    """The rate of each step, counted from 1, by transformers' schedule. A warm-up's first is 0, as in `Trainer`."""
    name = "constant_with_warmup" if task.lr_schedule == "constant" else task.lr_schedule
    schedule = get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), task.warmup_steps, total_steps)
    return lambda step: peak * schedule.lr_lambdas[0](step - 1)


def build_optimizer(
    parameters: Iterable[torch.Tensor],
    settings: dict[str, Any],
    *,
    kind: Any = torch.optim.AdamW,
    shard_over: dist.ProcessGroup | None = None,
    own: Iterable[torch.Tensor] = (),
) -> torch.optim.Optimizer:
    """An optimizer for the parameters that train. AdamW is fused unless the settings say otherwise.

    With `shard_over`, each of those ranks keeps a part of the state, which is ZeRO 1. It keeps all the state of its
    `own` parameters, such as experts, which the other ranks do not have.
    """
    trained = [each for each in parameters if each.requires_grad]
    apart = dict.fromkeys(each for each in own if each.requires_grad)
    if shard_over is None or len(apart) == len(trained):
        shard_over, apart = None, {}
    # One fused call cannot mix meshes, or DTensors with plain tensors, so each kind has its own group.
    by_mesh = collections.defaultdict(list)
    for parameter in trained:
        if parameter not in apart:
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    # A stage may have nothing to train.
    groups = [{"params": group} for group in by_mesh.values() or [[]]]
    if kind is torch.optim.AdamW and "foreach" not in settings:
        settings = {"fused": True} | settings
    if shard_over is None:
        optimizer = kind(groups, **settings)
    else:
        optimizer = ZeroRedundancyOptimizer(groups, kind, shard_over, **settings)
    if apart:
        # The rank's own parameters go into copies of the groups, since ZeRO broadcasts all that is in the originals.
        for holder in (optimizer, optimizer.optim):
            holder.param_groups[0] = holder.param_groups[0] | {"params": [*holder.param_groups[0]["params"], *apart]}
    if is_per_parameter(kind):
        UPDATE_COUNTS[local_optimizer(optimizer)] = collections.Counter()
        local_optimizer(optimizer).register_step_pre_hook(_count_updates)
    return optimizer


def _count_updates(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        UPDATE_COUNTS[optimizer].update(each for each in group["params"] if each.grad is not None)


def local_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer whose state this rank holds."""
    return optimizer.optim if isinstance(optimizer, ZeroRedundancyOptimizer) else optimizer
