"""A job's optimizer and learning rates. The reference builds its own optimizer from the same class and arguments."""

import collections
import contextlib
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from torch import optim

from parallelx.config.schema import Config, Layout, TaskConfig
from parallelx.errors import ConfigError, Refused, Unsupported, first_line, import_extra
from parallelx.utils.optimizers import ELEMENTWISE, is_per_parameter, is_quantised

# These take half a second to import, so they are imported where they are used, and preloaded for a job that trains.
SLOW_MODULES = ["torch.distributed.optim", "transformers.optimization"]

# Quantised optimizers keep full precision for tensors of under 4,096 elements, so a smaller trial would pass them.
_TRIAL_SHAPE = (192, 128)


def check_optimizer(make: functools.partial, layout: Layout, model: torch.nn.Module) -> None:
    """Refuse an optimizer that cannot step the model's parameters, or that would do so wrongly under `layout`."""
    name = getattr(make.func, "__name__", "The optimizer")
    if ("lr", None) in make.keywords.items():
        raise ConfigError(
            [f"A fine-tuning run sets the learning rate, so {name} cannot choose its own. Set task.lr instead."]
        )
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


# How often a job's optimizer has updated each parameter: a witness for the step counts in its state.
UPDATE_COUNTS: weakref.WeakKeyDictionary[torch.optim.Optimizer, collections.Counter[torch.Tensor]] = (
    weakref.WeakKeyDictionary()
)


def configured_optimizer(config: Config) -> functools.partial:
    """The `optimizer` group as a class and its arguments. `task.lr` and `task.weight_decay` are their defaults."""
    if config.optimizer.target.startswith("bitsandbytes."):
        import_extra("bitsandbytes", "quantization", "An 8-bit optimizer")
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
    from transformers.optimization import get_scheduler

    name = "constant_with_warmup" if task.lr_schedule == "constant" else task.lr_schedule
    warmup = task.warmup_steps or math.ceil(task.warmup_ratio * total_steps)
    schedule = get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), warmup, total_steps)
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
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(groups, kind, shard_over, **settings)
    if apart:
        # The rank's own parameters go into copies of the groups, since ZeRO broadcasts all that is in the originals.
        for holder in (optimizer, optimizer.optim):
            holder.param_groups[0] = holder.param_groups[0] | {"params": [*holder.param_groups[0]["params"], *apart]}
    if is_per_parameter(kind):
        UPDATE_COUNTS[local_optimizer(optimizer)] = collections.Counter()
        local_optimizer(optimizer).register_step_pre_hook(_count_updates)
    return optimizer


def constructor_arguments(optimizer: torch.optim.Optimizer) -> set[str]:
    constructors = [kind.__init__ for kind in type(optimizer).__mro__]  # type: ignore[misc]
    return {name for constructor in constructors for name in inspect.signature(constructor).parameters}


def _count_updates(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        UPDATE_COUNTS[optimizer].update(each for each in group["params"] if each.grad is not None)


def local_optimizer(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer whose state this rank holds."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return optimizer.optim if isinstance(optimizer, ZeroRedundancyOptimizer) else optimizer


# Low enough that a sound model does not overflow, so that no run skips a step that another takes.
INITIAL_LOSS_SCALE = 1024.0
_STEPS_BEFORE_GROWTH = 2000


@dataclass
class LossScaler:
    """torch's GradScaler, driven by the global gradient norm. torch's own cannot see another rank's overflow."""

    is_enabled: bool
    scale: float
    steps_at_scale: int = 0

    @classmethod
    def for_autocast(cls, dtype: torch.dtype | None) -> "LossScaler":
        return cls(True, INITIAL_LOSS_SCALE) if dtype == torch.float16 else cls(False, 1.0)

    def update(self, gradient_norm: float) -> bool:
        """Adjust the scale after a backward. Returns whether the optimizer should take the step."""
        if not self.is_enabled:
            return True
        is_finite = math.isfinite(gradient_norm)
        self.steps_at_scale = (self.steps_at_scale + 1) % _STEPS_BEFORE_GROWTH if is_finite else 0
        if self.steps_at_scale == 0:
            self.scale *= 2.0 if is_finite else 0.5
        return is_finite

    def state_dict(self) -> dict[str, float]:
        return {"loss_scale": self.scale, "steps_at_scale": self.steps_at_scale}

    def load_state_dict(self, state: dict[str, float]) -> None:
        """A run that did not scale its loss leaves this one at its start."""
        if self.is_enabled and state["loss_scale"] != 1:
            self.scale, self.steps_at_scale = state["loss_scale"], int(state["steps_at_scale"])
