"""What a user's `loss_fn` may do while it runs: not use a shard of a weight, nor a graph that has been cut."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from parallelx.errors import UserError
from parallelx.parallel.model import ParallelModel
from parallelx.parallel.training.step import READS_WEIGHTS, LossFunction
from parallelx.utils.hooks import graph_nodes, nodes_behind
from parallelx.utils.scopes import binding, temporarily
from parallelx.utils.trees import named_tensors, tensors

_SHAPE_ONLY = ("__get__", "size", "dim", "numel", "__len__", "is_floating_point")
_BETWEEN_OUTPUTS = (
    "loss_fn takes the gradient of output.{of} with respect to output.{by}, and no graph joins them where the batch is "
    "divided. Call the model and backward() yourself, on the tensor axis alone."
)
_RUNNING: contextvars.ContextVar["_LossGuard | None"] = contextvars.ContextVar("running", default=None)


def guarded(loss_fn: LossFunction, model: ParallelModel) -> LossFunction:
    """`loss_fn`, refusing to read a shard. The step itself finds trained weights, but frozen ones leave no trace."""

    @functools.wraps(loss_fn, updated=())
    def call(output: Any, batch: Any) -> Any:
        guard = _LossGuard(model, output)
        # The loss may call the model, and a second pass must still draw the masks of the first.
        with temporarily(model.streams, calls=model.streams.calls), binding(_RUNNING, guard), guard:
            return loss_fn(output, batch)

    return call


@contextlib.contextmanager
def model_call() -> Iterator[bool]:
    """The context of a split model's own call, which may read shards. Yields whether a `loss_fn` made that call."""
    is_in_loss = _RUNNING.get() is not None
    with binding(_RUNNING, None):
        yield is_in_loss


class _LossGuard(TorchFunctionMode):
    def __init__(self, model: ParallelModel, output: Any) -> None:
        super().__init__()
        self._outputs = named_tensors(output)
        placement = model.placement
        is_all = model.plan.pipeline or model.is_sharded
        names = [name for name, place in placement.places.items() if is_all or place.is_cut]
        self._shards = {_memory(placement.parameter(name)) for name in names} - {0}

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.grad and _RUNNING.get() is self:
            self._check_gradient(*args[:2])
        elif getattr(func, "__name__", "") == "backward" and _RUNNING.get() is self:
            self._check_gradient(args[0], [value for _, value in self._outputs if value.retains_grad])
        if _RUNNING.get() is not self or self._shards.isdisjoint(map(_memory, tensors((args, kwargs)))):
            return func(*args, **kwargs)
        # PEFT's `disable_adapter` freezes and unfreezes.
        if func in (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__):  # type: ignore[attr-defined]
            return func(*args, **kwargs)
        if getattr(func, "__name__", "") in _SHAPE_ONLY and not tensors(result := func(*args, **kwargs)):
            return result
        raise UserError(READS_WEIGHTS)

    def _check_gradient(self, of: Any, by: Any) -> None:
        """Refuse a gradient that leads from one output to another, where the step has handed over copies of them."""
        wanted, reached = graph_nodes(by), set(nodes_behind(of))
        outputs = {node: (path, value) for path, value in self._outputs for node in graph_nodes(value)}
        for node in wanted & outputs.keys():
            path, value = outputs[node]
            before = set(nodes_behind(value))
            for other_path, other in (outputs[each] for each in (reached & outputs.keys()) - before):
                # Only the model's loss is computed from its logits.
                may_follow = path[0] != "logits" or not other.ndim
                if may_follow and node not in nodes_behind(other):
                    raise UserError(_BETWEEN_OUTPUTS.format(of=other_path[0], by=path[0]))


def _memory(tensor: torch.Tensor) -> int:
    """The address of the tensor's storage, which its views share."""
    plain = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
    return plain.untyped_storage().data_ptr() if plain.layout == torch.strided else 0
