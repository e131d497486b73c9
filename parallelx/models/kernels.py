"""Which of a model's fast kernels can run where, and what takes their place elsewhere.

Only kernels that are known to compute the model's own function are replaced. An attention function that a user has
registered may compute anything, so it stays. `check` loads this beside any transformers, or none.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from parallelx.models.structure import AUTOCAST_EXPERTS
from parallelx.utils.gpu import is_gpu
from parallelx.utils.trees import tensors

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_TORCH_EXPERTS = (None, "auto", "grouped_mm", "batched_mm", "eager", AUTOCAST_EXPERTS)


@dataclass(frozen=True)
class Target:
    """Where a model is to run. `dtype` is that of its matmuls, so under autocast not that of its weights."""

    device_type: str = "cpu"
    dtype: torch.dtype = torch.float32
    trains: bool = True

    @property
    def runs_fused_kernels(self) -> bool:
        return is_gpu(self.device_type) and self.dtype.itemsize == 2

    def runs_attention(self, name: str | None) -> bool:
        name = (name or "").rpartition("|")[2]
        if name == "flex_attention":
            return self.dtype != torch.float64 and (is_gpu(self.device_type) or not self.trains)
        # A kernel from the hub is named by its repository.
        is_fused = "/" in name or ("flash" in name and _is_transformers_own(name))
        return self.runs_fused_kernels or not is_fused

    def runs_experts(self, name: str | None) -> bool:
        if self.dtype == torch.float64:
            # The grouped matmul has no float64 kernel.
            return name == "eager"
        return self.runs_fused_kernels or name in _TORCH_EXPERTS


def _is_transformers_own(attention: str) -> bool:
    """A new interface lists only those. Versions that have none let no user register any."""
    interface = getattr(sys.modules["transformers"], "AttentionInterface", None)
    return interface is None or attention in interface()


def kernel_options(config: PreTrainedConfig, target: Target) -> dict[str, Any]:
    """Arguments of `from_pretrained` that choose other kernels where the config's cannot run."""
    configs = list(nested_configs(config))
    options: dict[str, Any] = {}
    if not all(target.runs_attention(each._attn_implementation) for each in configs):
        # None leaves the choice to transformers.
        options["attn_implementation"] = "eager" if any(map(_caps_scores, configs)) else None
    if not all(target.runs_experts(each._experts_implementation) for each in configs):
        options["experts_implementation"] = "eager"
    return options


def replace_kernels(model: nn.Module, target: Target) -> list[str]:
    """Switch a model that is built already to kernels that can run. Returns the special ones that it gave up."""
    modules: list[Any] = list(model.modules())
    held = (module.config for module in modules if _is_config(getattr(module, "config", None)))
    configs = list({id(config): config for config in held}.values())
    replaced = _special_kernels(configs, target)
    if fused := [config for config in configs if not target.runs_attention(config._attn_implementation)]:
        models = [module for module in modules if hasattr(type(module), "_supports_sdpa")]
        has_sdpa = all(each._supports_sdpa for each in models) and not any(map(_caps_scores, configs))
        # Older models have a subclass for the kernel, whose base class is the eager attention.
        subclassed = [module for module in modules if _is_flash_subclass(type(module))]
        for module in subclassed:
            module.__class__ = type(module).__mro__[1]
        for config in fused:
            config._attn_implementation_internal = "sdpa" if has_sdpa and not subclassed else "eager"
    for config in configs:
        if not target.runs_experts(_experts_kernel(config)):
            config._experts_implementation_internal = "eager"
    if not target.runs_fused_kernels:
        # What `use_kernels=True` has put in the place of a layer, or of a function that the layer calls.
        for module in modules:
            for layer in (module, *vars(module).get("_kernel_funcs", {}).values()):
                if vars(layer).pop("_kernel_repo", None) is not None:
                    del layer.forward
                    replaced.append(f"the hub's {layer.kernel_layer_name}")
    limit_package_kernels(model)
    return list(dict.fromkeys(replaced))


def kernel_notes(config: PreTrainedConfig, target: Target) -> list[str]:
    """For a job's result: where the kernels that the config asks for did not run."""
    configs = list(nested_configs(config))
    unused = _special_kernels(configs, target)
    used = [name for name in _special_kernels(configs, Target(dtype=torch.float64)) if name not in unused]
    place = f"on {target.device_type} in {str(target.dtype).removeprefix('torch.')}"
    return [f"{name} cannot do this job {place}, so torch's own operators took its place." for name in unused] + [
        f"The ranks ran {name}. In planning, and in any comparison whose device or dtype it does not support, "
        "torch's own operators took its place."
        for name in used
    ]


def limit_package_kernels(model: nn.Module) -> None:
    """Keep the kernels of packages such as mamba_ssm and fla from being called on the CPU or in float64.

    transformers calls them whenever they are installed. This changes its module, but only for calls that would fail.
    """
    for name in {type(module).__module__ for module in model.modules()}:
        if name not in sys.modules or name.startswith("torch."):
            continue
        namespace = vars(sys.modules[name])
        for key, function in list(namespace.items()):
            if (both := _implementations(function)) and both[0] is not both[1]:
                namespace[key] = _limited(function, both[0])


def has_no_kernel(function: object) -> bool:
    """Whether this is a function that transformers would take from a package, and that package is not installed."""
    both = _implementations(function)
    return both is not None and both[0] is both[1]


def _implementations(function: object) -> tuple[Callable, Callable] | None:
    """For a function that transformers may take from a package: its own version, and the one that it calls."""
    if isinstance(function, nn.Module) and hasattr(function, "kernel_layer_name"):
        # The `kernels` library wraps it in a module.
        function = _closure(type(function).forward).get("func")
    cells = _closure(function)
    return (cells["torch_function"], cells["implementation"]) if "torch_function" in cells else None


def _closure(function: object) -> dict[str, Any]:
    if not inspect.isfunction(function) or not {"func", "torch_function"} & set(function.__code__.co_freevars):
        return {}
    return inspect.getclosurevars(function).nonlocals  # type: ignore[return-value]


def _limited(fused: Callable, plain: Callable) -> Callable:
    @functools.wraps(plain)
    def choose(*args: Any, **kwargs: Any) -> Any:
        first = tensors((args, kwargs))[0]
        return (fused if is_gpu(first.device) and first.dtype != torch.float64 else plain)(*args, **kwargs)

    return choose


def _special_kernels(configs: list[PreTrainedConfig], target: Target) -> list[str]:
    """The kernels that cannot run on `target`, leaving out the defaults that nobody asked for."""
    attention = [each._attn_implementation for each in configs]
    experts = [_experts_kernel(each) for each in configs]
    names: list[Any] = [name for name in attention if not target.runs_attention(name)]
    names += [name for name in experts if name not in _TORCH_EXPERTS and not target.runs_experts(name)]
    return list(dict.fromkeys(names))


def _is_config(value: object) -> bool:
    return hasattr(type(value), "_attn_implementation")


def _experts_kernel(config: PreTrainedConfig) -> str | None:
    """Before transformers 5 there was only the eager one."""
    return getattr(config, "_experts_implementation", "eager")


def nested_configs(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for key in config.sub_configs:
        if _is_config(inner := getattr(config, key, None)):
            yield from nested_configs(inner)


def _caps_scores(config: PreTrainedConfig) -> bool:
    """Whether the model caps attention scores. sdpa cannot, and some versions of transformers then drop the cap."""
    return bool(getattr(config, "attn_logit_softcapping", None))


def _is_flash_subclass(kind: type) -> bool:
    return "FlashAttention" in kind.__name__ and "Attention" in kind.__mro__[1].__name__
