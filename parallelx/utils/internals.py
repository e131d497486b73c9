"""The private names of torch, transformers and peft whose change would go unnoticed, each with a test.

A private function that is gone raises when it is called. But a name that is only assigned, or read with a default, or
that keeps its spelling and changes its meaning, would give a wrong result. `prove` tries those before the first use.
"""

import functools
import tempfile
from collections.abc import Callable
from importlib import metadata
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from parallelx.errors import Unsupported
from parallelx.utils.scopes import binding

# Where a transformers model keeps a `loss_function` that the user has put in.
LOSS_FUNCTION = "_loss_function"
# Where peft's layers keep which adapters run, and how strongly.
ADAPTER_STATE = ("active_adapter", "_active_adapter", "_disable_adapters", "scaling")


def in_backward() -> bool:
    """Whether autograd is running this code, as when a checkpointed block is recomputed."""
    return torch._C._current_graph_task_id() != -1


def in_autograd_function() -> bool:
    """Whether this code runs inside the `forward` of an `autograd.Function`."""
    return not torch._C._is_fwd_grad_enabled()


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the backward that is running has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def collected_outputs() -> dict[str, Any]:
    """What transformers' hooks have collected so far, during a forward."""
    return _collector().get() or {}


def is_stored_lora_config(config: Any) -> bool:
    """Whether a LoraConfig was read from a file, of which peft keeps no record.

    A field that nobody sets then holds a copy of its default text, and not the default itself.
    """
    return config.megatron_core is not type(config).megatron_core


def changed(library: str, name: str) -> Unsupported:
    """The refusal for a private name that no longer does what parallelx needs."""
    return Unsupported(
        f"parallelx relies on {library}'s `{name}`, which {library} {metadata.version(library)} has changed. "
        f"Install a version that parallelx was tested with (`pip check` names them), or upgrade parallelx."
    )


@functools.cache
def prove(library: str) -> None:
    """Raise Unsupported unless each of the library's private names passes its test."""
    for name, test in _TESTS[library].items():
        try:
            with torch.inference_mode(False), torch.enable_grad():
                holds = test()
        except (AttributeError, ImportError, TypeError) as error:
            raise changed(library, name) from error
        if not holds:
            raise changed(library, name)


@functools.cache
def _collector() -> Any:
    from transformers.utils.output_capturing import _active_collector

    return _active_collector


def _leaf() -> torch.Tensor:
    return torch.ones((), device="cpu", requires_grad=True)


def _knows_the_backward() -> bool:
    seen, leaf = [in_backward()], _leaf()
    leaf.register_hook(lambda _: seen.append(in_backward()))
    (leaf * 2).backward()
    return seen == [False, True]


def _calls_back_after_the_backward() -> bool:
    seen, leaf = [], _leaf()
    leaf.register_hook(lambda _: after_backward(lambda: seen.append(leaf.grad is not None)))
    (leaf * 2).backward()
    return seen == [True]


def _knows_autograd_functions() -> bool:
    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(_: Any) -> bool:
            return in_autograd_function()

    with torch.no_grad():
        return Probe.apply() and not in_autograd_function()


def _lists_a_tensors_hooks() -> bool:
    leaf: Any = _leaf()
    leaf.register_hook(print)
    return list(leaf._backward_hooks.values()) == [print]


def _lists_a_modules_hooks() -> bool:
    module = nn.Identity()
    module.register_forward_hook(print)
    module.register_forward_pre_hook(print)
    module.register_full_backward_hook(print)
    module.register_full_backward_pre_hook(print)
    return all([module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks])


def _calls_an_instances_call_impl() -> bool:
    module = nn.Identity()
    vars(module)["_call_impl"] = lambda _: "replaced"
    return module(None) == "replaced"


def _keeps_the_loss_function() -> bool:
    from transformers import PreTrainedModel

    PreTrainedModel.loss_function.fset(model := SimpleNamespace(), print)
    return vars(model) == {LOSS_FUNCTION: print} and PreTrainedModel.loss_function.fget(model) is print


def _collects_outputs() -> bool:
    from transformers.utils.output_capturing import install_output_capuring_hook

    install_output_capuring_hook(module := nn.Identity(), "values", 0)
    with binding(_collector(), {"values": []}):
        module(_leaf())
        return len(collected_outputs()["values"]) == 1


def _keeps_the_kernel(name: str) -> bool:
    from transformers import PreTrainedConfig

    setattr(config := PreTrainedConfig(), f"{name}_internal", "chosen")
    return getattr(config, name) == "chosen"


def _marks_loaded_adapters() -> bool:
    from transformers import PreTrainedModel

    return PreTrainedModel._hf_peft_config_loaded is False


def _keeps_the_adapter_state() -> bool:
    import peft

    config = peft.LoraConfig(target_modules=["0"])
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        layer: Any = peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(1, 1))).get_submodule("0")
    before = {key: value for key, value in vars(layer).items() if key in ADAPTER_STATE}
    layer.set_adapter([])
    layer.enable_adapters(False)
    vars(layer).update(before)
    return "scaling" in before and layer.active_adapters == ["default"] and not layer.disable_adapters


def _knows_a_stored_config() -> bool:
    import peft

    with tempfile.TemporaryDirectory() as folder:
        (new := peft.LoraConfig()).save_pretrained(folder)
        return is_stored_lora_config(peft.PeftConfig.from_pretrained(folder)) and not is_stored_lora_config(new)


_TESTS: dict[str, dict[str, Callable[[], bool]]] = {
    "torch": {
        "_current_graph_task_id": _knows_the_backward,
        "_execution_engine.queue_callback": _calls_back_after_the_backward,
        "_is_fwd_grad_enabled": _knows_autograd_functions,
        "Tensor._backward_hooks": _lists_a_tensors_hooks,
        "Module._forward_hooks": _lists_a_modules_hooks,
        "Module._call_impl": _calls_an_instances_call_impl,
    },
    "transformers": {
        LOSS_FUNCTION: _keeps_the_loss_function,
        "_active_collector": _collects_outputs,
        "_attn_implementation_internal": functools.partial(_keeps_the_kernel, "_attn_implementation"),
        "_experts_implementation_internal": functools.partial(_keeps_the_kernel, "_experts_implementation"),
        "_hf_peft_config_loaded": _marks_loaded_adapters,
    },
    "peft": {"_active_adapter": _keeps_the_adapter_state, "LoraConfig.megatron_core": _knows_a_stored_config},
}
