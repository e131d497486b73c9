"""The hooks on the outermost call of any module, on the backward, and on the engines that wrap a model."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from parallelx.check.watch.imports import after_import, wrap
from parallelx.check.watch.process import Process

Original = Callable[..., Any]
_DDP = "torch.nn.parallel.distributed:DistributedDataParallel"
_WRAPPERS = (
    _DDP,
    "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup",
    "deepspeed.runtime.engine:DeepSpeedEngine",
    "parallelx.parallel.model:ParallelModel",
)
# These run copies of the model, or steps that leave no trace.
_UNWATCHED = ("parallelx.api.model:GuardedModel.verify", "parallelx.api.guards.divisibility:Divisibility.of")
_AVERAGERS = (
    "torch.distributed.algorithms.model_averaging.averagers:ModelAverager",
    "accelerate.local_sgd:LocalSGD",
)
_LOSSY_HOOKS = ("powerSGD_hook", "quantization_hooks")


class CallHooks:
    def __init__(self, process: Process) -> None:
        self._process = process
        self._own_call: Any = None
        self._hooks: list[Callable] = []
        # What runs outside any compiled graph. torch's compiler takes long to import, so it is asked only once it is.
        self._outermost: Any = CallHooks._call
        self._begin, self._end = self._begin_call, self._end_call

    def install(self) -> None:
        after_import("torch.nn.modules.module", lambda module: self._watch_modules(module.Module))
        after_import("torch._dynamo.utils:unpatched_nn_module_call", self._show_to_compiler)
        after_import("torch.autograd.function", lambda module: self._watch_functions(module.Function))
        after_import("torch._dynamo", self._hide_from_compiler)
        wrap("torch:compile", self._compile)
        wrap("torch.autograd:backward", self._backward)
        wrap(f"{_DDP}.register_comm_hook", self._register_communication)
        wrap("parallelx.api.parallelize:parallelize", self._parallelize)
        for path in _WRAPPERS:
            wrap(f"{path}.__init__", self._remember)
        for path in _AVERAGERS:
            wrap(f"{path}.__init__", self._note_averager)
        for path in _UNWATCHED:
            wrap(path, self._unwatched)

    def _watch_modules(self, kind: Any) -> None:
        process, own_call = self._process, kind.__call__
        self._own_call = own_call

        def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            return own_call(module, *args, **kwargs) if process.depth else self._outermost(self, module, args, kwargs)

        kind.__call__ = __call__
        self._hooks.append(__call__)

    def _show_to_compiler(self, module: Any) -> None:
        """The compiler would take our `__call__` for torch's, and go straight to a module's `forward`."""
        assert module.unpatched_nn_module_call
        module.unpatched_nn_module_call = self._own_call

    def _hide_from_compiler(self, compiler: Any) -> None:
        # These may still be traced as a part of the code that calls them.
        for hook in (*self._hooks, _is_under_compiler):
            compiler.eval_frame.skip_code(hook.__code__)
        self._outermost = compiler.disable(CallHooks._call, recursive=False)
        self._begin, self._end = map(compiler.disable, (self._begin_call, self._end_call))

    def _compile(self, original: Original, model: Any = None, **options: Any) -> Any:
        """Let a compiled function's graph break at the call of a model in it, which is watched from outside."""
        if not hasattr(model, "_modules") and not hasattr(getattr(model, "__self__", None), "_modules"):
            options.pop("fullgraph", None)
        return original(model, **options)

    def _call(self, module: Any, args: tuple, kwargs: dict) -> Any:
        is_entered, opened = self._begin(module, args, kwargs, _is_under_compiler())
        self._process.depth += is_entered
        output = None
        try:
            output = self._own_call(module, *args, **kwargs)
        finally:
            self._process.depth -= is_entered
            output = self._end(opened, output) if opened else output
        return output

    def _begin_call(self, module: Any, args: tuple, kwargs: dict, is_compiled: bool) -> tuple[bool, Any]:
        """Whether the calls inside this one are to go unwatched; and this one's record, if it is watched."""
        import torch

        process = self._process
        # Activation checkpointing calls a module again during the backward.
        if process.is_paused or torch._C._current_graph_task_id() != -1:
            return False, None
        if not torch.is_grad_enabled():
            process.note_untrained(module)
            return True, None
        has_parameters = any(True for _ in module.parameters())
        if process.skipping.is_on:
            with process.reporting():
                process.skipping.note_call(module, args, kwargs)
            return True, None
        if not has_parameters and not process.wrappers:
            return False, None
        with process.reporting():
            from parallelx.check.watch import owners

            # A compiled model is watched from outside its compiled call, so that the graph is not broken.
            called = module._orig_mod if "_orig_mod" in module._modules else module
            if owners.passes_on(called, [*args, *kwargs.values()]):
                return False, None
            if not owners.may_train(called, list(process.wrappers.values())):
                process.note_untrained(called)
                return has_parameters, None
        with process.recording() as watcher:
            opened = watcher.begin_call(called, args, kwargs, is_compiled=is_compiled or called is not module)
        return opened is not None, opened

    def _end_call(self, opened: Any, output: Any) -> Any:
        with self._process.recording():
            return opened.end(output)

    def _watch_functions(self, kind: Any) -> None:
        own = next(vars(base)["apply"] for base in kind.__mro__ if "apply" in vars(base))

        def apply(function: type, *args: Any, **kwargs: Any) -> Any:
            bound, watcher = own.__get__(None, function), self._process.watcher
            if kwargs or watcher is None or watcher.slopes is None or _is_under_compiler():
                return bound(*args, **kwargs)
            return watcher.slopes.applying(function, bound, args)

        kind.apply = classmethod(apply)
        self._hooks.append(apply)

    def _backward(self, original: Original, tensors: Any, *args: Any, **kwargs: Any) -> None:
        process = self._process
        if process.is_paused:
            if process.watcher and process.watcher.is_in_backward:
                process.watcher.note_nested_backward()
            return original(tensors, *args, **kwargs)
        if process.watcher is None:
            process.has_run_backward = True
            return original(tensors, *args, **kwargs)
        with process.recording() as watcher:
            watcher.begin_backward(list(tensors) if isinstance(tensors, list | tuple) else [tensors])
        try:
            return self._unwatched(original, tensors, *args, **kwargs)
        finally:
            watcher.is_in_backward = False

    def _register_communication(self, original: Original, model: Any, state: Any, hook: Any) -> None:
        """Note the dtype in which one of DDP's communication hooks sends the gradients."""
        from torch.utils._python_dispatch import TorchDispatchMode
        from torch.utils._pytree import tree_leaves

        found = self._process.communication
        if getattr(hook, "__module__", "").endswith(_LOSSY_HOOKS):
            found["lossy_hook"] = hook.__name__

        class Sent(TorchDispatchMode):
            def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
                for dtype in (each.dtype for each in tree_leaves(args) if hasattr(each, "dtype")):
                    if "c10d" in func.namespace and dtype.is_floating_point and dtype.itemsize == 2:
                        found["hook_dtype"] = dtype
                return func(*args, **kwargs or {})

        @functools.wraps(hook)
        def watched(*args: Any) -> Any:
            with Sent():
                return hook(*args)

        original(model, state, watched)

    def _parallelize(self, original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
        from parallelx.check.watch.model import send_unsplit

        with self._process.reporting():
            self._process.unsplit[id(model)] = send_unsplit(model)
        return self._unwatched(original, model, *args, **kwargs)

    def _remember(self, original: Original, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        self._unwatched(original, wrapper, *args, **kwargs)
        self._process.wrappers[id(wrapper)] = wrapper

    def _note_averager(self, original: Original, *args: Any, **kwargs: Any) -> None:
        self._process.has_model_averager = True
        original(*args, **kwargs)

    def _unwatched(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        with self._process.paused():
            return original(*args, **kwargs)


def _is_under_compiler() -> bool:
    # torch 2.6 has a function that only asks, which frees the callback.
    set_callback = sys.modules["torch"]._C._dynamo.eval_frame.set_eval_frame
    set_callback(callback := set_callback(None))
    return bool(callback)
