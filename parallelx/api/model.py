"""A split model in a user's hands. No reference watches its steps, so it refuses what would be silently wrong."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from parallelx.api.guards import agreement, generation, loss_rules, model_guard, parameter_hooks
from parallelx.api.guards.divisibility import Divisibility, Division
from parallelx.api.guards.inputs import InputRules, check_step_arguments, named_arguments
from parallelx.api.guards.model_guard import DirectCalls
from parallelx.api.guards.optimizers import WatchedParameters
from parallelx.api.guards.outputs import Refusing, mark_missing_cache, unrecorded
from parallelx.api.guards.parameter_hooks import prepare_backward
from parallelx.api.guards.shard_guard import ShardGuard, guards_lifted
from parallelx.api.stand_ins import Original
from parallelx.api.verification import Verifier
from parallelx.checkpoint.state import save_checkpoint
from parallelx.data.batch import Batch, ModelInputs
from parallelx.data.splitting import DividedBatch, keep_whole, split_batch
from parallelx.errors import Refused, Unsupported, UserError
from parallelx.models.structure import transformers_model
from parallelx.models.weights import WeightSource
from parallelx.parallel.comm.recovery import can_recover, failing_together
from parallelx.parallel.data.axis import autocast_dtype
from parallelx.parallel.mesh import Mesh
from parallelx.parallel.model import ParallelModel, Purpose, on_all_ranks
from parallelx.parallel.placement import Placement
from parallelx.parallel.training.model_loss import ModelLoss
from parallelx.parallel.training.step import LossFunction, refuse_on_one_stage
from parallelx.planning.plan import Plan
from parallelx.result import Result
from parallelx.utils.trees import map_tensors
from parallelx.verdict.reference.snapshot import CodeSnapshot

_DIFFERENT_LOSS_PARAMETERS = (
    "loss_fn has parameters that differ between the ranks. Use the same seed on every rank when you create them."
)


class GuardedModel(ParallelModel):
    """What `parallelize` returns. Attributes that it lacks, such as `config`, are those of `module`."""

    # The first thing that Trainer and DistributedDataParallel each read.
    hf_device_map = _ddp_params_and_buffers_to_ignore = model_guard.OTHER_TRAINERS
    __deepcopy__ = Refusing("A split model cannot be copied. Copy it before parallelize, and split both.")

    def __init__(
        self,
        module: Any,
        plan: Plan,
        mesh: Mesh,
        weights: WeightSource,
        example: ModelInputs,
        *,
        batches: str,
        activation_checkpointing: bool,
    ) -> None:
        divisibility = Divisibility(module, example)
        original = Original(module, example, CodeSnapshot())
        unsplit_parameters = list(module.parameters())
        order = {
            each: {name: value.requires_grad for name, value in each.named_parameters("", False, False)}
            for each in module.modules()
        }
        super().__init__(module, plan, mesh, weights, activation_checkpointing=activation_checkpointing)
        self._divisibility, self._example, self.original = divisibility, example, original
        self._is_local = batches == "local"
        self._rules = InputRules(self, example)
        self._direct_calls = DirectCalls(self, self._check_direct_call)
        self.seed_dropout(int(mesh.world.broadcast(torch.randint(2**31, (1,)), 0)))
        if self.is_partial:
            model_guard.guard_split_model(self)
        self._guard = ShardGuard(self, order)
        kept = set(self.module.parameters())
        replaced = [each for each in unsplit_parameters if each.is_meta or (self.is_sharded and each not in kept)]
        self._remember(replaced=replaced)

    @property
    def data_rank(self) -> int:
        """With `data_size`, what a DistributedSampler takes as `rank` and `num_replicas`."""
        return self.mesh.data.rank

    @property
    def data_size(self) -> int:
        return self.mesh.data.size

    @on_all_ranks
    def forward(self, *args: Any, gather: bool = False, **inputs: Any) -> Any | None:
        """The output for this data rank's rows, on the last stage; with `gather`, for all rows on every rank."""
        inputs = named_arguments(self.module, args, inputs)
        with self._calling(("forward", gather), inputs) as is_in_loss:
            if not self.divides_rows:
                return prepare_backward(self, super().forward(**inputs))
            returns_dict = inputs.pop("return_dict", None)
            # A loss needs an output for the rows that it passed, whichever rank it runs on.
            gather = gather or (is_in_loss and not self._is_local)
            output = super().forward(gather=gather, **self._rules.for_microbatches(inputs))
            output = self._pipeline.share(output) if is_in_loss and self._pipeline and not gather else output
        output = mark_missing_cache(unrecorded(output, self.module, inputs))
        as_tuple = not (self.module.config.return_dict if returns_dict is None else returns_dict)
        return output.to_tuple() if as_tuple and output is not None else output

    @on_all_ranks
    def generate(self, *args: Any, gather: bool | None = None, **arguments: Any) -> Any:
        """transformers' own `generate`, for the rows that were passed: all, or with local batches this rank's."""
        arguments = generation.named_arguments(self.module, args, arguments)
        gather = not self._is_local if gather is None else gather
        generation.check_arguments(self, arguments)
        with self._calling(("generate", gather), arguments):
            if self._is_local and self.data_size > 1:
                with generation.own_generator_kept(self.mesh):
                    return generation.generate_local(self, arguments, gather=gather)
            obstacle = generation.obstacle_to_dividing(self, arguments) if self.data_size > 1 else None
            _warn_of(obstacle)
            output = self.generate_rows(arguments, gather=gather, rows="whole" if obstacle else "divided")
        return mark_missing_cache(output) if self.data_size > 1 else output

    def step(
        self,
        batch: Mapping[str, Any],
        loss_fn: LossFunction | None = None,
        *,
        accumulate: int = 1,
        autocast: torch.dtype | None = None,
        loss_scale: float = 1.0,
    ) -> torch.Tensor:
        """`ParallelModel.step`, after a check of the arguments and that all ranks make the same call."""
        options: dict[str, Any] = {"accumulate": accumulate, "autocast": autocast, "loss_scale": loss_scale}
        try:
            with self.together():
                check_step_arguments(batch, loss_fn, **options)
                with self._calling(("step", loss_fn is None, *options.values()), batch):
                    self._rules.check_trainable(batch, is_divided=self.divides_rows or accumulate > 1)
                    inputs, guarded = self._rules.for_microbatches(batch), loss_fn and loss_rules.guarded(loss_fn, self)
                    with parameter_hooks.hooks_held_back(self):
                        loss = super().step(inputs, guarded, **options)
                if own := self._training_step.loss_parameters:
                    agreement.require_same(self.mesh.world, {"parameters": own}, _DIFFERENT_LOSS_PARAMETERS)
                self._guard.set_gradients(are_there=True)
        except Exception:
            # Each rank got to another point. An optimizer that steps all the same must find nothing to apply.
            for parameter in [*self.module.parameters(), *self._training_step.loss_parameters]:
                parameter.grad = None
            raise
        return loss

    def whole_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        """A copy of each unsplit parameter, so that a user who keeps them has the weights of one moment."""
        return ((name, value.clone()) for name, value in super().whole_parameters())

    @on_all_ranks
    def verify(
        self,
        batch: Mapping[str, Any],
        loss_fn: LossFunction | None = None,
        *,
        accumulate: int = 1,
        autocast: torch.dtype | None = None,
    ) -> Result:
        """The verdict on a forward and a `step` of this batch, on every rank. The model is left as it was.

        The reference is the model as it was handed in, with today's weights.
        """
        check_step_arguments(batch, loss_fn, accumulate, autocast)
        autocast = autocast or autocast_dtype(self.mesh.device)
        self.begin("verify", loss_fn is None, accumulate, autocast, inputs=batch)
        is_trained = any(each.requires_grad for each in self.module.parameters())
        if loss_fn is None and not any(self.mesh.world.gather_objects(is_trained)):
            raise UserError("verify takes a training step, and all weights are frozen. Verify before you freeze them.")
        with torch.inference_mode(False):
            batch = map_tensors(lambda tensor: tensor.clone() if tensor.is_inference() else tensor, dict(batch))
        own = self._batch(batch)
        batches = agreement.gather_batches(own, self.mesh) if self._is_local else [own]
        if not any(each.rows for each in batches):
            raise UserError("The batch has no rows to verify. Pass the keyword arguments of one call of the model.")
        with (
            # The reference must choose its modes for itself.
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self.mesh.device.type, enabled=False),
            contextlib.ExitStack() as undo,
            self._training_step.undone_by(undo),
        ):
            parameter_hooks.take_out_updating_hooks(self, undo)
            undo.callback(self._mark_expert_load())
            undo.callback(self._guard.set_gradients, are_there=self._guard.has_gradients)
            return Verifier(self, batch, batches, self._join(batches), loss_fn, accumulate, autocast).run(undo)

    def save_pretrained(self, folder: Path | str, *, safe_serialization: bool = True) -> None:
        if not safe_serialization:
            raise UserError("A split model is saved as safetensors only. Drop safe_serialization=False.")
        save_checkpoint(self, folder)

    def begin(self, *call: Any, inputs: Mapping[str, Any] | None = None) -> None:
        """Check that all ranks are in this call, and that the model is still the one that was split."""
        refuse_on_one_stage()
        stepped = self._watched.stepped
        self._watched.stepped = None if stepped is None else False
        call = (call, self.module.training)
        hooked = parameter_hooks.hooked_shards(self)
        agreement.check_agreement(
            self.mesh, call, inputs or {}, is_local=self._is_local, stepped=stepped, hooked=hooked
        )
        self.data_axis.reshard()
        if (now := model_guard.structure_of(self)) != self._structure:
            if self.is_partial:
                model_guard.refuse_change(self._structure, now)
            # Every rank has the whole model, so it is enough to start over from the first one's.
            agreement.copy_from_first_rank(self.module.to(self.mesh.device), self.mesh)
            self._divisibility = Divisibility(self.module, self._example)
            self.original = Original(self.module, self._example, self.original.code)
            self.placement = Placement(self.module, self.plan, self.mesh)
            self._remember(replaced=[])
        if not self.plan.pipeline:
            self.placement.follow_dtypes()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it does on all, and all can continue. In it the shards are plain tensors."""
        is_nested = can_recover()
        calls = self.streams.calls
        take_back_load = self._mark_expert_load()
        with guards_lifted():
            try:
                with failing_together(self.mesh.world):
                    yield
            except Exception:
                if not is_nested:
                    take_back_load()
                    self._start_over(calls)
                raise

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "_structure" not in vars(self):
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Setting `loss_function` or `generation_config` here must reach the model that uses it."""
        is_ours = name.startswith("_") or name in vars(self) or name in self._modules or hasattr(type(self), name)
        if not is_ours and "_structure" in vars(self) and hasattr(transformers_model(self.module), name):
            return setattr(transformers_model(self.module), name, value)
        return super().__setattr__(name, value)

    @contextlib.contextmanager
    def _calling(self, call: tuple, inputs: Mapping[str, Any]) -> Iterator[bool]:
        """The checks around a call of the model. Yields whether the call comes from a `loss_fn`."""
        with loss_rules.model_call() as is_in_loss:
            self.begin(*call, inputs=inputs)
            self._rules.check(inputs, is_local=self._is_local)
            with as_user_errors(), self._direct_calls.suspended():
                yield is_in_loss

    def _start_over(self, calls: int) -> None:
        """Forget what the ranks may have got differently far with in a call that has failed."""
        self.streams.calls = calls
        self._watched.stepped = None if self._watched.stepped is None else False
        self.data_axis.abandon()
        self._training_step.forget()
        self._divisibility.forget()
        if self._schedule:
            self._schedule.forget()

    def _mark_expert_load(self) -> Callable[[], None]:
        return self._experts.mark_load() if self._experts else lambda: None

    def _whole(self, call: str, select: Callable) -> Iterator[tuple[str, torch.Tensor]]:
        """The user's code runs between two tensors, so each is gathered in a call of its own."""
        with self.together():
            tensors = super()._whole(call, select)

        @on_all_ranks
        def take(_: ParallelModel) -> tuple[str, torch.Tensor] | None:
            return next(tensors, None)

        return iter(lambda: take(self), None)

    def _join(self, batches: list[Batch]) -> Batch:
        return agreement.join_local(batches, self._divisibility)

    def _check_direct_call(self, inputs: Mapping[str, Any]) -> None:
        if self.is_partial and (now := model_guard.structure_of(self)) != self._structure:
            model_guard.refuse_change(self._structure, now)
        self._rules.check(inputs, is_local=False)

    def _remember(self, *, replaced: list[Any]) -> None:
        """Record the model's parameters and structure as they are now, for later calls to be checked against."""
        self._watched = WatchedParameters(self, replaced=replaced, placeholders=self._guard.placeholders)
        self._divisibility.accept_changes()
        self._structure = model_guard.structure_of(self)

    def _divide(self, batch: Batch, purpose: Purpose) -> tuple[DividedBatch, ModelLoss]:
        rank, ranks = self.data_rank, self.data_size
        is_local = self._is_local and ranks > 1
        can_part = batch.rows > (0 if is_local else 1)
        obstacle = self._rules.obstacle(batch, is_local=is_local) or (None if is_local else batch.indivisible)
        division = self._divisibility.of(batch) if can_part and not obstacle else Division(obstacle=obstacle)
        if is_local:
            divided, division = agreement.divide_local(batch, division, self.mesh, self._join)
            if division.obstacle and purpose == "own rows":
                divided = dataclasses.replace(divided, most_microbatches=1, is_whole=True)
            elif division.obstacle:
                divided = keep_whole(divided.join()[0], rank=rank)
            elif purpose == "all rows":
                divided = divided.join()[1]
        elif division.obstacle or not can_part:
            divided = keep_whole(batch, rank=rank)
        else:
            divided = split_batch(batch, rank=rank, ranks=ranks)
        _warn_of(division.obstacle)
        return divided, ModelLoss(self.module, divided.own, division.reduction)


@contextlib.contextmanager
def as_user_errors() -> Iterator[None]:
    """Raise Unsupported as a UserError too. A script has no verdict that could be `unsupported`."""
    try:
        yield
    except Unsupported as error:
        raise Refused(str(error)) from error


def _warn_of(obstacle: str | None) -> None:
    if obstacle:
        warnings.warn(f"The batch runs whole, not divided among ranks or into micro-batches: {obstacle}.", stacklevel=2)
