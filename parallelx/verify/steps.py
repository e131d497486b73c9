"""Replays one training step's forward and backward from our weights: whole, and module by module."""

import contextlib
import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from parallelx.errors import Unsupported
from parallelx.utils.trees import named_tensors
from parallelx.verify.coverage import without_gradient
from parallelx.verify.distance import norm_of
from parallelx.verify.gradients import GradientVerdict, judge_gradients
from parallelx.verify.modules import ModuleVerdict, judge_modules
from parallelx.verify.pieces import MicroBatchTrace, Reader
from parallelx.verify.replay import Replayable, Replayer, Weights

Gradients = Mapping[str, torch.Tensor]


@dataclass
class PlainStep:
    loss: float
    norm: float
    gradients: Gradients
    without_gradient: list[str]


@dataclass
class ModuleSteps:
    """The verdicts of a step's replay by module. Each is None if nothing could be compared."""

    forward: ModuleVerdict | None = None
    backward: ModuleVerdict | None = None
    # Each parameter's gradient, from our input to its module and our gradient at its output.
    parameters: GradientVerdict | None = None


def replay_step(
    replayer: Replayer, stretch: str, batch: dict[str, Any], weights: Weights | None, loss_scale: float = 1.0
) -> tuple[PlainStep, PlainStep, Iterator[Gradients]]:
    """Replay a step whole. Returns the truth's run, the noise's, and lazily the gradients of more noise runs."""

    def work(plain: Replayable) -> PlainStep:
        plain.set_training(True)
        scale = loss_scale
        while True:
            loss = _backward(plain, batch, scale)
            gradients = plain.take_gradients(scale)
            norm = math.hypot(*map(norm_of, gradients.values()))
            # Where the plain model overflows and we did not, a smaller scale still shows its rounding.
            if math.isfinite(norm) or scale <= 1:
                return PlainStep(loss, norm, gradients, without_gradient(plain.model, gradients))
            scale /= 4

    more = (step.gradients for step in replayer.more_noise(work, stretch, batch, weights))
    return *replayer.whole(work, stretch, batch, weights), more


def _backward(plain: Replayable, batch: dict[str, Any], scale: float) -> float:
    """Add the gradients of `scale` times the batch's loss to the model's. Returns that loss."""
    total = 0.0
    for part in plain.parts.of(batch):
        if share := plain.parts.share(part, batch):
            loss = plain.loss(part)
            (loss * (scale * share)).backward()
            total += loss.item() * share
    return total


def overflows(replayer: Replayer, batch: dict[str, Any], weights: Weights | None, loss_scale: float) -> bool:
    """Whether the plain model's gradients overflow at the job's dtype with this scale."""
    plain = replayer.plain(False, weights)
    plain.set_training(True)
    _backward(plain, batch, loss_scale)
    return not all(gradient.isfinite().all() for gradient in plain.take_gradients(1.0).values())


def replay_step_by_module(
    replayer: Replayer, stretch: str, ours: Mapping[str, Reader], weights: Weights | None, *, backward: bool = True
) -> ModuleSteps:
    """Replay a step with each module on our input to it, and compare the gradients with `ours`.

    Each piece's backward starts from the gradients that reached our outputs. `replay_step` is what checks those.
    """
    seeds = [piece.seeds for piece in replayer.pieces.get(stretch, [])]
    backward = backward and all(each and all(each.values()) for each in seeds)
    has_other_outputs = any(name not in ("loss", "logits") for each in seeds for name, *_ in each)

    def work(plain: Replayable, contexts: list[tuple[MicroBatchTrace, Any]]) -> Gradients:
        plain.set_training(True)
        with torch.no_grad():
            # transformers hooks the layers whose outputs it returns at its first call, and must do so before we do.
            for piece, _ in contexts[:1] if has_other_outputs else ():
                plain.call(piece.inputs)
        for piece, context in contexts:
            with context, torch.set_grad_enabled(backward):
                output = plain.call(piece.inputs)
                ends = [(dict(named_tensors(output))[at], read) for at, read in piece.seeds.items() if backward]
                pairs = [(end, read().to(end)) for end, read in ends if read and end.requires_grad]
                if pairs:
                    torch.autograd.backward([end for end, _ in pairs], [seed for _, seed in pairs])
        return plain.take_gradients(1.0)

    runs = replayer.by_module(work, stretch, weights)
    if runs is None:
        return ModuleSteps()
    (truth, true_gradients), (noise_run, noisy_gradients) = runs
    tolerance, ranks = replayer.tolerance, replayer.ranks
    verdicts = ModuleSteps(judge_modules(truth, noise_run, tolerance, ranks, backward=False))
    if backward and (verdicts.forward is None or verdicts.forward.check.passed):
        verdicts.backward = judge_modules(truth, noise_run, tolerance, ranks, backward=True)
        scale = _scale_of(seeds, true_gradients, ours)
        # The plain model may overflow at our scale; the whole replay has then judged the gradients at a lower one.
        with contextlib.suppress(Unsupported):
            more = replayer.more_noise_by_module(work, stretch, weights, truth.unmatched)
            verdicts.parameters = judge_gradients(ours, true_gradients, noisy_gradients, tolerance, ranks, more, scale)
    return verdicts


def _scale_of(
    seeds: list[dict[tuple[str, int], Reader | None]], replayed: Gradients, ours: Mapping[str, Reader]
) -> float:
    """The factor by which the engine scaled the loss: the replayed gradients have it, and ours do not."""
    reads = [(name, read) for each in seeds for (name, *_), read in each.items() if read]
    if not any(name != "loss" and read().any() for name, read in reads):
        # The pieces' shares of the loss add up to one.
        return sum(float(read().sum()) for name, read in reads if name == "loss")
    sizes = ((norm_of(replayed[name]), norm_of(read())) for name, read in ours.items() if name in replayed)
    return statistics.median([there / here for there, here in sizes if there and here] or [1.0])


def replay_forward_by_module(replayer: Replayer, stretch: str, *, training: bool = False) -> ModuleVerdict | None:
    def work(plain: Replayable, contexts: list[tuple[MicroBatchTrace, Any]]) -> None:
        plain.set_training(training)
        for piece, context in contexts:
            with context, torch.no_grad():
                plain.call(piece.inputs)

    runs = replayer.by_module(work, stretch)
    return (runs and judge_modules(runs[0][0], runs[1][0], replayer.tolerance, replayer.ranks, backward=False)) or None
