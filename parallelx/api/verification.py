"""`model.verify`: the verdict on a user's own model, loss and batch."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from parallelx.api.guards.model_guard import ON_CALL
from parallelx.api.stand_ins import StandIn, UsersLoss
from parallelx.data.batch import Batch
from parallelx.data.splitting import join_batches
from parallelx.errors import UserError, first_line
from parallelx.models.randomness import Randomness, batch_norms, set_training
from parallelx.models.structure import adapter_state, restore_modes_by, transformers_model
from parallelx.parallel.data import local
from parallelx.parallel.dropout import generator_states, set_generator_states
from parallelx.parallel.training.loss_state import LossState
from parallelx.parallel.training.optimizer import LossScaler
from parallelx.parallel.training.step import LossFunction
from parallelx.result import RankUsage, Result
from parallelx.utils.environment import device_name
from parallelx.utils.gpu import is_gpu
from parallelx.utils.hooks import graph_nodes, other_leaves
from parallelx.utils.internals import LOSS_FUNCTION
from parallelx.utils.memory import peak_bytes
from parallelx.utils.scopes import binding
from parallelx.utils.trees import map_tensors
from parallelx.verdict.compare.outputs import outputs_of
from parallelx.verdict.compare.replicas import check_replicas
from parallelx.verdict.judge import run_judge_in_memory
from parallelx.verdict.record.micro_batches import join_recordings
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.record.recorder import Recorder, Recording
from parallelx.verdict.record.sampling import LogitSketch, sketching_logits
from parallelx.verdict.record.step import FORWARD, LOSS, NORM, Call, StepRecord, copy_inputs, section_of
from parallelx.verdict.reference.budget import ReferenceBudget
from parallelx.verdict.reference.model import Mode, Precision, main_dtype
from parallelx.verdict.reference.reference import Reference
from parallelx.verdict.reference.row_parts import rows_of
from parallelx.verdict.reference.size import ReferenceSize


@dataclass
class Verifier:
    """One call of `verify`. All ranks run the split model; the first then runs the reference and tells the others."""

    # A GuardedModel.
    model: Any
    # What this rank was given; and each data rank's own rows, or the one batch that all were given.
    batch: Mapping[str, Any]
    batches: list[Batch]
    # All those rows as one batch.
    whole: Batch
    loss_fn: LossFunction | None
    accumulate: int
    autocast: torch.dtype | None
    # The model, and then any other split ones that its loss has called, such as a teacher.
    _called: list[Any] = field(default_factory=list)
    # Whether the whole backward starts from the outputs of the recorded micro-batches.
    _replays_backward: bool = True
    _replaced_kernels: list[str] = field(default_factory=list)

    def run(self, undo: contextlib.ExitStack) -> Result:
        """The verdict. `undo` gets what puts the generators and the state of the user's losses back."""
        world, device, usage = self.model.mesh.world, self.model.mesh.device, self._usage()
        undo.callback(set_generator_states, generator_states(device), device)
        # Each run of the user's losses finds their state as it is now.
        self._loss_state = LossState(self.loss_fn, copies_tensors=True)
        undo.callback(self._loss_state.restore)
        settings = vars(transformers_model(self.model.module))
        if own_function := settings.get(LOSS_FUNCTION):
            undo.callback(settings.update, {LOSS_FUNCTION: own_function})
            settings[LOSS_FUNCTION] = _always_from_its_present_state(own_function, undo)
            # It is called outside the micro-batches.
            self._replays_backward = False
        folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="parallelx-verify-")))
        actual = Observation(folder if world.rank == 0 else None)
        with contextlib.ExitStack() as after_step, binding(ON_CALL, functools.partial(self._note_call, after_step)):
            self._note_call(after_step, self.model)
            _record_weights(self.model, actual)
            recording = self._observe(actual, folder)
        records = [actual]
        for number, teacher in enumerate(self._called[1:]):
            records.append(Observation(folder / f"teacher-{number}" if world.rank == 0 else None))
            _record_weights(teacher, records[-1])
        share_a_disk = all(path.exists() for path in world.gather_objects(folder))
        if not all(world.gather_objects(share_a_disk)):
            recording.take_along()
        own_trained = {name for name, each in self.model.module.named_parameters() if each.requires_grad}
        report = Observation(None, fingerprints=actual.fingerprints), recording, own_trained, usage
        ranks, recordings, trained, usages = map(list, zip(*world.gather_objects(report), strict=True))
        result = None
        if world.rank == 0:
            result = self._judge(records, recordings, set().union(*trained), folder)
            if len(ranks) > 1:
                result.checks.append(check_replicas(ranks))
            result.ranks = usages
            result.conclude()
        return world.gather_objects(result)[0]

    def _note_call(self, undo: contextlib.ExitStack, model: Any) -> None:
        """Switch a model's randomness off at its first call. `undo` restores that, its modes, gradients and buffers."""
        if model in self._called:
            return
        self._called.append(model)
        module = model.module
        model.original.check()
        model.original.fixed_rates.attach(module)
        randomness = Randomness(module)
        undo.callback(randomness.switch, on=True)
        undo.callback(setattr, model.streams, "calls", model.streams.calls)
        restore_modes_by(undo, module)
        for parameter in module.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
        for buffer in module.buffers():
            undo.callback(torch.no_grad()(buffer.copy_), buffer.clone())
        randomness.switch(on=False)
        set_training(module, module.training)

    def _usage(self) -> RankUsage:
        mesh = self.model.mesh
        held = sum(local(parameter).nbytes for parameter in self.model.module.parameters())
        usage = RankUsage(mesh.world.rank, str(mesh.device), held, peak_bytes(mesh.device))
        usage.device_name, usage.transport = device_name(mesh.device), mesh.transport
        return usage

    @property
    def _loss_scale(self) -> float:
        return LossScaler.for_autocast(self.autocast).scale

    @property
    def _logit_sketch(self) -> LogitSketch | None:
        return LogitSketch.for_batch(self.whole, transformers_model(self.model.module).config)

    def _observe(self, actual: Observation, folder: Path) -> Recording:
        """Run a forward and a step. Each gets a copy of the batch, since a model may write into what it is given."""
        model, mesh, scale = self.model, self.model.mesh, self._loss_scale
        recorder = Recorder(
            model.module,
            folder / "modules",
            modules=lambda name: not name or model.computes(name),
            routers=model.computes,
            watch=model.watch,
            stores=mesh.tensor.rank == mesh.context.rank == 0,
            data_rank=mesh.data.rank,
            stage=mesh.pipeline.rank,
        )
        autocast = torch.autocast(mesh.device.type, self.autocast, enabled=self.autocast is not None)
        with recorder.watching(FORWARD, modules=False), torch.no_grad(), autocast:
            with sketching_logits(model.module, self._logit_sketch):
                output = model(**map_tensors(torch.clone, self.batch) | {"return_dict": True}, gather=True)
            for name, value in outputs_of(output, self.whole.rows, self._logit_sketch).items():
                actual.record(name, value)
                actual.values.setdefault("outputs", []).append(name)
        del output, value
        with recorder.watching(section_of(1), modules=True, gradients=True):
            loss_fn = self.loss_fn and self._unrecorded(self.loss_fn, recorder)
            options: dict[str, Any] = {"accumulate": self.accumulate, "autocast": self.autocast, "loss_scale": scale}
            loss = model.step(map_tensors(torch.clone, self.batch), loss_fn, **options)
        actual.record_all("grad", ((name, gradient / scale) for name, gradient in model.whole_gradients()))
        norm = model.clip_grad_norm_(None, loss_scale=scale)
        for name, number in ((LOSS, loss), (NORM, norm)):
            actual.record(name, number, store=False)
            actual.values[name] = float(number)
        return recorder.recording

    def _unrecorded(self, loss_fn: LossFunction, recorder: Recorder) -> LossFunction:
        """The loss, whose own calls of the model are no micro-batches. On a single rank it may also read weights."""
        weights = set(self.model.module.parameters())

        @functools.wraps(loss_fn, updated=())
        def call(output: Any, batch: Any) -> Any:
            given = graph_nodes(output)
            with recorder.paused():
                loss = loss_fn(output, batch)
            if not weights.isdisjoint(other_leaves(loss, given)):
                self._replays_backward = False
            return loss

        return call

    def _judge(
        self, records: list[Observation], recordings: list[Recording], trained: set[str], folder: Path
    ) -> Result:
        """Replay on the plain model and compare. An error there becomes a verdict, as the other ranks wait for one."""
        model, result = self.model, Result("pass")
        try:
            with contextlib.ExitStack() as patches:
                for each in reversed(self._called):
                    patches.enter_context(each.original.code.restored())
                references = self._references(records, trained, folder)
                record = self._step_record(records[0], recordings)
                run_judge_in_memory(references, lambda judge: judge.step(record)).conclude(result)
        except UserError as error:
            result.verdict, result.reason = "error", str(error)
        except Exception as error:
            result.verdict, result.reason = "error", f"The unsplit model cannot run this batch ({first_line(error)})."
        if model.module.training and (Randomness(model.module) or batch_norms(model.module)):
            result.notes.append("Dropout was off, and batch norm used its running statistics, on both sides.")
        result.notes += model.original.fixed_rates.notes()
        for name in sorted(set(self._replaced_kernels)):
            result.notes.append(f"In the high-precision reference, torch's own operators took the place of {name}.")
        return result

    def _step_record(self, actual: Observation, recordings: list[Recording]) -> StepRecord:
        module, traces, batch = self.model.module, join_recordings(recordings), copy_inputs(self.whole)
        mode = Mode(module.training, self.autocast, adapter_state(module))
        return StepRecord(
            1,
            [Call(batch, mode, loss=actual.values[LOSS], traces=traces.get(section_of(1), []))],
            actual.readers("grad"),
            norm=actual.values[NORM],
            loss_scale=self._loss_scale,
            forward=Call(
                batch, mode, actual.outputs(), traces=traces.get(FORWARD, []), logit_sketch=self._logit_sketch
            ),
            replays_backward=self._replays_backward,
            is_models_loss=self.loss_fn is None,
        )

    def _references(self, records: list[Observation], trained: set[str], folder: Path) -> list[Reference]:
        """The model as it was handed in, with the recorded weights; and likewise each one that its loss calls."""
        model, device = self.model, self.model.mesh.device
        meta = model.original.as_recorded(records[0], trained)
        settings = vars(transformers_model(meta))
        settings.pop(LOSS_FUNCTION, None)
        if own_function := vars(transformers_model(model.module)).get(LOSS_FUNCTION):
            settings[LOSS_FUNCTION] = own_function
        dtype = self.autocast or main_dtype(meta)
        is_tf32 = dtype == torch.float32 and is_gpu(device) and torch.backends.cuda.matmul.fp32_precision == "tf32"
        rounding = torch.float16 if is_tf32 else dtype
        loss = UsersLoss(self.loss_fn, self._loss_state, self._loss_batches(), self.whole.config)

        def build(budget: ReferenceBudget, precision: Precision) -> StandIn:
            plain = StandIn(model, meta, records[0], precision, budget, folder, loss)
            for teacher, record in zip(self._called[1:], records[1:], strict=True):
                frozen = teacher.original.as_recorded(record, trained=set())
                plain.teachers.append(StandIn(teacher, frozen, record, precision, budget, folder, loss))
            plain.replaced_kernels = self._replaced_kernels
            return plain

        return [
            Reference(
                functools.partial(build, budget), dtype, rounding, budget, folder, model.mesh.layout.fault_factors
            )
            for budget in ReferenceSize(meta, self.whole).budgets_for_script(device, dtype)
        ]

    def _loss_batches(self) -> list[dict[str, Any]]:
        """The batches for the reference to take its loss on, or none if that is the joined batch.

        Padding can change a loss, so local batches of unequal length stay apart unless the step joined them too.
        """
        filled = [batch for batch in self.batches if batch.rows]
        if self.model.joined_last_batch or len({rows_of(batch).shape[1:] for batch in filled}) == 1:
            return []
        # The model's own loss knows what to count, and padding on the right moves no token.
        return [dict(each) for each in (filled if self.loss_fn else [join_batches(filled, pad_left=False)])]


def _record_weights(model: Any, record: Observation) -> None:
    record.record_all("weight", model.whole_parameters())
    record.record_all("buffer", model.placement.whole_buffers())


def _always_from_its_present_state(function: Callable, undo: contextlib.ExitStack) -> Callable:
    state = LossState(function, copies_tensors=True)
    undo.callback(state.restore)

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        state.restore()
        return function(*args, **kwargs)

    return call
