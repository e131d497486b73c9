"""Runs the plain model from what the ranks recorded: their weights, their routing and their modules' outputs.

Every replay runs twice, for the truth and for the noise. Nothing is compared here but the routing.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from parallelx.errors import Unsupported
from parallelx.models.structure import config_of
from parallelx.result import Check
from parallelx.utils import progress
from parallelx.utils.trees import named_tensors
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.compare.modules import ModuleReplay
from parallelx.verdict.compare.outputs import outputs_of, unpadded
from parallelx.verdict.record.micro_batches import MicroBatchTrace, spans_of
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.record.recorder import OutputSample
from parallelx.verdict.record.step import Call, StepPart, StepRecord
from parallelx.verdict.record.tensor_file import LazyTensors, StoredTensor, TensorFile, Tensors
from parallelx.verdict.reference.coverage import unread_parameters, without_gradient
from parallelx.verdict.reference.model import ReferenceModel
from parallelx.verdict.reference.reference import Reference, StepWeights
from parallelx.verdict.reference.relu_flips import NearZero, ReluFlips
from parallelx.verdict.reference.routing import Follower, check_routing
from parallelx.verdict.reference.row_parts import RowParts, count_rows

T = TypeVar("T")
# Runs the plain model on one traced micro-batch.
RunTrace = Callable[[Any, MicroBatchTrace], object]

# A loss that is scaled by one of these has the same forward, and a backward that rounds differently.
_OTHER_SCALES = (0.7, 0.9, 0.55, 0.8)


@dataclass
class ReplayedCall:
    outputs: dict[str, StoredTensor] = field(default_factory=dict)
    loss: float | None = None
    # The positions at which the outputs mean something, if not all do.
    mask: torch.Tensor | None = None
    # Of a call whose loss is fused with the head on the ranks, which then have no logits: those at some positions.
    some_logits: torch.Tensor | None = None


@dataclass
class ReplayedStep:
    calls: list[ReplayedCall]
    gradients: Tensors
    norm: float
    without_gradient: list[str]


class Replayer:
    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self._file = functools.partial(TensorFile.temporary, reference.folder)
        self._routing: list[Check] = []
        self.has_relu_flips = False
        # The parameters that no operation read in the first replay.
        self.never_ran: list[str] | None = None
        # The others, in the order in which it read them.
        self._read: list[str] = []

    def take_routing(self) -> list[Check]:
        """The checks of the routing that the replays have followed since this was last called."""
        checks, self._routing = self._routing, []
        return checks

    def whole(self, work: Callable[[Any], T], call: Call, weights: StepWeights | None) -> tuple[T, T]:
        """What `work` returns when it runs the call's inputs through a model in the call's mode, with its routing."""

        def run(plain: ReferenceModel, follower: Follower) -> T:
            with _following(plain, follower, call):
                return work(plain)

        return self._twice(run, weights)

    def outputs(self, call: Call, weights: StepWeights | None) -> tuple[ReplayedCall, ReplayedCall]:
        @torch.no_grad()
        def work(plain: ReferenceModel) -> ReplayedCall:
            outputs, first = Observation(None, file=self._file()), 0
            for rows in plain.parts.of(call.inputs):
                for name, value in outputs_of(plain.call(rows), count_rows(rows), call.logit_sketch).items():
                    outputs.store_rows(name, value, first=first, total=count_rows(call.inputs))
                first += count_rows(rows)
                del value
            return ReplayedCall(outputs.stored, mask=unpadded(call.inputs, plain.model.config))

        if call.expected and not call.has_routing:
            truth, noisy = (ReplayedCall(each, mask=call.mask) for each in call.expected)
            return truth, noisy
        return self.whole(work, call, weights)

    @torch.no_grad()
    def loss(self, call: Call, weights: StepWeights | None) -> tuple[float, float]:
        return self.whole(lambda plain: _run_batch(plain, call.inputs, 1.0), call, weights)

    def step(self, record: StepRecord) -> tuple[ReplayedStep, ReplayedStep]:
        # In bfloat16, flips are mostly so many that the plain model shows their effect unaided.
        return self._twice(functools.partial(self._step, record), record.weights, (torch.float32, torch.float16))

    def twice(self, work: Callable[[Any], T]) -> tuple[T, T]:
        """What `work` returns for the truth and for the noise, each with its own routing. It may run a backward."""
        return self._twice(lambda plain, _: work(plain), None, (torch.float32, torch.float16), notes_reads=False)

    def more_noise(self, record: StepRecord) -> Iterator[Tensors]:
        """The gradients of further noise runs, each with other rounding errors.

        One run's error is a single draw wherever a result hangs on a single number, and may be small by luck.
        """
        for weights in self.reference.redrawn(record.weights):
            with self._flipping((torch.float16, torch.bfloat16))[1]:
                replayed = self._step(record, self.reference.model(False, weights), Follower())
            yield replayed.gradients

    def more_backward_noise(self, record: StepRecord) -> Iterator[Tensors]:
        """The gradients of further noise runs with the same forward, in which only the backward rounds otherwise."""
        for factor in _OTHER_SCALES:
            yield self._step(record, self.reference.model(False, record.weights), Follower(), factor).gradients

    def each_call(self, record: StepRecord, *, is_truth: bool) -> Iterator[Tensors]:
        """Each call's part of the step's gradients."""
        plain = self.reference.model(is_truth, record.weights)
        for call in record.calls:
            self._call(call, plain, Follower(), record.loss_scale)
            yield plain.take_gradients(record.loss_scale)

    def overflows(self, record: StepRecord, loss_scale: float) -> bool:
        """Whether the plain model's gradients overflow in the ranks' dtype with this scale."""
        plain = self.reference.model(False, record.weights)
        for call in record.calls:
            self._call(call, plain, Follower(), loss_scale)
        return not all(gradient.isfinite().all() for gradient in plain.take_gradients(1.0).values())

    def by_module(
        self, calls: list[Call], run: RunTrace, weights: StepWeights | None, *, may_run_on: bool = False
    ) -> tuple[ModuleReplay, ModuleReplay]:
        """Have `run` take each traced micro-batch, with every module on the ranks' own input to it."""
        unmatched: set[str] = set()

        def work(plain: ReferenceModel, follower: Follower) -> ModuleReplay:
            return _substituted(calls, run, plain, follower, ModuleReplay(plain.spool, unmatched, may_run_on))

        while True:
            known, earlier_routing = len(unmatched), list(self._routing)
            # In 16 bits, a module's own input leaves too little rounding for many flips.
            replays = self._twice(work, weights, (torch.float32,), notes_reads=False)
            if len(unmatched) == known:
                return replays
            # Outputs that were substituted at the wrong calls have spoilt what followed them.
            self._routing = earlier_routing

    def more_noise_by_module(self, record: StepRecord, run: RunTrace, unmatched: set[str]) -> Iterator[Tensors]:
        for weights in self.reference.redrawn(record.weights):
            plain = self.reference.model(False, weights)
            yield _substituted(record.calls, run, plain, Follower(), ModuleReplay(plain.spool, unmatched)).parameters

    def among_trained(self, gradients: Tensors, record: StepRecord) -> Tensors:
        """Those of the plain model's gradients that the record can have, in the order of the forward."""
        names = [name for name in dict.fromkeys([*self._read, *gradients]) if name in gradients]
        if record.trained is not None:
            names = [name for name in names if name in record.trained]
        return LazyTensors({name: functools.partial(gradients.__getitem__, name) for name in names})

    def _twice(
        self,
        work: Callable[[ReferenceModel, Follower], T],
        weights: StepWeights | None,
        flips_in: tuple[torch.dtype, ...] = (),
        *,
        notes_reads: bool = True,
    ) -> tuple[T, T]:
        """Do `work` for the truth, and then for the noise. ReLUs flip if the ranks round as one of `flips_in`."""
        followers = Follower(), Follower()
        noting, flipping = self._flipping(flips_in)
        plain = self.reference.model(True, weights)
        with noting, self._noting_reads(plain) if notes_reads else contextlib.nullcontext():
            truth = work(plain, followers[0])
        # There may be no room for both models.
        del plain
        plain = self.reference.model(False, weights)
        with flipping:
            noisy = work(plain, followers[1])
        if check := check_routing(*followers, self.reference.tolerance):
            self._routing.append(check)
        return truth, noisy

    def _step(self, record: StepRecord, plain: ReferenceModel, follower: Follower, factor: float = 1.0) -> ReplayedStep:
        scale = record.loss_scale * factor
        while True:
            calls = [self._call(call, plain, follower, scale) for call in record.calls]
            gradients = self.among_trained(plain.take_gradients(scale), record)
            norm = math.hypot(*map(norm_of, gradients.values()))
            # Where the plain model overflows and the ranks did not, a smaller scale still shows its rounding.
            if math.isfinite(norm) or scale <= 1:
                return ReplayedStep(calls, gradients, norm, without_gradient(plain.model, gradients, record.trained))
            scale /= 4

    def _call(self, call: Call, plain: ReferenceModel, follower: Follower, scale: float) -> ReplayedCall:
        """Run one call forward and backward, and add `scale` times its gradients to the model's."""
        with _following(plain, follower, call):
            if call.part:
                return _run_part(plain, call.inputs, call.part, scale, self._file())
            return ReplayedCall(loss=_run_batch(plain, call.inputs, scale))

    def _flipping(self, dtypes: tuple[torch.dtype, ...]) -> tuple[Any, Any]:
        """A context in which the truth notes the ReLUs that rounding could flip, and one in which the noise does so."""
        rounding = self.reference.rounding
        if not self.reference.trains or rounding not in dtypes:
            return contextlib.nullcontext(), contextlib.nullcontext()
        near_zero = NearZero(rounding)

        @contextlib.contextmanager
        def flipping() -> Iterator[None]:
            with ReluFlips(rounding, near_zero) as flips:
                yield
            self.has_relu_flips |= flips.found

        return near_zero, flipping()

    @contextlib.contextmanager
    def _noting_reads(self, plain: ReferenceModel) -> Iterator[None]:
        if self._read:
            yield
            return
        with unread_parameters(plain.model, self._read, plain.entries) as unread:
            yield
        if self.never_ran is None:
            self.never_ran = unread


def run_forward(plain: ReferenceModel, trace: MicroBatchTrace) -> None:
    with torch.no_grad():
        plain.call(trace.inputs)


def run_forward_and_backward(plain: ReferenceModel, trace: MicroBatchTrace) -> None:
    """The backward starts from the gradients that reached the ranks' outputs."""
    outputs = dict(named_tensors(plain.call(trace.inputs)))
    _backward(outputs, {path: read() for path, read in trace.seeds.items() if read})


def _following(plain: ReferenceModel, follower: Follower, call: Call) -> contextlib.AbstractContextManager:
    """Put the model in the call's mode, and return a context in which it takes the call's routing."""
    plain.set_mode(call.mode)
    routed = [trace for trace in call.traces if trace.choices]
    if call.part:
        return follower.following(plain.model, [(slice(0, 1), trace.choices) for trace in routed], 1, RowParts())
    choices = [(span, trace.choices) for span, trace in spans_of(routed, call.inputs)]
    return follower.following(plain.model, choices, count_rows(call.inputs), plain.parts)


def _run_batch(plain: ReferenceModel, batch: dict[str, Any], scale: float) -> float:
    """The batch's loss. With gradients enabled, those of `scale` times it are added to the model's."""
    total = 0.0
    for rows in plain.parts.of(batch):
        if share := plain.parts.share(rows, batch):
            loss = plain.loss(rows)
            if torch.is_grad_enabled():
                (loss * (scale * share)).backward()
            total += loss.item() * share
    return total


def _run_part(
    plain: ReferenceModel, inputs: dict[str, Any], part: StepPart, scale: float, file: TensorFile
) -> ReplayedCall:
    outputs, replayed = dict(named_tensors(plain.call(inputs))), ReplayedCall()
    if part.loss_path is not None and part.loss_path in outputs:
        replayed.loss = outputs[part.loss_path].item()
    for name, sample in part.samples.items():
        if sample.path in outputs and outputs[sample.path].shape == sample.shape:
            replayed.outputs[name] = file.keep(sample.of(outputs[sample.path]))
    if not part.samples and (logits := outputs.get(("logits",))) is not None:
        sample = OutputSample.spread_over((), logits, unpadded(inputs, config_of(plain.model)))
        replayed.some_logits = sample.of(logits)
    _backward(outputs, {path: read() * scale for path, read in part.seeds.items()})
    return replayed


def _backward(outputs: dict[tuple, torch.Tensor], seeds: dict[tuple, torch.Tensor]) -> None:
    for path, seed in seeds.items():
        if path not in outputs or outputs[path].shape != seed.shape:
            name = ".".join(map(str, path))
            raise Unsupported(
                f"The loss reads the output {name}, which the unsplit model lacks or has in another shape."
            )
    if paths := [path for path in seeds if outputs[path].requires_grad]:
        torch.autograd.backward([outputs[path] for path in paths], [seeds[path].to(outputs[path]) for path in paths])


def _substituted(
    calls: list[Call], run: RunTrace, plain: ReferenceModel, follower: Follower, replay: ModuleReplay
) -> ModuleReplay:
    watched = [(call.mode, trace) for call in calls for trace in call.traces if trace.modules]
    traced = [(mode, rows) for mode, trace in watched for rows in trace.divided(plain.parts)]
    for number, (mode, trace) in enumerate(traced):
        plain.set_mode(mode)
        if len(traced) > 1 and progress.is_due():
            progress.report(f"replaying the modules of micro-batch {number + 1} of {len(traced)}")
        if not number and any(path[:1] not in (("loss",), ("logits",)) for path in trace.seeds):
            # transformers hooks the layers whose outputs it returns at its first call, which must precede our hooks.
            run_forward(plain, trace)
        with (
            follower.following(plain.model, [(slice(0, 1), trace.choices)], 1, RowParts()),
            replay.substituting(plain.model, number, trace),
        ):
            replay.returned.append(run(plain, trace))
    replay.parameters = plain.take_gradients(1.0)
    return replay
