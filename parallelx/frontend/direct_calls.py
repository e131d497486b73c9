"""Guards calls of `model.module` itself, which go past the model that `parallelize` returned."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from parallelx.frontend.agreement import check_same_inputs
from parallelx.frontend.inputs import named_arguments
from parallelx.frontend.unrecorded import unrecorded
from parallelx.models.structure import transformers_model
from parallelx.parallel.model import ParallelModel
from parallelx.training.step import refuse_on_one_stage


class DirectCalls:
    """Such a call runs on the rows that it is given. Ranks that share the model must give it the same ones and draw
    the same masks, and no data or pipeline rank gets gradients from it."""

    def __init__(self, model: ParallelModel, check: Callable[[Mapping[str, Any]], None]) -> None:
        self._model, self._check = model, check
        self._depth = 0
        self._stream = contextlib.ExitStack()
        for module in {model.module, transformers_model(model.module)} if model.mesh.world.size > 1 else ():
            vars(module)["_direct_calls"] = self
            module.register_forward_pre_hook(_enter, with_kwargs=True, prepend=True)
            module.register_forward_hook(_leave, always_call=True)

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
        for group in (mesh.tensor, mesh.pipeline):
            check_same_inputs(group, inputs)
        if mesh.tensor.size > 1 and module.training:
            self._model.streams.advance()
            self._stream.enter_context(self._model.streams.piece(mesh.data.rank, 0))

    def leave(self, output: Any) -> Any:
        self._depth -= 1
        if self._depth:
            return output
        self._stream.close()
        return unrecorded(output, self._model.module) if self._model.divides_rows else output


def _enter(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    if guard := vars(module).get("_direct_calls"):
        guard.enter(module, args, kwargs)


def _leave(module: nn.Module, _: Any, output: Any) -> Any:
    return guard.leave(output) if (guard := vars(module).get("_direct_calls")) else output
