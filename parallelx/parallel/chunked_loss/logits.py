"""Logits that are computed only if the model does something with them other than its cross-entropy."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from parallelx.models.calls import map_outputs
from parallelx.models.cut import Cut, spans
from parallelx.models.structure import is_plain_linear, output_dim, transformers_model
from parallelx.parallel.chunked_loss.cross_entropy import NO_TARGET, HeadSpec, cross_entropies, summed_cross_entropy
from parallelx.parallel.context.partition import ContextPartition, with_backward
from parallelx.parallel.context.shard import SequenceShard
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.tensor.collectives import Collectives
from parallelx.planning.plan import TensorPlan
from parallelx.utils.hooks import has_users_hooks, replace_forward
from parallelx.utils.internals import LOSS_FUNCTION
from parallelx.utils.lazy import LazyTensor, whole
from parallelx.utils.trees import tensors

# With numbers for any other operands, these treat each logit alone.
_TRANSFORMS = {"mul", "__mul__", "__rmul__", "div", "__truediv__", "tanh", "sigmoid", "float", "double", "to"}


def chunkable_head(model: nn.Module) -> Any:
    """The layer that makes the model's logits, if it is just a matmul; otherwise None."""
    head = transformers_model(model).get_output_embeddings()
    return head if isinstance(head, nn.Module) and is_plain_linear(head) and output_dim(head) == 0 else None


class ChunkedLoss:
    """Has a model's head return `LazyLogits`. Make it before the head is split, and call `accept_head` after."""

    def __init__(self, model: nn.Module, plan: TensorPlan | None, mesh: Mesh) -> None:
        self._model, self._mesh = model, mesh
        self._head = chunkable_head(model)
        # One object for all steps: a model that is compiled whole would compile anew for each new `forward`.
        self._lazy_forward = self._forward
        self._cut: Cut | None = None
        if plan and self._head:
            for name, cut in plan.cuts().items():
                if name.endswith(".weight") and model.get_submodule(name.removesuffix(".weight")) is self._head:
                    self._cut = cut
        # A user's plan may cut the head in any way, and only an even cut is chunked.
        if self._cut and self._cut != Cut.even(0, self._cut.size, mesh.tensor.size):
            self._head = None

    def accept_head(self, collectives: Collectives | None) -> None:
        """Note the head's `forward` after the split. One that replaces it later is the user's, and is not bypassed."""
        self._collectives = collectives if self._cut else None
        self._accepted = self._head and (self._head.forward, type(self._head).forward)

    @contextlib.contextmanager
    def in_place_of_logits(self, most_targets: Callable[[], int | None]) -> Iterator[None]:
        """For calls of the model whose loss alone is wanted. Where it was computed in chunks, `logits` is empty.

        `most_targets` gives a bound on the running call's targets, if the host has one.
        """
        if not self._can_chunk():
            yield
            return
        self._plain_forward, self._most_targets = self._head.forward, most_targets
        # Before FSDP's hook, which frees the head's weight.
        with replace_forward(self._head, self._lazy_forward), self._model.register_forward_hook(_finish, prepend=True):
            yield

    def _can_chunk(self) -> bool:
        inner = transformers_model(self._model)
        if not (self._head and self._mesh.layout.chunked_loss and self._head is inner.get_output_embeddings()):
            return False
        # A user's loss function, hook or `forward` may read the logits.
        has_own_forward = (self._head.forward, type(self._head).forward) != self._accepted
        return not (LOSS_FUNCTION in vars(inner) or has_users_hooks(self._model) or has_own_forward)

    def _forward(self, input: torch.Tensor) -> torch.Tensor:
        head, device = self._head, input.device.type
        # Chunking allocates a whole weight gradient, which is larger than a short micro-batch's logits.
        is_deferred = self._mesh.pipeline.size > 1 and vars(head).get("deferred_grads")
        is_short = is_deferred and input.numel() < input.shape[-1] ** 2
        if torch.compiler.is_compiling() or is_short or input.ndim < 2:
            return self._plain_forward(input)
        is_cast = torch.is_autocast_enabled(device) and input.dtype != torch.float64
        dtype = torch.get_autocast_dtype(device) if is_cast else input.dtype
        cut = self._cut or Cut.even(0, len(head.weight), 1)
        collectives = self._collectives
        first = cut.ranges[collectives.rank if collectives else 0][0][0]
        peers = collectives.group if collectives else None
        settings = HeadSpec(dtype, first, max(cut.widths), peers, self._mesh.matmul, most_targets=self._most_targets())
        return LazyLogits.of(_HeadCall(input, head.weight, head.bias, settings, cut, collectives, self._mesh))


@dataclasses.dataclass
class _HeadCall:
    """One call of the head."""

    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    head: HeadSpec
    cut: Cut
    collectives: Collectives | None
    mesh: Mesh
    # The last loss that was computed in chunks.
    total: torch.Tensor | None = None
    was_computed: bool = False

    def logits(self) -> torch.Tensor:
        hidden = self._entered(self.hidden)
        with torch.autocast(hidden.device.type, enabled=False):
            given = (None if each is None else each.to(self.head.dtype) for each in (self.weight, self.bias))
            shard = nn.functional.linear(hidden.to(self.head.dtype), *given)  # type: ignore[arg-type]
        return self.collectives.gather_from_tensor_ranks(shard, self.cut.widths) if self.collectives else shard

    @torch.no_grad()
    def some_logits(self, select: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        """The logits of the hidden states that `select` picks."""
        hidden, dtype = select(whole(self._entered(self.hidden))), self.head.dtype
        with torch.autocast(hidden.device.type, enabled=False):
            shard = self.mesh.matmul.multiply(hidden.flatten(0, -2).to(dtype), self.weight.to(dtype).T)
        shard = (shard if self.bias is None else shard + self.bias.to(dtype)).unflatten(0, hidden.shape[:-1])
        return self.collectives.gather_from_tensor_ranks(shard, self.cut.widths) if self.collectives else shard

    def summed_loss(self, targets: torch.Tensor, transforms: tuple[Callable, ...]) -> torch.Tensor:
        """`targets` has an entry for each hidden state."""
        (rows, own), head = self._own_rows(len(targets)), dataclasses.replace(self.head, transforms=transforms)
        self.total = self._from_all_context_ranks(
            summed_cross_entropy(rows, self.weight, self.bias, targets[own], head)
        )
        return self.total

    def losses(self, targets: torch.Tensor, transforms: tuple[Callable, ...]) -> torch.Tensor:
        """Like `summed_loss`, with one for each hidden state."""
        (rows, own), head = self._own_rows(len(targets)), dataclasses.replace(self.head, transforms=transforms)
        losses = cross_entropies(rows, self.weight, self.bias, targets[own], head)
        losses = self._from_all_context_ranks(losses.new_zeros(len(targets)).index_copy(0, own, losses))
        self.total = losses.sum()
        return losses

    def _own_rows(self, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        """This context rank's hidden states, and their numbers among all."""
        hidden, context = self.hidden, self.mesh.context
        numbers = torch.arange(count, device=hidden.device)
        if isinstance(hidden, SequenceShard) and isinstance(hidden.partition, ContextPartition) and hidden.is_intact:
            own = hidden.partition.take(numbers.view(hidden.shape[:-1]), hidden.along + 1).flatten()
            return self._entered(hidden.part).flatten(0, -2), own
        span = slice(*spans(count, context.size)[context.rank])
        return self._entered(hidden).flatten(0, -2)[span], numbers[span]

    def _from_all_context_ranks(self, term: torch.Tensor) -> torch.Tensor:
        context = self.mesh.context
        if context.size == 1:
            return term
        # All context ranks compute the same from here on, so summing their gradients needs no collective.
        return with_backward(term, lambda own: context.all_reduce(own.clone()), lambda grad: grad * context.size)

    def _entered(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.collectives.copy_to_tensor_ranks(hidden) if self.collectives else whole(hidden)


class LazyLogits(LazyTensor):
    """Follows what the model does to its logits, as long as that is to scale, cap, cast, slice or reshape them."""

    head_call: _HeadCall
    transforms: tuple[Callable, ...]
    # For each vector of logits, the number of the hidden state that it comes from.
    origins: torch.Tensor
    _make: Callable[[], torch.Tensor]
    _derived: list[weakref.ref]

    @classmethod
    def of(cls, head_call: _HeadCall) -> "LazyLogits":
        hidden = head_call.hidden
        operands = tensors([hidden, head_call.weight, head_call.bias])
        trains = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
        carrier = torch.empty(0, dtype=head_call.head.dtype, device=hidden.device, requires_grad=trains)
        origins = torch.arange(hidden.shape[:-1].numel(), device=hidden.device).view(hidden.shape[:-1])
        return cls._with(carrier, head_call, origins, head_call.head.dtype, (), head_call.logits)

    @classmethod
    def _with(
        cls, carrier: Any, head_call: _HeadCall, origins: Any, dtype: Any, transforms: Any, make: Any
    ) -> "LazyLogits":
        lazy = cls.around(carrier, (*origins.shape, head_call.cut.size), dtype)
        lazy.head_call, lazy.origins, lazy.transforms = head_call, origins, transforms
        lazy._make, lazy._derived = make, []
        return lazy

    def compute(self) -> torch.Tensor:
        self.head_call.was_computed = True
        return self._make()

    def whole(self) -> torch.Tensor:
        if self.computed is not None:
            return super().whole()
        values = super().whole()
        # The model may write into these values later, which must not change what it has derived from them so far.
        for reference in self._derived:
            if (derived := reference()) is not None and derived.computed is None:
                derived.whole()
        return values

    def defer(self, func: Callable, name: str, args: tuple, kwargs: dict[str, Any]) -> torch.Tensor | None:
        if self.head_call.was_computed or not args or args[0] is not self:
            return None
        if func is nn.functional.cross_entropy:
            return self._cross_entropy(args[1], **kwargs)
        if len(tensors((args, kwargs))) > 1:
            return None

        def apply(values: torch.Tensor) -> torch.Tensor:
            return func(values, *args[1:], **kwargs)

        if name in _TRANSFORMS:
            sample = torch.empty(0, dtype=self.dtype, device=self.device)
            if (result := apply(sample)) is sample:
                return self
            is_alike = result.device == sample.device and result.is_floating_point()
            return self._then(apply, self.origins, result.dtype, (*self.transforms, apply)) if is_alike else None
        if name == "contiguous":
            return self._then(apply, self.origins, self.dtype, self.transforms)
        if name in ("view", "reshape", "flatten"):
            result = apply(self.outline)
            if result.shape[-1:] == self.shape[-1:] and result.dtype == self.dtype:
                return self._then(apply, self.origins.reshape(result.shape[:-1]), self.dtype, self.transforms)
        if name == "__getitem__" and isinstance(args[1], tuple):
            is_sliced = all(isinstance(each, slice) or each is Ellipsis for each in args[1])
            if is_sliced and (spread := apply(self.origins[..., None].expand(self.shape))).shape[-1] == self.shape[-1]:
                return self._then(apply, spread[..., 0], self.dtype, self.transforms)
        return None

    def _then(self, apply: Callable, origins: torch.Tensor, dtype: torch.dtype, transforms: Any) -> "LazyLogits":
        derived = self._with(self.carrier, self.head_call, origins, dtype, transforms, lambda: apply(self.whole()))
        self._derived.append(weakref.ref(derived))
        return derived

    def _cross_entropy(self, target: torch.Tensor, *, ignore_index: int, reduction: str, **options: Any) -> Any:
        is_plain = not options.pop("label_smoothing", 0) and all(value is None for value in options.values())
        has_classes = target.dtype == torch.int64 and target.shape == self.shape[:1] and self.ndim == 2
        if not (is_plain and has_classes and reduction in ("mean", "sum", "none")):
            return None
        counts = target != ignore_index
        is_known = ((target >= 0) & (target < self.shape[1])) | ~counts
        torch._assert_async(is_known.all(), f"A label is out of bounds for the model's {self.shape[1]} classes.")
        targets = target.new_full([self.head_call.hidden.shape[:-1].numel()], NO_TARGET)
        targets.scatter_(0, self.origins, target.where(counts, NO_TARGET))
        if reduction == "none":
            total = self.head_call.losses(targets, self.transforms)[self.origins]
        else:
            total = self.head_call.summed_loss(targets, self.transforms)
        if reduction == "mean":
            # As in torch, a mean over no targets is NaN and has a gradient of zero.
            total = (total / counts.sum().clamp(min=1)).where(counts.any(), torch.nan)
        return total if torch.is_autocast_enabled(target.device.type) else total.to(self.dtype)


def _finish(_module: nn.Module, _inputs: Any, output: Any) -> Any:
    def finished(_path: str, value: torch.Tensor) -> torch.Tensor:
        if not isinstance(value, LazyLogits):
            return value
        total = value.head_call.total
        # Empty, but a backward from it still reaches every layer.
        return value.whole() if total is None or value.head_call.was_computed else total.view(1)[:0].clone()

    return map_outputs(finished, output)
