"""The hooks that tell the watcher what a script does: forward, backward, clip, step."""

import functools
import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from parallelx.check.folder import End, RecordFolder
from parallelx.check.watch import guards
from parallelx.check.watch.imports import after_import, expect_mention, when_missing, wrap
from parallelx.check.watch.process import Process

Original = Callable[..., Any]
_WRAPPERS = (
    "torch.nn.parallel.distributed:DistributedDataParallel",
    "torch.distributed.fsdp.fully_sharded_data_parallel:FullyShardedDataParallel",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup",
    "deepspeed.runtime.engine:DeepSpeedEngine",
    "parallelx.parallel.model:ParallelModel",
)
# These run copies of the model, or steps that leave no trace.
_UNWATCHED = (
    "parallelx.api.parallelize:parallelize",
    "parallelx.api.model:GuardedModel.verify",
    "parallelx.api.guards.divisibility:Divisibility.of",
)
# Attributes that a library puts only on some objects, and that the watcher therefore reads with a default.
_MARKS = (
    "torch.nn.modules.module:_is_replica",
    "torch.optim.optimizer:hooked",
    "torch.amp.grad_scaler:grad_scale",
    "torch.amp.grad_scaler:found_inf",
    "torch._dynamo.eval_frame:_torchdynamo_orig_callable",
    "torch._dynamo.eval_frame:_orig_mod",
    "torch.distributed.fsdp._common_utils:_fsdp_flattened",
    "torch.distributed.fsdp.fully_sharded_data_parallel:fsdp_modules",
    "torch.distributed.tensor.experimental._context_parallel._attention:_replaced_functions",
    "transformers.modeling_utils:all_tied_weights_keys",
    "transformers.modeling_utils:_loss_function",
    "transformers.modeling_utils:loss_type",
    "transformers.quantizers.base:is_quantized",
    "deepspeed.runtime.zero.partition_parameters:ds_id",
    "deepspeed.runtime.zero.partition_parameters:ds_tensor",
    "deepspeed.runtime.zero.stage_1_and_2:torch_autocast_gradscaler",
    "deepspeed.runtime.zero.stage_1_and_2:cur_scale",
    "deepspeed.runtime.zero.stage3:torch_autocast_gradscaler",
    "deepspeed.runtime.zero.stage3:cur_scale",
    "deepspeed.runtime.fp16.loss_scaler:cur_scale",
    "deepspeed.runtime.fp16.fused_optimizer:loss_scale_config",
    "deepspeed.runtime.fp16.unfused_optimizer:loss_scale_config",
)
_UNGUARDED = (
    "The command starts Python on {} in a way that the check's file guard cannot follow, as ssh and srun do. Run a "
    "check on each machine, around that machine's launcher; or pass --unguarded-files."
)


def install(folder: str) -> None:
    process = Process(RecordFolder(Path(folder)))
    if process.own.is_over:
        # This is the replay.
        return
    process.own.mark_process()
    if process.own.settings.guards_files and not process.own.guards_this_process:
        process.halt(End(_UNGUARDED.format(os.uname().nodename), "unsupported"))
    when_missing(lambda reason: process.halt(End(reason, "unsupported")))
    for path in _MARKS:
        expect_mention(path)
    os.register_at_fork(after_in_child=process.forked)
    _Calls(process).install()
    _Steps(process).install()
    guards.install(process)


class _Calls:
    """Hooks on the outermost call of a model, and on the backward."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._kinds: tuple[type, ...] = ()

    def install(self) -> None:
        after_import("transformers.modeling_utils", lambda module: self._watch_class(module.PreTrainedModel))
        after_import("transformers.modeling_utils", lambda module: self._note_arguments(module.PreTrainedModel))
        after_import("peft.peft_model", lambda module: self._watch_class(module.PeftModel))
        after_import("peft.mixed_model", lambda module: self._watch_class(module.PeftMixedModel))
        wrap("torch._dynamo.eval_frame:OptimizedModule.__call__", self._call_compiled)
        wrap("torch.autograd:backward", self._backward)
        for path in _WRAPPERS:
            wrap(f"{path}.__init__", self._remember)
        for path in _UNWATCHED:
            wrap(path, self._unwatched)

    def _watch_class(self, kind: Any) -> None:
        import torch

        process, call = self._process, torch.compiler.disable(self._call, recursive=False)
        self._begin, self._end = map(torch.compiler.disable, (self._begin_call, self._end_call))
        self._kinds += (kind,)

        def __call__(model: Any, *args: Any, **kwargs: Any) -> Any:
            forward = super(kind, model).__call__  # type: ignore[misc]
            return forward(*args, **kwargs) if process.depth else call(model, forward, args, kwargs)

        kind.__call__ = __call__

    def _note_arguments(self, kind: Any) -> None:
        def __new__(own: type, *args: Any, **kwargs: Any) -> Any:
            model: Any = object.__new__(own)
            keywords = {name: each for name, each in kwargs.items() if name != "config"}
            self._process.constructed_with[model] = args[1:], keywords
            return model

        kind.__new__ = __new__

    def _call_compiled(self, original: Original, compiled: Any, *args: Any, **kwargs: Any) -> Any:
        """Watch a compiled model from outside its compiled call, so that the graph is not broken."""
        if self._process.depth or not isinstance(compiled._orig_mod, self._kinds):
            return original(compiled, *args, **kwargs)
        return self._call(compiled._orig_mod, functools.partial(original, compiled), args, kwargs, is_compiled=True)

    def _call(self, model: Any, forward: Original, args: tuple, kwargs: dict, *, is_compiled: bool = False) -> Any:
        import torch

        is_compiled = is_compiled or bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())
        opened = self._begin(model, args, kwargs, is_compiled)
        self._process.depth += 1
        output = None
        try:
            output = forward(*args, **kwargs)
        finally:
            self._process.depth -= 1
            output = self._end(opened, output) if opened else output
        return output

    def _begin_call(self, model: Any, args: tuple, kwargs: dict, is_compiled: bool) -> Any:
        import torch

        # Activation checkpointing calls a model again during the backward.
        if self._process.is_paused or torch._C._current_graph_task_id() != -1:
            return None
        if not torch.is_grad_enabled() or not self._may_train(model):
            self._process.untrained.add(model)
            return None
        with self._process.recording() as watcher:
            return watcher.begin_call(model, args, kwargs, is_compiled=is_compiled)

    def _may_train(self, model: Any) -> bool:
        """Whether any parameter requires a gradient. FSDP 1 keeps a model's parameters on the wrapper around it."""
        flat = (each for each in self._process.wrappers.values() if hasattr(type(each), "fsdp_modules"))
        holders = itertools.chain([model], (each for each in flat if model in each.modules()))
        return any(parameter.requires_grad for holder in holders for parameter in holder.parameters())

    def _end_call(self, opened: Any, output: Any) -> Any:
        with self._process.recording():
            return opened.end(output)

    def _backward(self, original: Original, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if self._process.is_paused:
            return original(tensors, *args, **kwargs)
        if self._process.watcher is None:
            self._process.has_run_backward = True
            return original(tensors, *args, **kwargs)
        with self._process.recording() as watcher:
            watcher.begin_backward(tensors)
        try:
            return self._unwatched(original, tensors, *args, **kwargs)
        finally:
            watcher.is_in_backward = False

    def _remember(self, original: Original, wrapper: Any, *args: Any, **kwargs: Any) -> None:
        self._unwatched(original, wrapper, *args, **kwargs)
        self._process.wrappers[id(wrapper)] = wrapper

    def _unwatched(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        with self._process.paused():
            return original(*args, **kwargs)


class _Steps:
    """Hooks on all that happens to gradients after the backward: scaling, clipping, the update and clearing."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._norm_type, self._rescaled = 2.0, 1.0
        self._deepspeed_norm: Any = None
        # An optimizer may step others. Only the outermost is watched.
        self._stepping: Any = None

    def install(self) -> None:
        after_import("torch.optim.optimizer", self._hook_optimizers)
        wrap("torch.optim.optimizer:Optimizer.zero_grad", self._zero_grad)
        wrap("torch.nn.modules.module:Module.zero_grad", self._zero_grad)
        wrap("torch.nn.utils.clip_grad:_get_total_norm", self._total_norm)
        wrap("torch.nn.utils.clip_grad:_clip_grads_with_norm_", self._clip_by_norm)
        wrap("torch.nn.utils.clip_grad:clip_grad_value_", self._clip_by_value)
        fsdp = "torch.distributed.fsdp"
        wrap(f"{fsdp}.fully_sharded_data_parallel:FullyShardedDataParallel.clip_grad_norm_", self._clip_fsdp)
        for scaler in ("torch.amp.grad_scaler:GradScaler", f"{fsdp}.sharded_grad_scaler:ShardedGradScaler"):
            wrap(f"{scaler}.scale", self._scale)
            wrap(f"{scaler}.update", self._update_scale)
        wrap("parallelx.parallel.model:ParallelModel.step", self._parallel_step)
        wrap("parallelx.parallel.model:ParallelModel.clip_grad_norm_", self._clip_parallel)
        wrap("parallelx.parallel.passes:SplitPasses.scale_gradients", self._rescale)
        wrap("deepspeed.runtime.engine:DeepSpeedEngine._do_optimizer_sanity_check", self._remember_groups)
        wrap("deepspeed.runtime.engine:DeepSpeedEngine._take_model_step", self._deepspeed_step)
        wrap("deepspeed.runtime.engine:clip_grad_norm_", self._deepspeed_clip)

    def _notify(self, event: str, *args: Any) -> None:
        """Call a method of the watcher, if this process trains."""
        process = self._process
        if not process.is_paused and (process.watcher or (process.has_run_backward and event == "begin_update")):
            with process.recording() as watcher:
                getattr(watcher, event)(*args)

    def _hook_optimizers(self, module: Any) -> None:
        module.register_optimizer_step_pre_hook(self._before_step)
        module.register_optimizer_step_post_hook(self._after_step)

    def _before_step(self, optimizer: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        if (watcher := self._process.watcher) and watcher.is_in_backward:
            with self._process.recording():
                watcher.refuse("An optimizer steps during the backward, when the gradients are not yet whole.")
        if self._stepping is not None or self._process.depth:
            self._process.depth += optimizer is self._stepping
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._stepping = optimizer
            self._notify("begin_update", optimizer)
            return None

        def watched_closure() -> Any:
            if self._stepping is optimizer:
                self._notify("refuse", f"{type(optimizer).__name__} runs the model several times in one update.")
            loss = closure()
            self._stepping = optimizer
            self._notify("begin_update", optimizer)
            return loss

        return args[:1], kwargs | {"closure": watched_closure}

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if optimizer is self._stepping and self._process.depth:
            # A subclass's `step` has called its base's.
            self._process.depth -= 1
        elif optimizer is self._stepping:
            self._stepping = None
            self._notify("end_update")

    def _zero_grad(self, original: Original, holder: Any, *args: Any, **kwargs: Any) -> None:
        self._notify("note_clearing")
        return original(holder, *args, **kwargs)

    def _total_norm(self, original: Original, tensors: Any, norm_type: Any = 2.0, *args: Any, **kwargs: Any) -> Any:
        self._norm_type = float(norm_type)
        return original(tensors, norm_type, *args, **kwargs)

    def _clip_by_norm(
        self, original: Original, parameters: Any, max_norm: Any, total_norm: Any, *a: Any, **k: Any
    ) -> Any:
        parameters = _listed(parameters)
        self._notify("note_clip", parameters, max_norm, total_norm, self._norm_type)
        return original(parameters, max_norm, total_norm, *a, **k)

    def _clip_by_value(self, original: Original, parameters: Any, clip_value: Any, *args: Any, **kwargs: Any) -> None:
        parameters = _listed(parameters)
        self._notify("note_clip", parameters, clip_value, None)
        return original(parameters, clip_value, *args, **kwargs)

    def _clip_fsdp(self, original: Original, model: Any, max_norm: Any, norm_type: Any = 2.0) -> Any:
        with self._process.paused():
            norm = original(model, max_norm, norm_type)
        self._notify("note_clip", list(model.parameters()), max_norm, norm, float(norm_type))
        return norm

    def _scale(self, original: Original, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = original(scaler, *args, **kwargs)
        self._notify("note_loss_scale", scaler.get_scale())
        return scaled

    def _update_scale(self, original: Original, scaler: Any, *args: Any, **kwargs: Any) -> None:
        before = scaler.get_scale()
        original(scaler, *args, **kwargs)
        if scaler.get_scale() < before:
            self._notify("skip_step")

    def _parallel_step(self, original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._rescaled = 1.0
        loss = original(model, *args, **kwargs)
        self._notify("note_loss_scale", kwargs.get("loss_scale", 1.0) / self._rescaled)
        return loss

    def _rescale(self, original: Original, passes: Any, factor: float) -> None:
        self._rescaled = factor
        original(passes, factor)

    def _clip_parallel(self, original: Original, model: Any, max_norm: Any, **kwargs: Any) -> Any:
        norm = original(model, max_norm, **kwargs)
        if kwargs.get("loss_scale", 1) != 1 and not norm.isfinite():
            self._notify("skip_step")
        elif max_norm:
            self._notify("note_clip", [model], max_norm, norm)
        return norm

    def _remember_groups(self, original: Original, engine: Any, optimizer: Any) -> Any:
        """Note each parameter's group, before ZeRO puts flat shards in the place of the groups' parameters."""
        groups = enumerate(optimizer.param_groups)
        vars(engine)["_parallelx_groups"] = {id(each): at for at, group in groups for each in group["params"]}
        return original(engine, optimizer)

    def _deepspeed_step(self, original: Original, engine: Any, *args: Any, **kwargs: Any) -> None:
        self._deepspeed_norm = None
        self._notify("begin_update", engine)
        with self._process.paused():
            original(engine, *args, **kwargs)
        self._notify("end_update", self._deepspeed_norm)

    def _deepspeed_clip(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Catch the norm that DeepSpeed clips by, which it does not keep without ZeRO."""
        self._deepspeed_norm = original(*args, **kwargs)
        return self._deepspeed_norm


def _listed(parameters: Any) -> list[Any]:
    return [parameters] if isinstance(parameters, sys.modules["torch"].Tensor) else list(parameters)
