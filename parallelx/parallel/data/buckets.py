"""Averages the gradients of replicated weights while the backward runs.

This is DDP's scheme. DDP itself needs one backward of a fixed set of parameters for each forward, which pipelines,
reentrant checkpointing and rows without images do not have.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from parallelx.parallel.comm.averaging import Average, in_buckets
from parallelx.parallel.comm.group import Group
from parallelx.parallel.comm.recovery import can_recover, commit, deferring_failure
from parallelx.utils.scopes import temporarily


class GradientBuckets:
    """Starts each bucket's average as soon as the step's last backward has completed its gradients.

    All ranks start the same buckets in the same order: that in which the last step completed them. A bucket takes
    its gradients away from the parameters, so whatever is added to one later is seen, and is averaged at the end.
    """

    def __init__(self, model: nn.Module, group: Group, covers: Callable[[str], bool], *, overlaps: bool) -> None:
        """For the parameters whose names it `covers`. Unless it `overlaps`, all buckets wait for the step's end."""
        self._model, self._group, self._covers, self._overlaps = model, group, covers, overlaps
        self._turns: dict[str, float] = {}
        self.in_last_backward = False
        self._reset()

    @contextlib.contextmanager
    def reducing(self) -> Iterator[None]:
        """Wraps all backward passes of a step. When it ends, every gradient is averaged."""
        trained = {
            name: each for name, each in self._model.named_parameters() if each.requires_grad and self._covers(name)
        }
        # In the order in which the last step completed them. Ties, and so the first step, go from last to first.
        order = sorted(trained, key=lambda name: -self._turns.get(name, 0))[::-1]
        # A rank that waits in NCCL cannot be told of a failure, so a rank that has failed still sends every bucket.
        owes_buckets = self._group.uses_nccl and self._overlaps and can_recover()
        if owes_buckets:
            commit(self._group)
        self._waiting.extend(in_buckets([trained[name] for name in order]))
        # On autograd's nodes: a hook on the parameter itself would keep a pipeline from deferring its gradient.
        nodes = {parameter: get_gradient_edge(parameter).node for parameter in trained.values()}
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._reset)
            for parameter, node in nodes.items():
                cleanup.enter_context(node.register_hook(functools.partial(self._accumulated, parameter)))
            with deferring_failure() if owes_buckets else contextlib.nullcontext():
                yield
            self._finish(trained)

    @contextlib.contextmanager
    def last_backward(self, *, of_rank: bool = True) -> Iterator[None]:
        """Wraps the last backward of a pipeline stage, or of the model.

        Buckets start only from the last one `of_rank`. A rank that waited for its data peers while it still had a
        stage to run could hold up the very stages that those peers wait for.
        """
        self._may_start = of_rank and self._overlaps
        with temporarily(self, in_last_backward=True):
            self._start_complete_buckets()
            yield

    def complete(self, parameter: torch.Tensor) -> None:
        """Note that nothing more is expected to be added to the parameter's gradient in this step."""
        self._complete.setdefault(parameter, len(self._complete))
        self._start_complete_buckets()

    def _accumulated(self, parameter: torch.Tensor, _: Any, gradients: tuple[torch.Tensor | None, ...]) -> None:
        if self.in_last_backward and gradients[0] is not None:
            self.complete(parameter)

    def _start_complete_buckets(self) -> None:
        # From the end, where a bucket's last gradient to arrive usually is.
        while self._may_start and self._waiting and all(map(self._complete.__contains__, reversed(self._waiting[0]))):
            self._start(self._waiting.popleft())

    @torch.no_grad()
    def _start(self, bucket: list[torch.Tensor]) -> None:
        self._used.update(parameter for parameter in bucket if parameter.grad is not None)
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in bucket]
        for parameter in bucket:
            parameter.grad = None
        self._started.append((bucket, Average(gradients, self._group)))

    @torch.no_grad()
    def _finish(self, trained: dict[str, nn.Parameter]) -> None:
        while self._waiting:
            self._start(self._waiting.popleft())
        parameters: list[torch.Tensor] = list(trained.values())
        own = [
            [each in self._used or each.grad is not None for each in parameters],
            [each.grad is not None for each in parameters],
            [self._complete.get(each, len(parameters)) for each in parameters],
        ]
        users, late, turns = self._group.host.all_reduce(torch.tensor(own, dtype=torch.int64)).tolist()
        self._turns = dict(zip(trained, turns, strict=True))
        for bucket in in_buckets([each for each, ranks in zip(parameters, late, strict=True) if ranks]):
            self._start(bucket)
        used = {each for each, ranks in zip(parameters, users, strict=True) if ranks}
        while self._started:
            bucket, average = self._started.popleft()
            for parameter, gradient in zip(bucket, average.result(), strict=True):
                if parameter.grad is not None:
                    parameter.grad += gradient
                elif parameter in used:
                    # Fused optimizers need a gradient to be laid out as its parameter is.
                    is_plain = parameter.is_contiguous()
                    parameter.grad = gradient if is_plain else torch.empty_like(parameter).copy_(gradient)

    def _reset(self) -> None:
        self._may_start = False
        self._waiting: collections.deque[list[torch.Tensor]] = collections.deque()
        self._started: collections.deque[tuple[list[torch.Tensor], Average]] = collections.deque()
        # Each parameter's place in the order of completion.
        self._complete: dict[torch.Tensor, int] = {}
        self._used: set[torch.Tensor] = set()
