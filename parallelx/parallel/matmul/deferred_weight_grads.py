"""Defers the matmuls that compute linear layers' weight gradients.

Micro-batch by micro-batch, autograd would allocate a whole gradient for each weight, fill it from a few rows, and add
it to the sum. In a pipeline the rows wait until there are enough for one efficient matmul straight into the sum.
Under a tensor split the matmuls wait for the next all-reduce, and run while that does.
"""

import collections
import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from parallelx.models.structure import ancestors, block_names, output_dim
from parallelx.parallel.data.buckets import GradientBuckets
from parallelx.parallel.matmul import MatmulKernels
from parallelx.utils.scopes import temporarily

_ENOUGH_ROWS = 512
_STAYS_DENSE = "_gradient_stays_dense"


class DeferredWeightGrads:
    """Queues the inputs and output gradients of linear layers, and computes weight gradients from them in batches.

    With `on_request`, no weight gradient is computed during the backward, only by `flush`.
    """

    def __init__(self, model: nn.Module, *, on_request: bool, matmul: MatmulKernels | None = None) -> None:
        self.on_request = on_request
        self._matmul = matmul or MatmulKernels()
        self._waiting: dict[torch.Tensor, list[tuple[torch.Tensor, torch.Tensor]]] = collections.defaultdict(list)
        self._buckets: GradientBuckets | None = None
        self.is_paused = False
        # The weights whose last rows in this step have come.
        self._ending: set[torch.Tensor] = set()
        self._layers = [module for module in model.modules() if output_dim(module) is not None]
        blocks = set(block_names(model))
        self._embeddings = [
            module
            for name, module in model.named_modules()
            if isinstance(module, nn.Embedding) and blocks.isdisjoint(ancestors(name))
        ]

    @contextlib.contextmanager
    def collecting(self, buckets: GradientBuckets | None = None) -> Iterator[None]:
        """Defer weight gradients while the block runs. When it ends, every parameter's `grad` is complete.

        `buckets` are told of each gradient that is complete before that.
        """
        self._buckets = buckets
        # An embedding's gradient is a few rows. On a GPU, summing those would make the host wait.
        sparse = [
            embedding
            for embedding in self._embeddings
            if can_defer(embedding.weight) and embedding.weight.is_cpu
            if not (embedding.sparse or embedding.scale_grad_by_freq or _STAYS_DENSE in vars(embedding))
        ]
        try:
            self._switch(sparse, on=True)
            yield
            self.flush(least_rows=0)
        finally:
            self._switch(sparse, on=False)
            self._waiting.clear()
            self._ending.clear()
        for embedding in sparse:
            if embedding.weight.grad is not None:
                embedding.weight.grad = embedding.weight.grad.to_dense()

    def paused(self) -> contextlib.AbstractContextManager:
        """Queue nothing during a forward and its loss. A backward in there is the user's own `autograd.grad`."""
        return temporarily(self, is_paused=True)

    def add(self, weight: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        """Queue `left.T @ right` to be added to the weight's gradient."""
        # Compute before queueing, so that the last micro-batch's matmul waits for the step's end and holds up no stage.
        if not self.on_request:
            self._compute(weight, _ENOUGH_ROWS)
        self._waiting[weight].append((left, right))
        if self._buckets and self._buckets.in_last_backward:
            self._ending.add(weight)
        if not self.on_request and len(left) >= _ENOUGH_ROWS:
            self._compute(weight, _ENOUGH_ROWS)

    def flush(self, least_rows: int = _ENOUGH_ROWS) -> None:
        """Compute the queued gradient of each weight that has at least `least_rows` rows waiting."""
        for weight in list(self._waiting):
            self._compute(weight, least_rows)

    @torch.no_grad()
    def _compute(self, weight: torch.Tensor, least_rows: int) -> None:
        if sum(len(left) for left, _ in self._waiting[weight]) < least_rows:
            return
        sides = zip(*self._waiting.pop(weight), strict=True)
        left, right = (parts[0] if len(parts) == 1 else torch.cat(parts) for parts in sides)
        if weight.grad is not None and not weight.grad.is_sparse:
            self._matmul.add_to(weight.grad, left.T, right)
        else:
            gradient = self._matmul.multiply(left.T, right).to(weight.dtype)
            weight.grad = gradient if weight.grad is None else gradient.add_(weight.grad)
        if self._buckets and weight in self._ending:
            self._buckets.complete(weight)

    def _switch(self, embeddings: list[nn.Embedding], *, on: bool) -> None:
        for layer in self._layers:
            layer.__dict__["deferred_grads"] = self if on else None
        for embedding in embeddings:
            embedding.sparse = on


def keep_gradients_dense(model: nn.Module) -> None:
    """For a model whose embeddings are compiled. A sparse gradient's size would depend on the tokens."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            vars(module)[_STAYS_DENSE] = True


def can_defer(weight: torch.Tensor) -> bool:
    """Whether the weight's gradient may be deferred.

    A weight with a hook, or one computed from another, must get its gradient from autograd.
    """
    has_hooks = weight._backward_hooks or weight._post_accumulate_grad_hooks
    return type(weight) is nn.Parameter and weight.requires_grad and not has_hooks
