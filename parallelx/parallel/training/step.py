"""One forward and backward over a divided batch, with the gradients that one device would have for the whole.

A loss that is a sum over micro-batches takes one pass. Any other takes two: get its inputs without gradients,
differentiate it whole, then run each micro-batch backward from its part of that gradient.
"""

import contextlib
import contextvars
import functools
import inspect
import numbers
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol

import torch
from torch import nn

from parallelx.config.schema import Layout
from parallelx.data.batch import Batch
from parallelx.data.splitting import DividedBatch, MicroBatch
from parallelx.errors import NoLabels, UserError
from parallelx.models.calls import forward_parameters
from parallelx.models.structure import restore_modes_by, transformers_model
from parallelx.parallel.training.loss_state import STATEFUL, LossState, RefusingToRead, adds_up, changes_its_answer
from parallelx.parallel.training.model_loss import MicroBatchResult, ModelLoss
from parallelx.utils.hooks import graph_nodes, other_leaves
from parallelx.utils.memory import is_out_of_memory
from parallelx.utils.scopes import binding, temporarily
from parallelx.utils.trees import map_tensors, named_tensors, tensors

# Returns (total, count) for any rows, or one tensor for the whole batch.
LossFunction = Callable[[Any, Batch], torch.Tensor | tuple[torch.Tensor, Any]]
# Called with a micro-batch's index and its output, on the rank that has that output.
OnOutput = Callable[[int, Any], Any]


class PassRunner(Protocol):
    """How an engine runs micro-batches. All ranks call each method together."""

    # What the engine multiplies every loss by, so that 16-bit gradients do not underflow.
    loss_scale: float

    def infer(self, microbatches: list[MicroBatch], keep: OnOutput) -> tuple[list[Any], int]:
        """Forward without gradients. Returns `keep` of all data ranks' micro-batches, and where this rank's start."""

    def train(self, microbatches: list[MicroBatch], loss: OnOutput) -> None:
        """Forward and backward. The gradients become those of the sum of all ranks' losses."""

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Add up the values of the ranks that get outputs."""

    def scale_gradients(self, factor: float) -> None: ...

    def computing_loss(self) -> contextlib.AbstractContextManager:
        """The autocast and the random stream for a loss that every rank computes alike."""


NO_LOSS = "The model returned no loss. Put labels in the batch, or pass a loss_fn."
READS_WEIGHTS = (
    "loss_fn reaches the model's weights other than through `output`, and a rank has only a part of them or of the "
    "rows. Ask for what it needs as an output (output_hidden_states=True), and leave penalties to weight decay."
)
_ON_ONE_STAGE = contextvars.ContextVar("on one stage", default=False)


def refuse_on_one_stage() -> None:
    """Raise if a loss that runs on the last stage alone is about to start a collective.

    The step catches that, and computes such a loss on all ranks, in two passes.
    """
    if _ON_ONE_STAGE.get():
        raise UserError("Only the last pipeline stage is here, and the others would never join this call.")


class TrainingStep:
    """Runs the steps of one model, and remembers which of the user's losses need two passes."""

    def __init__(self, model: nn.Module, layout: Layout, device: torch.device) -> None:
        self._model, self._layout, self._device = model, layout, device
        self._needs_whole_batch: set[Hashable] = set()
        # Those that have been a sum for a whole step, and kept no state.
        self._sums: set[Hashable] = set()
        # The last loss's own parameters, such as a learned temperature.
        self.loss_parameters: list[torch.Tensor] = []
        self._undo: contextlib.ExitStack | None = None
        # Whether the last step ran all data ranks' rows as one batch.
        self.was_joined = False

    def __call__(
        self,
        passes: PassRunner,
        batch: DividedBatch,
        count: int,
        own_loss: ModelLoss,
        loss_fn: LossFunction | None = None,
    ) -> torch.Tensor:
        """Run this rank's rows in `count` micro-batches. Returns the whole batch's loss."""
        self.loss_parameters, self.was_joined = [], batch.is_whole
        is_undivided = self._layout.data == self._layout.pipeline == count == 1
        if loss_fn is None:
            if own_loss.reduction != "sum" and not batch.count(own_loss.reduction):
                raise NoLabels("The batch has no labels to train on: all are -100.")
            if is_undivided or batch.is_whole or not own_loss.needs_whole_batch:
                return self._weighted(passes, batch, count, own_loss)
        elif is_undivided:
            return self._undivided(passes, batch, loss_fn)
        elif not batch.is_whole and _identity(loss_fn) not in self._needs_whole_batch:
            if (loss := self._summed(passes, batch, count, loss_fn)) is None:
                loss = self._whole(passes, batch, count, own_loss, loss_fn)
                self._needs_whole_batch.add(_identity(loss_fn))
            return loss
        return self._whole(passes, batch, count, own_loss, loss_fn)

    def forget(self) -> None:
        """Learn the losses' forms again, after a failure in which only some ranks may have."""
        self._needs_whole_batch, self._sums = set(), set()

    def undone_by(self, undo: contextlib.ExitStack) -> contextlib.AbstractContextManager:
        """Have `undo` give a loss's own parameters back the gradients that the block's steps clear."""
        return temporarily(self, _undo=undo, loss_parameters=self.loss_parameters)

    def _weighted(self, passes: PassRunner, batch: DividedBatch, count: int, own_loss: ModelLoss) -> torch.Tensor:
        """The model's own loss, where that is a mean or a sum."""
        microbatches, total = batch.microbatches(count), self._zeros(1)
        count_all = functools.cache(batch.count)
        weights = [own_loss.weight(microbatch, count_all) for microbatch in microbatches]

        def microbatch_loss(index: int, output: Any) -> torch.Tensor:
            loss = _own_loss(output)
            if not weights[index]:
                return _zero_loss(output)
            total.add_(loss.detach(), alpha=weights[index])
            return loss * weights[index]

        passes.train(microbatches, microbatch_loss)
        return passes.sum(total)[0].float()

    def _undivided(self, passes: PassRunner, batch: DividedBatch, loss_fn: LossFunction) -> torch.Tensor:
        """The user's loss, in either form, where one micro-batch has all rows."""
        microbatches, total = batch.microbatches(1), self._zeros(1)

        def microbatch_loss(_: int, output: Any) -> torch.Tensor:
            given = graph_nodes(output)
            loss = as_scalar(loss_fn(output, microbatches[0].batch))
            self._take_parameters(other_leaves(loss, given), may_read_weights=self._layout.world_size == 1)
            total.add_(loss.detach())
            return loss

        passes.train(microbatches, microbatch_loss)
        return total[0].float()

    def _summed(
        self, passes: PassRunner, batch: DividedBatch, count: int, loss_fn: LossFunction
    ) -> torch.Tensor | None:
        """Try the user's loss on each micro-batch. Returns None, on every rank, if it needs the whole batch."""
        microbatches, sums = batch.microbatches(count), self._zeros(5)
        total, counted, is_no_sum, reads_weights, hides_state = sums
        entries = self._entries_for_the_loss(batch.own) if count > 1 or not batch.is_local else []
        form = _identity(loss_fn), *entries
        is_new = form not in self._sums
        # The real count is known only at the end. This one keeps 16-bit gradients at their usual size until then.
        divisor = batch.count("labels") or 1

        def microbatch_loss(index: int, output: Any) -> torch.Tensor:
            value: Any = None
            # A mean over no targets, times their count, is NaN, and so is its gradient. Testing for that on the host
            # would synchronise, so `_Gate` drops such a gradient on the device.
            is_usable = torch.ones((), dtype=torch.bool, device=self._device)
            given = graph_nodes(output)
            output = map_tensors(lambda each: _Gate.apply(each, is_usable) if each.requires_grad else each, output)
            # Before the loss, which may write into the output.
            given, zero = given | graph_nodes(output), _zero_loss(output)
            state = LossState(loss_fn, copies_tensors=is_new)
            if is_new and index == 0:
                call = functools.partial(self._trial_call, passes, loss_fn, state)
                hides_state.add_(changes_its_answer(call, output, microbatches[0].batch))
                if entries and not adds_up(call, output, microbatches[0].batch, entries):
                    is_no_sum.add_(not microbatches[0].is_filler)
            with self._trying_a_microbatch(state):
                value = loss_fn(output, microbatches[index].batch)
            others = other_leaves(value, given)
            reads_weights.add_(self._has_weight(others))
            if state.has_changed or others or not _is_total_and_count(value):
                state.restore()
                is_no_sum.add_(1)
                return zero
            loss = as_scalar(value[0])
            number = torch.as_tensor(value[1], dtype=torch.float64).view(()).to(self._device, non_blocking=True)
            is_usable.copy_((loss.isfinite() | (number != 0)) & (not microbatches[index].is_filler))
            total.add_(loss.detach().where(is_usable, 0))
            counted.add_(is_usable * number)
            return loss * is_usable / divisor if loss.requires_grad else zero

        passes.train(microbatches, microbatch_loss)
        sums = passes.sum(sums)
        _, counted, is_no_sum, reads_weights, hides_state = sums.tolist()
        if reads_weights:
            raise UserError(READS_WEIGHTS)
        if hides_state:
            raise UserError(STATEFUL)
        if is_no_sum:
            return None
        self._sums.add(form)
        if not counted:
            raise NoLabels("loss_fn counted nothing to train on in the whole batch.")
        if counted != divisor:
            passes.scale_gradients(divisor / counted)
        return (sums[0] / counted).float()

    @contextlib.contextmanager
    def _trying_a_microbatch(self, state: LossState) -> Iterator[None]:
        """A loss of pairs may well fail on a micro-batch. If it fails on the whole batch too, every rank sees that."""
        with contextlib.ExitStack() as undo:
            # A loss that stops half way may have switched a model's adapter or mode, and not yet switched it back.
            for model in (self._model, *state.models):
                restore_modes_by(undo, model)
            try:
                with binding(_ON_ONE_STAGE, self._layout.pipeline > 1):
                    yield
                undo.pop_all()
            except Exception as error:
                # The whole batch would need more still.
                if is_out_of_memory(error):
                    raise

    def _trial_call(
        self, passes: PassRunner, loss_fn: LossFunction, state: LossState, output: Any, batch: Batch
    ) -> Any:
        """What the loss returns, or None if it raises. Its state and its random numbers stay as they were."""
        value = None
        with self._trying_a_microbatch(state), torch.no_grad(), passes.computing_loss():
            value = map_tensors(torch.clone, loss_fn(output, batch.cloned()))
        state.restore()
        return value

    def _entries_for_the_loss(self, batch: Batch) -> list[str]:
        """The tensors that are divided with the rows only because of their length: the model does not name them."""
        known = {*forward_parameters(transformers_model(self._model)), "shift_labels"}
        return [
            name for name in batch if name not in known and torch.is_tensor(batch[name]) and batch.row_dim(name) == 0
        ]

    def _whole(
        self, passes: PassRunner, batch: DividedBatch, count: int, own_loss: ModelLoss, loss_fn: LossFunction | None
    ) -> torch.Tensor:
        """Any loss, in two passes."""
        whole, batch = batch.join()
        self.was_joined = True
        microbatches = batch.microbatches(count)

        def result(index: int, output: Any) -> MicroBatchResult:
            return own_loss.result(microbatches[index], output, only_loss=loss_fn is None)

        def keep(index: int, output: Any) -> MicroBatchResult | None:
            kept = result(index, output)
            return None if microbatches[index].is_filler else kept

        before = LossState(loss_fn, copies_tensors=False).tensors
        with own_loss.deferred():
            results, first = passes.infer(microbatches, keep)
        kept = LossState(loss_fn, copies_tensors=False).tensors.keys() - before.keys()
        results = map_tensors(lambda value: value.detach().requires_grad_(value.is_floating_point()), results)
        with passes.computing_loss(), RefusingToRead(kept) if kept else contextlib.nullcontext():
            # Copies, which the loss may write into as it could into a model's outputs.
            output = own_loss.join([map_tensors(torch.clone, each) for each in results if each is not None])
            loss = _own_loss(output) if loss_fn is None else as_scalar(loss_fn(output, whole.cloned()))
        self._take_parameters(other_leaves(loss, graph_nodes(results)))
        # This also gives a loss's own parameters, such as a learned temperature, their gradients on every rank.
        (loss * passes.loss_scale).backward()
        gradients = [
            {path: value.grad for path, value in named_tensors(each) if value.grad is not None} for each in results
        ]
        used = set().union(*gradients)
        gradients = gradients[first : first + count]
        loss = loss.detach().float()
        del results, output

        def microbatch_loss(index: int, output: Any) -> torch.Tensor:
            terms = []
            # Every micro-batch goes back through the same outputs, since FSDP's ranks must reduce the same layers.
            for path, value in named_tensors(result(index, output)):
                if path in gradients[index] and value.requires_grad:
                    terms.append((_widened(value) * gradients[index][path]).sum() / passes.loss_scale)
                elif path in used and value.requires_grad:
                    terms.append(_zero_loss(value if value.ndim else output))
            return torch.stack(terms).sum() if terms else _zero_loss(output)

        with own_loss.deferred():
            passes.train(batch.microbatches(count), microbatch_loss)
        return loss

    def _take_parameters(self, leaves: list[torch.Tensor], *, may_read_weights: bool = False) -> None:
        """Clear the gradients of the loss's own parameters, as the step does the model's."""
        if self._has_weight(leaves) and not may_read_weights:
            raise UserError(READS_WEIGHTS)
        weights = set(map(id, self._model.parameters())) if leaves else set()
        self.loss_parameters = [leaf for leaf in leaves if id(leaf) not in weights]
        for parameter in self.loss_parameters:
            if self._undo:
                self._undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None

    def _has_weight(self, leaves: list[torch.Tensor]) -> bool:
        return bool(leaves) and not set(map(id, leaves)).isdisjoint(map(id, self._model.parameters()))

    def _zeros(self, count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.float64, device=self._device)


class _Gate(torch.autograd.Function):
    """Passes a tensor on. Its gradient becomes zero if `is_open` has been set to false by the time of the backward."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, is_open: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.is_open = is_open
        # Not a view, which the loss could not write into.
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        return None if gradient is None else gradient.where(ctx.is_open, 0), None


def _own_loss(output: Any) -> torch.Tensor:
    if output.get("loss") is None:
        raise UserError(NO_LOSS)
    return as_scalar(output["loss"])


def _is_total_and_count(value: Any) -> bool:
    """Whether a loss returned (total, count). A count with a gradient makes it a quotient, which is no sum."""
    if not isinstance(value, tuple | list) or len(value) != 2 or not isinstance(value[0], torch.Tensor):
        return False
    count = torch.as_tensor(value[1]) if isinstance(value[1], torch.Tensor | numbers.Real) else None
    return count is not None and value[0].numel() == count.numel() == 1 and not count.requires_grad


def as_scalar(loss: Any) -> torch.Tensor:
    if isinstance(loss, tuple | list) and len(loss) == 2 and isinstance(loss[1], torch.Tensor | numbers.Real):
        loss = as_scalar(loss[0]) / loss[1]
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
        raise UserError(f"A loss must be one number in a tensor, or (total, count); this one is {found}.")
    return _widened(loss).view(())


def _widened(value: torch.Tensor) -> torch.Tensor:
    return value.to(torch.promote_types(value.dtype, torch.float32))


def _zero_loss(output: Any) -> torch.Tensor:
    """A zero that still runs the backward, for the ranks that wait for it. It reads no value, as 0 x NaN is NaN."""
    values = [value for value in tensors(output) if value.is_floating_point()]
    first = max(values, key=lambda value: (value.requires_grad, value.ndim > 0))
    return _widened(first.flatten()[:0].sum())


def _identity(loss_fn: Any) -> Any:
    """A key for a loss function, which stays the same for a lambda or a partial that is made anew in every step."""
    loss_fn = inspect.unwrap(loss_fn)
    while isinstance(loss_fn, functools.partial):
        loss_fn = loss_fn.func
    return getattr(loss_fn, "__code__", type(loss_fn))
