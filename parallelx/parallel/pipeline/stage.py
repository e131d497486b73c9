"""Runs one stage by running the model's own `forward`.

Calls that belong to earlier stages are answered from a transcript of what they returned there. The stage adds
its own calls to the transcript, and stops the `forward` after its last one.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from parallelx.errors import Unsupported, UserError
from parallelx.models.calls import recorded_counts
from parallelx.models.structure import ancestors, has_parameters, recorded_outputs
from parallelx.parallel.comm.serialize import Local, TensorSpec
from parallelx.parallel.pipeline.cache import find_caches
from parallelx.planning.plan import Call, PipelinePlan
from parallelx.utils.hooks import intercept_calls
from parallelx.utils.internals import in_autograd_function
from parallelx.utils.lazy import whole
from parallelx.utils.scopes import temporarily
from parallelx.utils.trees import map_leaves

Transcript = dict[Call, Any]


class _EndOfStage(BaseException):
    """Stops `forward` at the end of a stage. Not an Exception, so that no handler in the model can swallow it."""


@dataclass
class _Run:
    stage: int
    transcript: Transcript
    entry: str
    on_call: Callable[[Call, Any], None] | None
    records_gradients: bool = field(default_factory=torch.is_grad_enabled)
    counts: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)


class Stages:
    """Intercepts the calls of a model's modules, so that its `forward` can run one pipeline stage at a time."""

    def __init__(
        self,
        model: nn.Module,
        plan: PipelinePlan,
        rank: int,
        device: torch.device,
        on_start: Callable[[int], None] = lambda stage: None,
    ) -> None:
        self.plan, self._device, self._on_start = plan, device, on_start
        # For outputs that the plan did not see being read, such as every layer's hidden states.
        self.sends_everything = False
        self.own = [index for index, stage in enumerate(plan.stages) if stage.rank == rank]
        self.last = len(plan.stages) - 1
        self._stage_of = {call: index for index, stage in enumerate(plan.stages) for call in stage.calls}
        self._run: _Run | None = None
        self._own_modules = {name for stage in self.own for _, name, _ in plan.stages[stage].calls}
        for module in model.modules():
            if isinstance(module, PreTrainedModel) and module is not model:
                _answer_without_parameters(module, device)
        planned = {name for _, name, _ in self._stage_of}
        for name in planned:
            # A stand-in must run none of the module's hooks, and a real call all of them.
            intercept_calls(model.get_submodule(name), "stage", functools.partial(self._call, name))
        for name, module in model.named_modules():
            if planned.isdisjoint(ancestors(name)) and has_parameters(module) and not module._modules:
                module.register_forward_pre_hook(functools.partial(_refuse_if_elsewhere, name))

    @property
    def running(self) -> bool:
        return self._run is not None

    def computes(self, module: str) -> bool:
        """Whether the named module runs on this rank, and is not a stand-in for another stage's."""
        return not self._own_modules.isdisjoint(ancestors(module))

    def run(
        self,
        stage: int,
        received: Transcript,
        forward: Callable[[], Any],
        entry: str = "",
        on_call: Callable[[Call, Any], None] | None = None,
    ) -> Any:
        """Run one stage. The last returns what `forward` does; the others, the transcript for the next.

        `on_call` sees each call's arguments, to follow a state. The plan knows none, so all outputs are then kept.
        """
        run, output = _Run(stage, dict(received), entry, on_call), None
        with temporarily(self, _run=run), contextlib.suppress(_EndOfStage):
            self._on_start(stage)
            output = forward()
        if stage == self.last:
            return output
        return {call: self._kept(call, each, run) for call, each in run.transcript.items()}

    def inside(self, entry: str) -> contextlib.AbstractContextManager:
        """Count the block's calls under the entry point `entry`.

        They then match the plan whether the encoder runs alone or within the model.
        """
        return temporarily(self._run, entry=entry)

    def _call(self, name: str, compute: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        run = self._run
        if run is None:
            if name not in self._own_modules:
                raise UserError(f"{name} is on another pipeline stage. Call the whole model, on every rank.")
            return compute(*args, **kwargs)
        call = (run.entry, name, run.counts[run.entry, name])
        run.counts[run.entry, name] += 1
        if call not in self._stage_of:
            raise Unsupported(f"The model now calls {name} more often than when its pipeline was planned.")
        # Forward-mode gradients are off only inside an autograd function, whose backward would pass the stages by.
        if run.records_gradients and in_autograd_function():
            raise Unsupported(
                f"The model runs {name} inside a backward pass of its own making, as reversible layers do, "
                "which stages cannot divide; train it on the tensor axis."
            )
        stage = self._stage_of[call]
        if stage > run.stage:
            raise _EndOfStage
        if run.on_call:
            run.on_call(call, (args, kwargs))
        if stage < run.stage:
            for kind, values in run.transcript.get(_recorded_by(call), {}).items():
                recorded_outputs()[kind].extend(values)
            return map_leaves(lambda leaf: self._stand_in(leaf, (args, kwargs)), run.transcript[call])
        before = recorded_counts()
        output = compute(*args, **kwargs)
        if stage == self.last:
            return output
        if before:
            recorded = {kind: recorded_outputs()[kind][count:] for kind, count in before.items()}
            run.transcript[_recorded_by(call)] = recorded
        ends_stage = call == self.plan.stages[stage].calls[-1]
        run.transcript[call] = self._kept(call, output, run, copy=not ends_stage)
        if ends_stage:
            raise _EndOfStage
        return output

    def _stand_in(self, leaf: Any, arguments: Any) -> Any:
        if isinstance(leaf, TensorSpec):
            # NaN, so that a value which is read after all cannot pass for a result.
            filling = torch.nan if leaf.dtype.is_floating_point or leaf.dtype.is_complex else 0
            return torch.full(leaf.shape, filling, dtype=leaf.dtype, device=self._device)
        if isinstance(leaf, Local):
            return next(iter(find_caches(arguments)), None)
        # A copy, as the code that follows may write into it while it is still to be sent on.
        return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf

    def _kept(self, call: Call, output: Any, run: _Run, *, copy: bool = False) -> Any:
        unneeded = () if run.on_call else self.plan.stages[run.stage].unneeded
        position = itertools.count()

        def keep(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor | TensorSpec):
                return leaf
            if (call, next(position)) in unneeded and not self.sends_everything:
                return TensorSpec(leaf.shape, leaf.dtype)
            if isinstance(leaf, TensorSpec):
                return leaf
            return whole(leaf).clone() if copy else whole(leaf)

        return map_leaves(keep, output)


def _refuse_if_elsewhere(name: str, module: nn.Module, _: Any) -> None:
    if not has_parameters(module):
        raise Unsupported(f"{name} did not run when the stages were planned. Give example inputs that reach it.")


def _recorded_by(call: Call) -> Call:
    """The transcript's key for what the hooks collected during `call`, since its stand-in runs no hook."""
    entry, name, count = call
    return entry, f"{name} (recorded)", count


def _answer_without_parameters(part: PreTrainedModel, device: torch.device) -> None:
    """Make a submodel's `device` and `dtype` constants.

    Otherwise it would find them from its parameters, which may all go to other stages.
    """
    if has_parameters(part):
        base = type(part)
        answers = {"device": device, "dtype": part.dtype, "__module__": base.__module__}
        part.__class__ = type(base.__name__, (base,), answers)
