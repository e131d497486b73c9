"""A job's optimizer and learning rates. The reference builds its own optimizer from the same class and arguments."""

import collections
import functools
import inspect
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
    defaults = {"lr": config.task.lr} | ({"weight_decay": config.task.weight_decay} if decays else {})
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
    # One fused call cannot mix meshes, or DTensors with plain tensors, so each kind has its own group.
    by_mesh, trained = collections.defaultdict(list), [each for each in parameters if each.requires_grad]
    apart = dict.fromkeys(each for each in own if each.requires_grad and shard_over is not None)
    for parameter in trained:
        if parameter not in apart or len(apart) == len(trained):
            by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    # A stage may have nothing to train.
    groups = [{"params": group} for group in by_mesh.values() or [[]]]
    if kind is torch.optim.AdamW and "foreach" not in settings:
        settings = {"fused": True} | settings
    if shard_over is None or len(apart) == len(trained):
        return kind(groups, **settings)
    optimizer = ZeroRedundancyOptimizer(groups, kind, shard_over, **settings)
    # The rank's own parameters go into copies of the groups, since ZeRO broadcasts all that is in the originals.
    for holder in (optimizer, optimizer.optim) if apart else ():
        holder.param_groups[0] = holder.param_groups[0] | {"params": [*holder.param_groups[0]["params"], *apart]}
    return optimizer


def local_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer whose state this rank holds."""
    return optimizer.optim if isinstance(optimizer, ZeroRedundancyOptimizer) else optimizer
