"""Puts what one rank does together into optimizer steps, and stops the script after the last that is wanted."""

import math
import pickle
import sys
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from parallelx.check.folder import End
from parallelx.check.record import Clip, ParameterUpdate, Step, WatchedCall, plain_name
from parallelx.check.watch.calls import OpenCall, leaves_beside_outputs, named_inputs, start_call
from parallelx.check.watch.engines.base import WatchedOptimizer, compute_device, is_a, whole
from parallelx.check.watch.engines.deepspeed import DeepSpeedOptimizer
from parallelx.check.watch.model import WatchedModel, own_class
from parallelx.check.watch.parameters import ParameterRecorder
from parallelx.check.watch.process import Process
from parallelx.errors import Unsupported, UserError
from parallelx.models.structure import transformers_model
from parallelx.result import RankUsage
from parallelx.utils import gpu
from parallelx.utils.environment import device_name
from parallelx.utils.memory import peak_bytes
from parallelx.verdict.compare.outputs import unpadded
from parallelx.verdict.record.recorder import OutputPath
from parallelx.verdict.record.tensor_file import TensorFile

_MOST_CALLS = 1024
# The check gives up after so many updates in a row that reach no watched model, or steps that overflow in float16.
_MOST_UNWATCHED, _MOST_SKIPPED = 3, 32


class Watcher:
    """Receives the hooks' events, and writes each optimizer step to the record.

    A step ends when every parameter that has a gradient has been updated, or else at the next forward.
    """

    def __init__(self, process: Process) -> None:
        self._process, self._wanted = process, process.own.settings.steps
        self._folder = process.folder.of_rank(process.rank)
        self._file = TensorFile(self._folder / "calls")
        self._parameters = ParameterRecorder(TensorFile(self._folder / "parameters") if process.rank == 0 else None)
        self._models: dict[nn.Module, WatchedModel] = {}
        self._step = Step()
        self._clipped: list[list[Any]] = []
        # The parameters that the loss reads outside the models, until an optimizer has updated them.
        self._unstepped: dict[int, torch.Tensor] = {}
        self._updating: tuple[WatchedOptimizer, dict[str, ParameterUpdate]] | None = None
        self._backwards = self._unwatched = 0
        self.is_in_backward = False

    def begin_call(self, module: nn.Module, args: tuple, kwargs: dict[str, Any], *, is_compiled: bool) -> OpenCall:
        self.settle()
        is_new = module not in self._models
        if is_new:
            self._models[module] = WatchedModel(len(self._models), module, self._folder)
        model, inputs, calls = self._models[module], named_inputs(module, args, kwargs), self._step.calls
        if is_new or not self._process.steps:
            model.find_engine(list(self._process.wrappers.values()))
        if len(calls) == _MOST_CALLS:
            raise UserError(
                f"The model ran {_MOST_CALLS} times with gradients and no step of a torch optimizer followed."
            )
        call = start_call(model.index, module, inputs, self._file, self._process.steps + 1)
        # A pipeline's stages each run the first micro-batch in their own time.
        is_first = all(each.section == call.section for each in calls if each.model == model.index)
        calls.append(call)
        self._process.has_run_backward = True
        self._note_direct_reads(inputs)
        hooks = model.running(call, inputs, modules=is_first, is_compiled=is_compiled)
        mask = unpadded(inputs, transformers_model(module).config)
        return OpenCall(call, mask, self._file, hooks, self._note_seed, model.engine.runs_backward)

    def begin_backward(self, roots: Any) -> None:
        self.settle()
        self._backwards += 1
        self.is_in_backward = self._process.has_run_backward = True
        for clip in self._step.clips:
            clip.is_early = True
        self._note_direct_reads(roots)

    def note_clearing(self) -> None:
        if self._step.parameters:
            return
        for call in self._step.calls:
            call.was_cleared = call.backward is not None

    def note_loss_scale(self, scale: float) -> None:
        self._step.loss_scale = scale

    def note_clip(self, tensors: list[Any], limit: Any, norm: torch.Tensor | None, norm_type: float = 2.0) -> None:
        if float(limit) == math.inf or not self._step.calls:
            return
        clip = Clip(float(limit), None if norm is None else float(whole(norm)), norm_type)
        # Gradients on different meshes are scaled in separate calls, by their joint norm.
        is_repeated = self._step.clips[-1:] == [clip]
        if is_repeated and set(map(id, tensors)).isdisjoint(map(id, self._clipped[-1])):
            self._clipped[-1] += tensors
        else:
            self._step.clips.append(clip)
            self._clipped.append(list(tensors))

    def begin_update(self, stepper: Any) -> None:
        """Record what an update starts from. `stepper` is an optimizer, or a DeepSpeed engine."""
        optimizer = DeepSpeedOptimizer(stepper) if is_a(stepper, "DeepSpeedEngine") else WatchedOptimizer(stepper)
        # Only a pipeline's last stage sees the gradients at the outputs.
        models = list(self._models.values())
        indices = {call.model for call in self._step.calls if call.seeds or models[call.model].engine.runs_backward}
        called = [models[index] for index in sorted(indices)]
        held = {model: model.engine.parameters() for model in called}
        trained = [model for model in called if any(each.agreed(optimizer.settings(each)) for each in held[model])]
        # An optimizer of its own may train a head on the model.
        if not trained and not (called and any(each.grad is not None for each in optimizer.tensors)):
            return self._pass_over(is_stale=bool(called))
        for tensor in optimizer.tensors:
            self._unstepped.pop(id(tensor), None)
        clipped = [each for tensors in self._clipped for each in tensors if isinstance(each, torch.Tensor)]
        of_models = {id(handle) for model in called for each in held[model] for handle in each.handles}
        others = [each for each in [*optimizer.tensors, *clipped] if each.requires_grad and id(each) not in of_models]
        # Shards of an FSDP 1 wrapper beside the model cannot be joined. And `parallelize` lists an empty placeholder
        # for each parameter of another pipeline stage.
        others = [each for each in others if not getattr(each, "_fsdp_flattened", False) and each.numel()]
        self._parameters.include(trained, [each for model in trained for each in held[model]], others)
        for model in (each for each in trained if each.index not in self._step.buffers):
            buffers = model.engine.buffers(model.module)
            values = {name: self._parameters.value(f"{model.index} {name}", each) for name, each in buffers}
            self._step.buffers[model.index] = values
        self._updating = optimizer, self._parameters.before_update(self._step, optimizer)

    def end_update(self, unkept_norm: Any = None) -> None:
        if self._updating is None:
            return
        step, (optimizer, updates) = self._step, self._updating
        self._updating = None
        if optimizer.has_skipped(step.is_finite):
            return self.skip_step()
        self._parameters.after_update(optimizer, updates)
        if isinstance(optimizer, DeepSpeedOptimizer):
            step.loss_scale = optimizer.scale
            if clipping := optimizer.clipping(unkept_norm):
                step.clips.append(Clip(*clipping, names=list(updates), is_pending=True))
                self._clipped.append([])
        waiting = {call.model for call in step.calls if call.seeds} - step.buffers.keys()
        is_head_waiting = any(each.grad is not None for each in self._unstepped.values())
        are_updated = all(each.update or not each.gradient for each in step.parameters.values())
        if are_updated and not waiting and not is_head_waiting:
            self.settle()

    def skip_step(self) -> None:
        """Forget a step whose float16 gradients overflowed."""
        if self._step.calls:
            self._start_step(None, skipped=self._step.skipped + 1)
        if self._step.skipped == _MOST_SKIPPED:
            raise UserError(f"{_MOST_SKIPPED} steps in a row overflowed in float16, so none was taken. Try bfloat16.")

    def settle(self) -> None:
        """End the step, if it has had an update."""
        step, process = self._step, self._process
        if not step.parameters:
            return
        if not step.buffers:
            self._start_step(None)
            return self._pass_over(is_stale=False)
        for clip, tensors in zip(step.clips, self._clipped, strict=True):
            clip.names += self._parameters.names_of(tensors)
        for model in self._models.values():
            if model.index in step.buffers:
                step.models[model.index] = model.describe(process.constructed_with, with_recipe=process.rank == 0)
        idle = [each for each in process.untrained if each not in self._models]
        idle += [each.module for each in self._models.values() if each.index not in step.models]
        step.untrained, step.usage = {own_class(each).__name__ for each in idle}, self._usage()
        step.uses_tf32 = step.usage.device != "cpu" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        step.gpu_uuid = gpu.uuid_of(torch.device(step.usage.device))
        self._start_step(step)
        self._unwatched = 0
        process.folder.step_file(process.rank, process.steps + 1).write_bytes(pickle.dumps((sys.path, step)))
        process.steps += 1
        if process.steps == self._wanted:
            process.halt(End())
        process.publish()

    def finish(self) -> None:
        """End the last step, since the script will train no more."""
        self.settle()
        if self._unwatched and not self._process.steps:
            raise Unsupported(_NO_MODEL)

    def refuse(self, reason: str) -> NoReturn:
        raise Unsupported(reason)

    def _start_step(self, taken: Step | None, skipped: int = 0) -> None:
        self._parameters.end_step(taken)
        self._step, self._clipped, self._unstepped = Step(skipped=skipped), [], {}

    def _note_seed(self, call: WatchedCall, path: OutputPath, gradient: torch.Tensor) -> None:
        """Record the gradient at an output, unless it comes from `torch.autograd.grad`, which accumulates nothing."""
        if self.is_in_backward or list(self._models.values())[call.model].engine.runs_backward:
            with self._process.recording():
                if not any(call is each for each in self._step.calls):
                    raise Unsupported("A backward goes through a forward from before the last optimizer step.")
                call.seeds.setdefault(path, []).append(self._file.keep(whole(gradient)))
                call.backward = self._backwards

    def _note_direct_reads(self, roots: Any) -> None:
        """Note the parameters that `roots` depend on other than through a model's outputs, as a penalty does."""
        leaves = {id(each): each for each in leaves_beside_outputs(roots)}
        self._unstepped |= {key: each for key, each in leaves.items() if isinstance(each, nn.Parameter)}
        for model in self._models.values():
            if leaves and not model.engine.runs_backward:
                names = {plain_name(name) for name, each in model.module.named_parameters() if id(each) in leaves}
                self._step.read_directly.setdefault(model.index, set()).update(names)

    def _pass_over(self, *, is_stale: bool) -> None:
        """Count an update that reaches no watched model, and give up after several in a row.

        One without a backward does not count: libraries make those to create an optimizer's state.
        """
        self._unwatched += self._process.has_run_backward and not self._step.parameters
        self._process.has_run_backward = False
        if self._unwatched < min(_MOST_UNWATCHED, max(2, self._wanted)):
            return
        if is_stale:
            self._process.halt(End(_STALE_OPTIMIZER, "fail"))
        raise Unsupported(_NO_MODEL)

    def _usage(self) -> RankUsage:
        parameters = {id(each): each for model in self._models for each in model.parameters()}.values()
        shards = [
            getattr(each, "ds_tensor", each.to_local() if isinstance(each, DTensor) else each) for each in parameters
        ]
        device = compute_device(parameters)
        held = sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in shards)
        return RankUsage(self._process.rank, str(device), held, peak_bytes(device), device_name=device_name(device))


_STALE_OPTIMIZER = (
    "The optimizer holds none of the parameters that the model runs with, so its steps change nothing. "
    "Fix: make the optimizer after the model has been sharded or wrapped."
)
_NO_MODEL = (
    "The script's optimizer steps, but no backward reaches a transformers or PEFT model whose parameters it has. "
    "Only such a model can be watched, when it is called as model(...)."
)
