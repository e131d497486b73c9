"""Guards calls of `model.module` itself, which go past the model that `parallelize` returned."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from parallelx.errors import OutOfStep
from parallelx.frontend.agreement import check_same_inputs
from parallelx.frontend.inputs import named_arguments
from parallelx.frontend.unrecorded import unrecorded
from parallelx.models.structure import transformers_model
from parallelx.parallel.model import ParallelModel
from parallelx.training.step import refuse_on_one_stage

# How long a call waits for the other ranks before it says so.
PATIENCE_SECONDS = 30.0
_NEEDS_ALL = (
    "model.module holds only a part of the model, so a call of it needs the ranks that hold the rest. Call it on "
    "every rank, and use the output on those that want it."
)


class DirectCalls:
    """Hooks on `model.module` that check each direct call, which runs undivided on the rows that it is given.

    All ranks that hold parts of one copy of the model must make the call, and tensor and pipeline ranks must give it
    the same rows. Its output has gradients only under a purely tensor-parallel layout.
    """

    def __init__(self, model: ParallelModel, check: Callable[[Mapping[str, Any]], None]) -> None:
        self._model, self._check = model, check
        self._depth = 0
        self._stream = contextlib.ExitStack()
        for module in {model.module, transformers_model(model.module)} if model.mesh.world.size > 1 else ():
            vars(module)["_direct_calls"] = self
            module.register_forward_pre_hook(_enter, with_kwargs=True, prepend=True)
            module.register_forward_hook(_leave, with_kwargs=True, always_call=True)

    def __reduce__(self) -> tuple:
        """A copy of a whole model is a plain model, with no guard."""
        return type(None), ()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For the calls that the split model makes itself. A pipeline ends those early, past the closing hook."""
        depth, self._depth = self._depth, self._depth + 1
        try:
            yield
        finally:
            self._depth = depth

    def enter(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self._depth += 1
        refuse_on_one_stage()
        if self._depth > 1:
            return
        inputs, mesh = named_arguments(module, args, kwargs), self._model.mesh
        self._check(inputs)
        self._meet_peers(inputs)
        if mesh.tensor.size > 1 and module.training:
            self._model.streams.advance()
            self._stream.enter_context(self._model.streams.piece(mesh.data.rank, 0))

    def leave(self, arguments: Any, output: Any) -> Any:
        self._depth -= 1
        if self._depth:
            return output
        self._stream.close()
        # Only a pipeline cuts the graph between a direct call's inputs and its output.
        inputs = arguments if self._model.plan.pipeline else ()
        return unrecorded(output, self._model.module, inputs) if self._model.divides_rows else output

    def _meet_peers(self, inputs: Mapping[str, Any]) -> None:
        """Wait on the host for the ranks that this call needs, so that a missing one is named and not just awaited."""
        model, mesh = self._model, self._model.mesh
        if not (model.plan.divides_weights or model.is_sharded):
            return
        # A rank that is in no call of ours, such as one in `dist.barrier`, cannot be told from one that is late.
        reminder = threading.Timer(PATIENCE_SECONDS, warnings.warn, [f"Waiting for other ranks. {_NEEDS_ALL}"])
        reminder.start()
        try:
            for group in (mesh.tensor, mesh.pipeline):
                check_same_inputs(group, inputs)
            for group in (mesh.expert, mesh.shards) if model.is_sharded else (mesh.expert,):
                group.host.barrier()
        except OutOfStep as error:
            raise OutOfStep(_NEEDS_ALL) from error
        finally:
            reminder.cancel()


def _enter(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    if guard := vars(module).get("_direct_calls"):
        guard.enter(module, args, kwargs)


def _leave(module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
    return guard.leave((args, kwargs), output) if (guard := vars(module).get("_direct_calls")) else output
