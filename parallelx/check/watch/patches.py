"""Puts all hooks into a Python of the checked command, as it starts."""

import os
import sys
from pathlib import Path

from parallelx.check.folder import REPLAY_VARIABLE, End, RecordFolder
from parallelx.check.watch import guards
from parallelx.check.watch.call_hooks import CallHooks
from parallelx.check.watch.imports import after_import, expect_mention, when_missing
from parallelx.check.watch.process import Process
from parallelx.check.watch.step_hooks import StepHooks

# Attributes that a library puts only on some objects, and that the watcher therefore reads with a default.
_MARKS = (
    "torch.nn.modules.module:_is_replica",
    "torch.optim.optimizer:hooked",
    "torch.amp.grad_scaler:grad_scale",
    "torch.amp.grad_scaler:found_inf",
    "torch._dynamo.eval_frame:_torchdynamo_orig_callable",
    "torch._dynamo.eval_frame:_orig_mod",
    "torch.distributed.fsdp._common_utils:_fsdp_flattened",
    "torch.distributed.fsdp._flat_param:_is_flat_param",
    "torch.distributed.tensor.experimental._context_parallel._attention:_replaced_functions",
    "transformers.utils.output_capturing:_output_capturing_hooks_installed",
    "accelerate.accelerator:_original_forward",
    "accelerate.hooks:_old_forward",
    "transformers.quantizers.base:is_quantized",
    "deepspeed.runtime.engine:torch_autocast_z0_gradscaler",
    "deepspeed.runtime.bf16_optimizer:_hp_grad",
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
    if process.own.is_over or REPLAY_VARIABLE in os.environ:
        return
    process.own.mark_process()
    if process.own.settings.guards_files and not process.own.guards_this_process:
        process.halt(End(_UNGUARDED.format(os.uname().nodename), "unsupported"))
    process.skipping.wanted = process.own.settings.skip
    when_missing(lambda reason: process.halt(End(reason, "unsupported")))
    for path in _MARKS:
        expect_mention(path)
    os.register_at_fork(after_in_child=process.forked)
    after_import("torch", lambda _: process.own.tell("python", sys.executable))
    after_import("transformers.modeling_utils", lambda _: process.own.tell("uses transformers", True))
    process.report_exceptions()
    process.construction.install()
    CallHooks(process).install()
    StepHooks(process).install()
    guards.install(process)
