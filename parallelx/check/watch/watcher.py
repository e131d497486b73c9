"""Puts what one rank does together into optimizer steps, and stops the script after the last that is wanted."""

import functools
import math
import pickle
import sys
import traceback
import zlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from parallelx.check.folder import End
from parallelx.check.pickled_module import own_class
from parallelx.check.record import Clip, ParameterUpdate, Step, WatchedCall, plain_name
from parallelx.check.slopes import SlopeJudge
from parallelx.check.watch.calls import OpenCall, named_inputs, record_inputs
from parallelx.check.watch.engines.base import WatchedOptimizer, compute_device, is_a, whole
from parallelx.check.watch.engines.deepspeed import DeepSpeedOptimizer
from parallelx.check.watch.graph import OuterGraph
from parallelx.check.watch.imports import version_of
from parallelx.check.watch.model import WatchedModel
from parallelx.check.watch.owners import owner_of
from parallelx.check.watch.parameters import ParameterRecorder
from parallelx.check.watch.process import Process
from parallelx.errors import Unsupported, UserError
from parallelx.models.randomness import FUNCTIONAL_RATES, switch_off_functional_dropout
from parallelx.models.structure import adapter_state, config_of, has_parameters
from parallelx.result import RankUsage
from parallelx.utils import gpu
from parallelx.utils.environment import device_name
from parallelx.utils.generators import generator_of
from parallelx.utils.memory import peak_bytes
from parallelx.utils.trees import raw_bytes
from parallelx.verdict.compare.outputs import unpadded
from parallelx.verdict.record.tensor_file import Reader, TensorFile

# By the module that a backward is called from. One that is listed earlier may call a later one.
_FRAMEWORKS = {
    "transformers.trainer": "Trainer",
    "lightning.pytorch": "Lightning",
    "pytorch_lightning": "Lightning",
    "accelerate": "accelerate",
    "deepspeed": "DeepSpeed",
}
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
        self._models: list[WatchedModel] = []
        self._step, self._graph = Step(), OuterGraph(self._note_read, process.recording)
        self._clipped: list[list[Any]] = []
        # The parameters that the loss reads outside the models, until an optimizer has updated them.
        self._unstepped: dict[int, torch.Tensor] = {}
        self._updating: tuple[WatchedOptimizer, dict[str, ParameterUpdate]] | None = None
        # The ids of all that this step's optimizers have.
        self._optimized: set[int] = set()
        # The parameters that models refer to without having them; and of those and the last, all that get gradients.
        self._unregistered: dict[int, torch.Tensor] = {}
        self._loose: dict[int, torch.Tensor] = {}
        self._backwards = self._unwatched = 0
        self.is_in_backward = False
        self.slopes = SlopeJudge() if process.rank == 0 else None
        self._step.skipped_rows = dict(process.skipping.rows)
        switch_off_functional_dropout()

    def begin_call(
        self, module: nn.Module, args: tuple, kwargs: dict[str, Any], *, is_compiled: bool
    ) -> OpenCall | None:
        """None if the calls inside this one are to be watched in its place."""
        self.settle()
        model, calls = self._model_of(module), self._step.calls
        if model is None or (model.engine.runs_backward and module is not model.module):
            return None
        if not calls:
            generator = generator_of(compute_device(model.module.parameters()))
            self._step.random_state = zlib.crc32(raw_bytes(generator.get_state()))
        call, inputs = WatchedCall(model.index, model.paths[id(module)]), named_inputs(module, args, kwargs)
        alike = [each for each in calls if (each.model, each.path) == (call.model, call.path)]
        if len(alike) == _MOST_CALLS:
            raise Unsupported(_NO_OPTIMIZER.format(len(alike)))
        adapters = zlib.crc32(repr(list(adapter_state(model.module).values())).encode())
        call.section = f"step {self._process.steps + 1}, {call.path}, {adapters}, "
        self._graph.follow_inputs(call, record_inputs(call, inputs, len(args), self._file))
        model.note_state(call, self._file, self._keep_constant)
        # A pipeline's stages each run the first micro-batch in their own time.
        is_first = all(each.section == call.section for each in alike)
        calls.append(call)
        self._process.has_run_backward = True
        hooks = model.running(call, inputs, self._file, modules=is_first, is_compiled=is_compiled)
        hooks.enter_context(self._graph.inside_a_call())
        mask = unpadded(inputs, config_of(model.module))
        return OpenCall(call, module, mask, self._file, hooks, self._note_seed, model.engine.runs_backward)

    def begin_backward(self, roots: list[Any]) -> None:
        self.settle()
        self._backwards += 1
        self.is_in_backward = self._process.has_run_backward = True
        for clip in self._step.clips:
            clip.is_early = True
        self._step.framework = _framework()
        if not any(model.engine.runs_backward for model in self._models):
            self._step.backwards[self._backwards] = self._graph.follow_loss(roots)

    def note_nested_backward(self) -> None:
        """Reentrant checkpointing and gradient caching run a module without gradients, and again in the backward."""
        for model in self._models:
            for key in self._process.untrained.keys() & model.paths.keys():
                names = model.modules[model.paths[key]].named_parameters(model.paths[key])
                self._step.read_directly.setdefault(model.index, set()).update(plain_name(name) for name, _ in names)
                self._step.lacks_direct_reads = True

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
        models, calls = self._models, self._step.calls
        indices = {call.model for call in calls if call.backward is not None or models[call.model].engine.runs_backward}
        called = [models[index] for index in sorted(indices)]
        held = {model: model.engine.parameters() for model in called}
        trained = [model for model in called if any(each.agreed(optimizer.settings(each)) for each in held[model])]
        # An optimizer of its own may train a head on the model.
        if not trained and not (called and any(each.grad is not None for each in optimizer.tensors)):
            return self._pass_over(is_stale=bool(called))
        for tensor in optimizer.tensors:
            self._unstepped.pop(id(tensor), None)
        self._optimized |= set(map(id, optimizer.tensors))
        self._optimized |= {id(each) for model in called for each in model.module.parameters() if model in trained}
        loose = self._unregistered | self._unstepped
        self._loose |= {key: each for key, each in loose.items() if each.grad is not None}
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
        waiting = {call.model for call in step.calls if call.backward is not None} - step.buffers.keys()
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
        step.models = {model.index: model.describe() for model in self._models if model.index in step.buffers}
        self._describe(step)
        # Where optimizers take turns, as a GAN's do, a model's backward may come after another's update.
        waiting = [call for call in step.calls if call.backward is None and call.model not in step.models]
        step.calls = [call for call in step.calls if call not in waiting]
        self._start_step(step)
        self._step.calls += waiting
        self._unwatched = 0
        process.folder.step_file(process.rank, process.steps + 1).write_bytes(pickle.dumps(step))
        process.steps += 1
        if process.steps == self._wanted:
            process.halt(End())
        process.publish()

    def finish(self) -> None:
        """End the last step, since the script will train no more."""
        self.settle()
        if self._unwatched and not self._process.steps:
            raise Unsupported(_NO_MODEL)
        if not self._process.steps and self._backwards > 1 and not self._step.skipped:
            raise Unsupported(_NO_OPTIMIZER.format(self._backwards))

    def refuse(self, reason: str) -> NoReturn:
        raise Unsupported(reason)

    def _start_step(self, taken: Step | None, skipped: int = 0) -> None:
        self._parameters.end_step(taken)
        self._step, self._clipped, self._unstepped, self._optimized = Step(skipped=skipped), [], {}, set()
        self._process.untrained.clear()
        self.slopes = self.slopes and SlopeJudge()

    def _model_of(self, module: nn.Module) -> WatchedModel | None:
        """The model that the module belongs to. None if it holds a model that was called by itself before."""
        model = next((each for each in self._models if id(module) in each.paths), None)
        is_new = model is None
        if model is None:
            known = {id(each.module) for each in self._models}
            owners = owner_of(module, list(self._process.wrappers.values())), module
            owner = next((each for each in owners if known.isdisjoint(map(id, each.modules()))), None)
            if owner is None:
                return None
            self._models.append(model := WatchedModel(len(self._models), owner, self._process, self._folder))
        if is_new or not self._process.steps:
            model.find_engine()
        return model

    def _keep_constant(self, tensor: torch.Tensor) -> Reader:
        """Store a tensor that a model refers to. It may be a parameter of a layer that was never registered."""
        if isinstance(tensor, nn.Parameter):
            self._unregistered[id(tensor)] = tensor
        return self._parameters.value(f"tensor {id(tensor)}", tensor)

    def _describe(self, step: Step) -> None:
        """Add what the step's calls and updates do not show."""
        process, trained = self._process, [model for model in self._models if model.index in step.models]
        idle = [*process.untrained.values(), *(model.module for model in self._models)]
        inside = {key for model in trained for key in model.paths}
        idle = [each for each in idle if inside.isdisjoint(map(id, each.modules())) and has_parameters(each)]
        step.untrained, step.usage = {own_class(each).__name__ for each in idle}, self._usage()
        step.uses_tf32 = step.usage.device != "cpu" and gpu.uses_tf32()
        step.gpu_uuid = gpu.uuid_of(torch.device(step.usage.device))
        step.has_process_group, step.has_model_averager = dist.is_initialized(), process.has_model_averager
        step.default_dtype, step.functional_dropout = torch.get_default_dtype(), set(FUNCTIONAL_RATES)
        step.without_optimizer = self._without_optimizer(step)
        if self.slopes:
            judge, self.slopes = self.slopes, None
            step.slopes = judge.judge(
                {each: name for model in trained for name, each in model.modules.items()}, self._optimized
            )
            self.slopes = judge

    def _without_optimizer(self, step: Step) -> dict[str, int]:
        """Those of the models that train, of the models that no optimizer has at all, and of the script's own code."""
        found = {
            name: math.prod(each.weight.shape)
            for name, each in step.parameters.items()
            if each.gradient and any(each.gradient.fingerprint) and not each.update
        }
        reached = {call.model for call in step.calls if call.seeds} - step.models.keys()
        for model in (self._models[index] for index in reached):
            names = model.module.named_parameters(own_class(model.module).__name__)
            found |= {plain_name(name): each.numel() for name, each in names if each.requires_grad}
        registered = {id(each) for model in self._models for each in model.module.parameters()}
        unstepped = [each for key, each in self._loose.items() if key not in self._optimized and key not in registered]
        return found | {f"a parameter of shape {tuple(each.shape)}": each.numel() for each in unstepped}

    def _note_seed(self, call: WatchedCall, name: str, gradient: torch.Tensor) -> None:
        """Record the gradient at an output, unless it comes from `torch.autograd.grad`, which accumulates nothing."""
        runs_backward = self._models[call.model].engine.runs_backward
        if self.is_in_backward or runs_backward:
            with self._process.recording():
                if call not in self._step.calls:
                    raise Unsupported("A backward goes through a forward from before the last optimizer step.")
                if (values := whole(gradient)).any():
                    call.seeds.setdefault(name, []).append(self._file.keep(values))
                call.backward = self._step.calls.index(call) if runs_backward else self._backwards

    def _note_read(self, parameter: torch.Tensor, can_be_recorded: bool) -> Callable[[torch.Tensor], None] | None:
        """Note a parameter that the script reads outside any call, as a penalty on weights does."""
        for model in self._models:
            if name := next((name for name, each in model.module.named_parameters() if each is parameter), None):
                self._step.read_directly.setdefault(model.index, set()).add(plain_name(name))
                # The gradient of a shard is not divided among the ranks, and FSDP 1's leaves are no parameters.
                if can_be_recorded and type(parameter) is nn.Parameter and model.engine.setup.engine != "FSDP1":
                    return functools.partial(self._note_read_gradient, model.index, plain_name(name))
                self._step.lacks_direct_reads = True
                return None
        self._unstepped[id(parameter)] = parameter
        return None

    def _note_read_gradient(self, model: int, name: str, gradient: torch.Tensor) -> None:
        if self.is_in_backward:
            key, calls = (model, None, self._backwards), self._step.calls
            call = next((each for each in calls if (each.model, each.path, each.backward) == key), None)
            if call is None:
                calls.append(call := WatchedCall(model, None))
            self._note_seed(call, name, gradient)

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
        parameters = {id(each): each for model in self._models for each in model.module.parameters()}.values()
        shards = [
            getattr(each, "ds_tensor", each.to_local() if isinstance(each, DTensor) else each) for each in parameters
        ]
        device = compute_device(parameters)
        held = sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in shards)
        return RankUsage(self._process.rank, str(device), held, peak_bytes(device), device_name=device_name(device))


def _framework() -> str | None:
    callers = [f"{frame.f_globals.get('__name__')}." for frame, _ in traceback.walk_stack(sys._getframe())]
    found = (name for home, name in _FRAMEWORKS.items() if any(each.startswith(f"{home}.") for each in callers))
    framework = next(found, None)
    # It has had a count of the step's targets since then.
    return "Trainer before 4.46" if framework == "Trainer" and version_of("transformers") < (4, 46) else framework


_STALE_OPTIMIZER = (
    "The optimizer holds none of the parameters that the model runs with, so its steps change nothing. "
    "Fix: make the optimizer after the model has been sharded, wrapped or copied."
)
_NO_MODEL = (
    "The script's optimizer steps, but no backward reaches the output of a module whose parameters it has. The "
    "weights must be an nn.Module's own: not loose tensors, and not copies that the script keeps for the optimizer. "
    "And its forward must not run inside the backward, as under gradient caching."
)
_NO_OPTIMIZER = (
    "The model ran {} times with gradients, and no step of a torch.optim.Optimizer followed. A hand-written update "
    "cannot be watched; put it in an Optimizer subclass."
)
