"""The hooks on all that happens to gradients after the backward: scaling, clipping, the update and clearing."""

import sys
from collections.abc import Callable
from typing import Any

from parallelx.check.watch.imports import after_import, wrap
from parallelx.check.watch.process import Process

Original = Callable[..., Any]


class StepHooks:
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
        if process.skipping.is_on:
            if event == "begin_update" and not process.is_paused:
                process.note_skipped_update()
        elif not process.is_paused and (process.watcher or (process.has_run_backward and event == "begin_update")):
            with process.recording() as watcher:
                getattr(watcher, event)(*args)

    def _hook_optimizers(self, module: Any) -> None:
        module.register_optimizer_step_pre_hook(self._before_step)
        module.register_optimizer_step_post_hook(self._after_step)

    def _before_step(self, optimizer: Any, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        if (watcher := self._process.watcher) and watcher.is_in_backward:
            with self._process.recording():
                watcher.refuse("An optimizer steps during the backward, before all gradients are complete.")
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
