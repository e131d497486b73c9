"""Guards calls of `model.module` itself, which go past the model that `parallelize` returned."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from parallelx.errors import UserError
from parallelx.frontend.agreement import require_same
from parallelx.frontend.inputs import named_arguments
from parallelx.frontend.loss_rules import model_call
from parallelx.frontend.own_backward import prepare_backward
from parallelx.frontend.shard_guard import guards_are_lifted, guards_lifted
from parallelx.frontend.unrecorded import unrecorded
from parallelx.models.structure import ancestors, transformers_model
from parallelx.parallel.comm.attendance import wait_for_all
from parallelx.parallel.comm.recovery import can_recover, failing_together
from parallelx.parallel.model import ParallelModel
from parallelx.training.step import refuse_on_one_stage
from parallelx.utils.internals import in_backward
from parallelx.utils.scopes import temporarily

_NEEDS_ALL = (
    "model.module holds only a part of the model, so a call of it needs the ranks that hold the rest, and they "
    "have not come. Call it on every rank, after a dist.barrier() if some are much later, and use the output on those "
    "that want it."
)
_DIFFERENT_INPUTS = (
    "Ranks that hold parts of one model called it with different inputs. Call what parallelize returned: it keeps "
    "their samples alike, and can give each data rank its own rows."
)

# If set, it is told of each call of a split model or of its modules.
ON_CALL: contextvars.ContextVar[Callable[[Any], None] | None] = contextvars.ContextVar("on call", default=None)


class DirectCalls:
    """Hooks on `model.module` that check each direct call, which runs undivided on the rows that it is given.

    All ranks that hold parts of one copy of the model must make the call, and tensor and pipeline ranks must give it
    the same rows. Its output has gradients only under a purely tensor-parallel layout.
    """

    def __init__(self, model: ParallelModel, check: Callable[[Mapping[str, Any]], None]) -> None:
        self._model, self._check = model, check
        self._depth = 0
        self._stream = contextlib.ExitStack()
        if model.mesh.world.size > 1:
            for module in {model.module, transformers_model(model.module)}:
                vars(module)["_direct_calls"] = self
                module.register_forward_pre_hook(_enter, with_kwargs=True, prepend=True)
                module.register_forward_hook(_leave, with_kwargs=True, always_call=True)
        if model.plan.divides_weights or model.is_sharded:
            self._wrap_calls()

    def __reduce__(self) -> tuple:
        """A copy of a whole model is a plain model, with no guard."""
        return type(None), ()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """For the calls that the split model makes itself. A pipeline ends those early, past the closing hook."""
        self._announce()
        with temporarily(self, _depth=self._depth + 1):
            yield

    def enter(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self._depth += 1
        refuse_on_one_stage()
        if self._depth > 1:
            return
        self._announce()
        inputs, mesh = named_arguments(module, args, kwargs), self._model.mesh
        self._check(inputs)
        for group in (mesh.tensor, mesh.pipeline):
            require_same(group, inputs, _DIFFERENT_INPUTS)
        if mesh.tensor.size > 1 and module.training:
            self._model.streams.advance()
            self._stream.enter_context(self._model.streams.seeded(mesh.data.rank, 0))

    def leave(self, arguments: Any, output: Any) -> Any:
        self._depth -= 1
        if self._depth:
            return output
        self._stream.close()
        if not self._model.divides_rows:
            return prepare_backward(self._model, output)
        # Only a pipeline cuts the graph between a direct call's inputs and its output.
        inputs = arguments if self._model.plan.pipeline else ()
        return unrecorded(output, self._model.module, inputs)

    def _announce(self) -> None:
        if on_call := ON_CALL.get():
            on_call(self._model)

    def _wrap_calls(self) -> None:
        """Wrap the calls of the model, and of its parts with shards. FSDP's hooks come before any of ours."""
        model = self._model
        wholes, places = {model.module, transformers_model(model.module)}, model.placement.places
        shards = [place for place in places.values() if place.is_cut or model.is_sharded]
        parts = {part for place in shards for name in place.names for part in ancestors(name.rpartition(".")[0])}
        for name, module in model.module.named_modules():
            if module in wholes:
                vars(module)["_call_impl"] = functools.partial(self._call_whole, module._call_impl)
            elif name in parts:
                vars(module)["_call_impl"] = functools.partial(self._call_part, name, module._call_impl)

    def _call_whole(self, call: Callable, /, *args: Any, **kwargs: Any) -> Any:
        if can_recover():
            # A `loss_fn` may make this call, unless it would give the output to the last stage alone.
            with contextlib.nullcontext() if self._model.plan.pipeline else model_call():
                return call(*args, **kwargs)
        model, mesh, calls = self._model, self._model.mesh, self._model.streams.calls
        peers = [mesh.tensor, mesh.pipeline, mesh.expert]
        if model.is_sharded:
            peers += [mesh.shards, mesh.expert_copies.shards]
        for group in dict.fromkeys(peers):
            wait_for_all(group, _NEEDS_ALL)
        with guards_lifted():
            try:
                with failing_together(*peers, among_all=False):
                    return call(*args, **kwargs)
            except Exception:
                model.streams.calls = calls
                model.data_axis.abandon()
                raise

    def _call_part(self, name: str, call: Callable, /, *args: Any, **kwargs: Any) -> Any:
        self._announce()
        if guards_are_lifted() or in_backward():
            return call(*args, **kwargs)
        if self._model.is_sharded:
            raise UserError(
                f"FSDP gathers the weights of {name} only in a call of the whole model. Call that, with "
                "output_hidden_states=True for what lies inside it."
            )
        with guards_lifted():
            return call(*args, **kwargs)


def _enter(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    if guard := vars(module).get("_direct_calls"):
        guard.enter(module, args, kwargs)


def _leave(module: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
    return guard.leave((args, kwargs), output) if (guard := vars(module).get("_direct_calls")) else output
