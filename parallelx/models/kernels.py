"""Which of a model's fast kernels can run where, and what takes their place elsewhere.

Only kernels that are known to compute the model's own function are replaced. An attention function that a user has
registered may compute anything, so it stays.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from parallelx.models.autocast_experts import autocast_experts_forward
from parallelx.models.structure import AUTOCAST_EXPERTS, GROUPED_EXPERTS
from parallelx.utils.gpu import is_gpu
from parallelx.utils.trees import tensors

_TORCH_EXPERTS = (None, "auto", "grouped_mm", "batched_mm", "eager", AUTOCAST_EXPERTS)

ALL_EXPERTS_FUNCTIONS.register(AUTOCAST_EXPERTS, autocast_experts_forward)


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
        is_fused = "/" in name or ("flash" in name and name in AttentionInterface())
        return self.runs_fused_kernels or not is_fused

    def runs_experts(self, name: str | None) -> bool:
        if self.dtype == torch.float64:
            # The grouped matmul has no float64 kernel.
            return name == "eager"
        return self.runs_fused_kernels or name in _TORCH_EXPERTS


def kernel_options(config: PreTrainedConfig, target: Target) -> dict[str, Any]:
    """Arguments of `from_pretrained` that choose other kernels where the config's cannot run."""
    configs = list(_nested(config))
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
    held = (module.config for module in modules if isinstance(getattr(module, "config", None), PreTrainedConfig))
    configs = list({id(config): config for config in held}.values())
    replaced = _special_kernels(configs, target)
    if fused := [config for config in configs if not target.runs_attention(config._attn_implementation)]:
        models = [module for module in modules if isinstance(module, PreTrainedModel)]
        has_sdpa = all(each._supports_sdpa for each in models) and not any(map(_caps_scores, configs))
        # Older models have a subclass for the kernel, whose base class is the eager attention.
        subclassed = [module for module in modules if _is_flash_subclass(type(module))]
        for module in subclassed:
            module.__class__ = type(module).__mro__[1]
        for config in fused:
            config._attn_implementation_internal = "sdpa" if has_sdpa and not subclassed else "eager"
    for config in configs:
        if not target.runs_experts(config._experts_implementation):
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


def let_experts_autocast(model: nn.Module, asked: PreTrainedConfig, target: Target) -> None:
    """For mixed precision, replace the experts' default kernel, which ignores autocast. `asked` is the job's config."""
    is_default = all(each._experts_implementation is None for each in _nested(asked))
    if not (is_default and target.trains and target.dtype.itemsize == 2):
        return
    for module in model.modules():
        config = getattr(module, "config", None)
        if isinstance(config, PreTrainedConfig) and config._experts_implementation in GROUPED_EXPERTS:
            config._experts_implementation_internal = AUTOCAST_EXPERTS


def kernel_notes(config: PreTrainedConfig, target: Target) -> list[str]:
    """For a job's result: where the kernels that the config asks for did not run."""
    configs = list(_nested(config))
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
    experts = [each._experts_implementation for each in configs]
    names = [name for name in attention if not target.runs_attention(name)]
    names += [name for name in experts if name not in _TORCH_EXPERTS and not target.runs_experts(name)]
    return list(dict.fromkeys(names))


def _nested(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for key in config.sub_configs:
        if isinstance(inner := getattr(config, key, None), PreTrainedConfig):
            yield from _nested(inner)


def _caps_scores(config: PreTrainedConfig) -> bool:
    """Whether the model caps attention scores. sdpa cannot, and some versions of transformers then drop the cap."""
    return bool(getattr(config, "attn_logit_softcapping", None))


def _is_flash_subclass(kind: type) -> bool:
    return "FlashAttention" in kind.__name__ and "Attention" in kind.__mro__[1].__name__


def fuse_activations(model: nn.Module) -> None:
    """Run GPT-2's GELU as one operator, which keeps one tensor for the backward instead of four."""
    for module in model.modules():
        if type(module) is NewGELUActivation and "forward" not in vars(module):
            module.forward = _tanh_gelu


def _tanh_gelu(input: torch.Tensor, unpatched: Any = NewGELUActivation.forward) -> torch.Tensor:
    if NewGELUActivation.forward is not unpatched:
        return NewGELUActivation()(input)
    return nn.functional.gelu(input, approximate="tanh")
