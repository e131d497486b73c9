"""`model.verify`: the verdict on a user's own model, loss and batch."""

import collections
import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from parallelx.data.batch import Batch
from parallelx.data.joining import join_batches
from parallelx.errors import Unsupported, UserError, first_line
from parallelx.measure.environment import device_name
from parallelx.measure.memory import peak_bytes
from parallelx.models.randomness import Randomness, batch_norms, set_training
from parallelx.models.structure import transformers_model
from parallelx.parallel.data_parallel import local
from parallelx.parallel.dropout import generator_states, set_generator_states
from parallelx.parallel.model import ParallelModel
from parallelx.result import RankUsage, Result
from parallelx.training.loss_scale import LossScaler
from parallelx.training.loss_state import LossState
from parallelx.training.step import LossFunction
from parallelx.utils.gpu import is_gpu
from parallelx.utils.internals import LOSS_FUNCTION
from parallelx.utils.trees import map_tensors
from parallelx.verify.observation import Observation
from parallelx.verify.one_step import STEP, judge_one_step
from parallelx.verify.outputs import FORWARD, record_outputs
from parallelx.verify.own_model import Original, OwnPlainModel
from parallelx.verify.pieces import join_recordings
from parallelx.verify.record import Recorder, Recording
from parallelx.verify.replay import Replayer
from parallelx.verify.replicas import check_replicas
from parallelx.verify.row_parts import rows_of
from parallelx.verify.tolerance import Tolerance


@dataclass
class Verifier:
    """One call of `verify`. All ranks run the split model; the first then runs the reference and tells the others."""

    model: ParallelModel
    original: Original
    # What this rank was given; and each data rank's own rows, or the one batch that all were given.
    batch: Mapping[str, Any]
    batches: list[Batch]
    # All those rows as one batch.
    whole: Batch
    loss_fn: LossFunction | None
    accumulate: int
    autocast: torch.dtype | None

    def run(self) -> Result:
        """Every call of the user's losses finds their state as it is now, and so does the user afterwards."""
        settings = vars(transformers_model(self.model.module))
        with contextlib.ExitStack() as undo:
            if self.loss_fn:
                self.loss_fn = _always_from_its_present_state(self.loss_fn, undo)
            if own_function := settings.get(LOSS_FUNCTION):
                undo.callback(settings.update, {LOSS_FUNCTION: own_function})
                settings[LOSS_FUNCTION] = _always_from_its_present_state(own_function, undo)
            return self._run()

    def _run(self) -> Result:
        self.original.check()
        self.original.follow_adapters(self.model.module)
        self.original.fixed_rates.attach(self.model.module)
        world, result, usage = self.model.mesh.world, None, self._usage()
        with tempfile.TemporaryDirectory(prefix="parallelx-verify-") as name:
            folder = Path(name)
            ours = Observation(folder if world.rank == 0 else None)
            with _left_as_it_was(self.model):
                recording = self._observe(ours, folder)
            share_a_disk = all(path.exists() for path in world.gather_objects(folder))
            if not all(world.gather_objects(share_a_disk)):
                recording.file.take_along()
            trained = {name for name, each in self.model.module.named_parameters() if each.requires_grad}
            reports = world.gather_objects((Observation(None, fingerprints=ours.fingerprints), recording, trained))
            usages = world.gather_objects(usage)
            if world.rank == 0:
                result = self._judge(ours, folder, *map(list, zip(*reports, strict=True)))
                result.ranks = usages
            return world.gather_objects(result)[0]

    def _usage(self) -> RankUsage:
        mesh = self.model.mesh
        held = sum(local(parameter).nbytes for parameter in self.model.module.parameters())
        usage = RankUsage(mesh.world.rank, str(mesh.device), held, peak_bytes(mesh.device))
        usage.device_name, usage.transport = device_name(mesh.device), mesh.transport
        return usage

    @functools.cached_property
    def _weight_dtype(self) -> torch.dtype:
        sizes: collections.Counter[torch.dtype] = collections.Counter()
        for place in self.model.placement.places.values():
            sizes[place.dtype] += place.shape.numel() * place.dtype.is_floating_point
        return sizes.most_common(1)[0][0]

    @property
    def _rounding(self) -> torch.dtype:
        is_tf32 = is_gpu(self.model.mesh.device) and torch.backends.cuda.matmul.allow_tf32
        own = self.autocast or self._weight_dtype
        return torch.float16 if is_tf32 and own == torch.float32 else own

    @property
    def _loss_scale(self) -> float:
        return LossScaler.for_autocast(self.autocast).scale

    def _observe(self, ours: Observation, folder: Path) -> Recording:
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
        ours.record_all("weight", model.whole_parameters())
        ours.record_all("buffer", model.placement.whole_buffers())
        autocast = torch.autocast(mesh.device.type, self.autocast, enabled=self.autocast is not None)
        with recorder.watching(FORWARD, modules=False), torch.no_grad(), autocast:
            output = model(**{**self.batch, "return_dict": True}, gather=True)
            record_outputs(ours, output, self.whole.rows)
        del output
        with recorder.watching(STEP, modules=True, gradients=True):
            options: dict[str, Any] = {"accumulate": self.accumulate, "autocast": self.autocast, "loss_scale": scale}
            loss = model.step(self.batch, self.loss_fn, **options)
        ours.record_all("grad", ((name, gradient / scale) for name, gradient in model.whole_gradients()))
        norm = model.clip_grad_norm_(None, loss_scale=scale)
        for name, number in (("loss", loss), ("gradient norm", norm)):
            ours.record(name, number, store=False)
            ours.values[name] = float(number)
        return recorder.recording

    def _judge(
        self, ours: Observation, folder: Path, ranks: list[Observation], recordings: list[Recording], trained: list[set]
    ) -> Result:
        """Replay on the plain model and compare. An error there becomes a verdict, as the other ranks wait for one."""
        layout, device, result = self.model.mesh.layout, self.model.mesh.device, Result("error")
        own_function = vars(transformers_model(self.model.module)).get(LOSS_FUNCTION)
        states = generator_states(device)
        replaced: set[str] = set()

        def build(is_truth: bool, wider: torch.dtype | None) -> OwnPlainModel:
            own = self._weight_dtype
            # A float64 model is its own truth, and float32 shows its noise.
            dtype = wider if wider and is_truth != (own == torch.float64) else own
            # With no wider dtype, the noise is that of nudging the weights.
            jitter = torch.finfo(self._rounding).eps if wider is None and not is_truth else 0.0
            dtypes = dict.fromkeys([own, torch.float32], dtype) if dtype != own else {}
            copy = self.original.build(ours.readers("weight"), ours.readers("buffer"), dtypes)
            for name, parameter in copy.named_parameters():
                parameter.requires_grad_(any(name in names for names in trained))
            vars(transformers_model(copy)).pop(LOSS_FUNCTION, None)
            vars(transformers_model(copy)).update({LOSS_FUNCTION: own_function} if own_function else {})
            autocast = None if is_truth and wider else self.autocast
            mode, batches = self.model.module.training, self._loss_batches()
            plain = OwnPlainModel(copy, device, dtype, autocast, self._counted_loss, mode, jitter, batches, is_truth)
            replaced.update(plain.replaced_kernels)
            return plain

        is_coarse = (self.autocast or self._weight_dtype).itemsize == 2
        wider = torch.float32 if is_coarse or self._weight_dtype == torch.float64 else torch.float64
        for dtype in (wider, None):
            replayer = Replayer(
                functools.partial(build, wider=dtype),
                Tolerance.of(self._rounding),
                join_recordings(recordings),
                folder,
                ranks=layout.fault_factors,
                rounding=self._rounding,
            )
            batch = map_tensors(torch.Tensor.cpu, dict(self.whole))
            try:
                # A replaced `loss_function` is called outside the pieces, so their backward cannot be replayed.
                found = judge_one_step(ours, replayer, batch, self._rounding, self._loss_scale, not own_function)
            except Exception as error:
                known = isinstance(error, UserError | Unsupported)
                result.verdict = "unsupported" if isinstance(error, Unsupported) else "error"
                result.reason = str(error) if known else f"The plain model cannot run this batch ({first_line(error)})."
                continue
            if dtype is None:
                found.notes.append("The model or its loss fails in a wider dtype, so rounding is judged in its own.")
            result = found
            break
        set_generator_states(states, device)
        result.checks += [check_replicas(ranks)] if len(ranks) > 1 else []
        if self.model.module.training and (Randomness(self.model.module) or batch_norms(self.model.module)):
            result.notes.append("Dropout was off, and batch norm used its running statistics, on both sides.")
        result.notes += self.original.fixed_rates.notes()
        result.notes += [
            f"In the wider reference, torch's own operators took the place of {name}." for name in sorted(replaced)
        ]
        result.conclude()
        return result

    def _loss_batches(self) -> list[dict[str, Any]]:
        """The batches for the reference to take its loss on, or none if that is the joined batch.

        Padding can change a loss, so local batches of unequal length stay apart unless the step joined them too.
        """
        filled = [batch for batch in self.batches if batch.rows]
        if self.model.joined_last_batch or len({rows_of(batch).shape[1:] for batch in filled}) == 1:
            return []
        # The model's own loss knows what to count, and padding on the right moves no token.
        return [dict(each) for each in (filled if self.loss_fn else [join_batches(filled, pad_left=False)])]

    def _counted_loss(self, output: Any, batch: dict[str, Any]) -> tuple[torch.Tensor, Any]:
        loss = output["loss"] if self.loss_fn is None else self.loss_fn(output, Batch(batch, self.whole.config))
        return (loss[0], float(loss[1])) if isinstance(loss, tuple | list) else (loss, 1)


def _always_from_its_present_state(function: Callable, undo: contextlib.ExitStack) -> Callable:
    state = LossState(function, copies_tensors=True)
    undo.callback(state.restore)

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        state.restore()
        return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def _left_as_it_was(model: ParallelModel) -> Iterator[None]:
    """Switch randomness off; afterwards put back that, the modes, the gradients, the buffers and the generators."""
    module, device = model.module, model.mesh.device
    modes = [(each, each.training) for each in module.modules()]
    gradients = [(each, each.grad) for each in module.parameters()]
    copies = [(buffer, buffer.clone()) for buffer in module.buffers()]
    randomness, states, calls = Randomness(module), generator_states(device), model.streams.calls
    try:
        randomness.switch(on=False)
        set_training(module, module.training)
        yield
    finally:
        for each, mode in modes:
            each.training = mode
        randomness.switch(on=True)
        with torch.no_grad():
            for tensor, values in copies:
                tensor.copy_(values)
        for parameter, gradient in gradients:
            parameter.grad = gradient
        model.streams.calls = calls
        set_generator_states(states, device)
