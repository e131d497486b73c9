"""Runs one step's micro-batches through the plain model, in a wider dtype (the truth) and the ranks' (the noise)."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from parallelx.check.record import OutputPath
from parallelx.check.replay.plain import PlainModel
from parallelx.check.replay.recorded import MicroBatch, RecordedStep
from parallelx.check.replay.weighting import Weighting
from parallelx.errors import Unsupported, first_line
from parallelx.result import Check
from parallelx.utils.trees import named_tensors, tensors
from parallelx.verify.distance import norm_of
from parallelx.verify.modules import ModuleVerdict, judge_modules
from parallelx.verify.pieces import MicroBatchTrace
from parallelx.verify.replay import Replayer
from parallelx.verify.routing import Follower, check_routing
from parallelx.verify.row_parts import RowParts
from parallelx.verify.tensor_file import StoredTensor, TensorFile
from parallelx.verify.tolerance import Tolerance

Gradients = Mapping[str, torch.Tensor]
# A loss that is scaled by one of these has the same forward, and a backward that rounds differently.
_ROUNDING_ANEW = (0.7, 0.9, 0.55, 0.8)
# `Replayer` wants a batch, to divide recorded routing by rows. Here each micro-batch follows its own routing.
_ONE_ROW = {"input_ids": torch.zeros(1)}


@dataclass
class PlainRun:
    """For each micro-batch, its outputs at the positions that the ranks kept, and its scalars."""

    outputs: list[dict[OutputPath, StoredTensor]] = field(default_factory=list)
    scalars: list[dict[OutputPath, float]] = field(default_factory=list)
    gradients: Gradients = field(default_factory=dict)
    follower: Follower = field(default_factory=Follower)


class Passes:
    def __init__(self, meta: Any, index: int, step: RecordedStep, weighting: Weighting, folder: Path) -> None:
        self._weighting, self._file = weighting, TensorFile(folder / "outputs")
        self.shares_forward = False
        self.tolerance = Tolerance.of(step.rounding)
        # float16 needs the script's scale, or its gradients underflow.
        self._scale = step.first.loss_scale if step.dtype == torch.float16 else 1.0
        usage = step.first.usage
        device = torch.device("cuda" if usage and usage.device.startswith("cuda") else "cpu")
        parts = meta, index, step.parameters_of(index), step.first.buffers[index]
        wider = torch.float32 if step.dtype.itemsize == 2 else torch.float64
        if step.rounding != step.dtype:
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        tensor_ranks = step.first.models[index].setup.layout.get("tensor", 1)
        self.replayer = Replayer(
            lambda is_truth: PlainModel(*parts, wider if is_truth else None, device, folder),
            self.tolerance,
            {},
            folder,
            ranks=(tensor_ranks, weighting.data_ranks),
            rounding=step.rounding,
        )

    def run(self) -> tuple[PlainRun, PlainRun]:
        """Run the step on the truth's model, and then on the one in the ranks' dtype."""
        return self.replayer.whole(self._whole_step, "", _ONE_ROW)

    def gradients(self, truth: PlainRun, noisy: PlainRun) -> tuple[Gradients, Gradients]:
        """The gradients to compare with, and others whose distance from them is the noise.

        In 16 bits, most of a gradient's error comes from the forward. Where the ranks' forward is the plain model's to
        the bit, as under data parallelism, they share that error, and only the backward's rounding is noise.
        """
        pairs = zip(self._weighting.batches, noisy.outputs, strict=True)
        same = [
            batch.call.outputs[path].values().double().equal(read().double())
            for batch, own in pairs
            for path, read in own.items()
        ]
        self.shares_forward = self.tolerance.is_coarse and bool(same) and all(same)
        return (noisy.gradients, next(self.more_noise())) if self.shares_forward else (truth.gradients, noisy.gradients)

    def more_noise(self) -> Iterator[Gradients]:
        if self.shares_forward:
            return (self._whole_step(self.replayer.plain(False), factor).gradients for factor in _ROUNDING_ANEW)
        return (run.gradients for run in self.replayer.more_noise(self._whole_step, "", _ONE_ROW, None))

    def routing(self, truth: PlainRun, noisy: PlainRun) -> Check | None:
        return check_routing(truth.follower, noisy.follower, self.tolerance)

    def each_micro_batch(self) -> Iterator[Gradients]:
        """The truth's gradients, one micro-batch's part at a time."""
        plain = self.replayer.plain(not self.shares_forward)
        scale = self._scale if self.shares_forward else 1.0
        for at in range(len(self._weighting.batches)):
            self._micro_batch(plain, at, PlainRun(), scale)
            yield plain.take_gradients(scale)

    def modules(self, batch: MicroBatch) -> ModuleVerdict | None:
        """Compare each module's output, replayed on the ranks' own input to it. None if none was recorded."""

        def work(plain: PlainModel, contexts: list[tuple[MicroBatchTrace, Any]]) -> None:
            plain.follow(batch.call)
            for _, context in contexts:
                with context, torch.no_grad():
                    plain.call(batch.call.inputs())

        if batch.piece is None:
            return None
        batch.piece.inputs = batch.call.inputs()
        self.replayer.pieces = {"modules": [batch.piece]}
        runs = self.replayer.by_module(work, "modules")
        return (
            runs and judge_modules(runs[0][0], runs[1][0], self.tolerance, self.replayer.ranks, backward=False)
        ) or None

    def is_random(self, batch: MicroBatch) -> bool:
        plain = self.replayer.plain(False)
        plain.follow(batch.call)
        with torch.no_grad():
            first, second = (tensors(plain.call(batch.call.inputs())) for _ in range(2))
        return not all(torch.allclose(one, other, equal_nan=True) for one, other in zip(first, second, strict=True))

    def _whole_step(self, plain: PlainModel, factor: float = 1.0) -> PlainRun:
        scale = self._scale * factor
        while True:
            run = PlainRun()
            for at in range(len(self._weighting.batches)):
                self._micro_batch(plain, at, run, scale)
            run.gradients = plain.take_gradients(scale)
            # Where the plain model overflows and the ranks did not, a smaller scale still shows its rounding.
            if scale <= 1 or math.isfinite(sum(map(norm_of, run.gradients.values()))):
                return run
            scale /= 4

    def _micro_batch(self, plain: PlainModel, at: int, run: PlainRun, scale: float) -> None:
        call, piece = self._weighting.batches[at].call, self._weighting.batches[at].piece
        plain.follow(call)
        choices = [(slice(0, 1), piece.choices)] if piece else []
        with _as_refusal(), run.follower.following(plain.model, choices, 1, RowParts()):
            output = dict(named_tensors(plain.call(call.inputs())))
        run.scalars.append({path: output[path].item() for path in call.scalars if path in output})
        run.outputs.append({})
        for path, sample in call.outputs.items():
            if path in output and output[path].shape == sample.shape:
                run.outputs[-1][path] = self._file.keep(sample.of(output[path]))
        ends, seeds = [], []
        for path, seed in self._weighting.seeds(at).items():
            if path not in output or output[path].shape != torch.as_tensor(seed).shape:
                name = ".".join(map(str, path))
                raise Unsupported(
                    f"The loss reads the output {name}, which the plain model lacks or has in another shape."
                )
            if output[path].requires_grad:
                ends.append(output[path])
                seeds.append(torch.as_tensor(seed * scale, dtype=torch.float64).to(output[path]))
        if ends:
            torch.autograd.backward(ends, seeds)


@contextlib.contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, KeyError, AttributeError, RuntimeError) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise Unsupported(f"The plain model cannot run what the script gave its own ({cause}).") from error
