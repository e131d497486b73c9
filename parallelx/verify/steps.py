"""Replays one training step's forward and backward from our weights: whole, and module by module."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from parallelx.utils.trees import tensors
from parallelx.verify.coverage import without_gradient
from parallelx.verify.distance import norm_of
from parallelx.verify.gradients import GradientVerdict, judge_gradients
from parallelx.verify.modules import ModuleVerdict, judge_modules
from parallelx.verify.pieces import Piece, Reader
from parallelx.verify.replay import Replayable, Replayer, Weights

Gradients = dict[str, torch.Tensor]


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
) -> tuple[PlainStep, PlainStep]:
    """The truth's step and the noise's, each on the whole batch."""

    def work(plain: Replayable) -> PlainStep:
        plain.set_training(True)
        loss = plain.loss(batch)
        scale = loss_scale
        while True:
            (loss * scale).backward(retain_graph=scale > 1)
            gradients = _take_gradients(plain.model, scale)
            norm = math.hypot(*map(norm_of, gradients.values()))
            # Where the plain model overflows and we did not, a smaller scale still shows its rounding.
            if math.isfinite(norm) or scale <= 1:
                return PlainStep(loss.item(), norm, gradients, without_gradient(plain.model, gradients))
            scale /= 4

    return replayer.whole(work, stretch, batch, weights)


def overflows(replayer: Replayer, batch: dict[str, Any], weights: Weights | None, loss_scale: float) -> bool:
    """Whether the plain model's gradients overflow at the job's dtype with this scale."""
    plain = replayer.plain(False, weights)
    plain.set_training(True)
    (plain.loss(batch) * loss_scale).backward()
    return not all(gradient.isfinite().all() for gradient in _take_gradients(plain.model, 1.0).values())


def replay_step_by_module(
    replayer: Replayer, stretch: str, ours: Mapping[str, Reader], weights: Weights | None
) -> ModuleSteps:
    """Each piece's backward starts from the weight that the ranks gave its loss; the whole replay checks those."""
    pieces = replayer.pieces.get(stretch, [])
    total = sum(piece.loss_weight or 0.0 for piece in pieces)
    has_losses = total > 0 and all(piece.loss_weight is not None for piece in pieces)

    def work(plain: Replayable, contexts: list[tuple[Piece, Any]]) -> Gradients:
        plain.set_training(True)
        for piece, context in contexts:
            with context:
                output = plain.call(piece.inputs)
                # Without our loss, the backward only has to pass every boundary, where our gradient takes over.
                ends = [output["loss"] * piece.loss_weight] if has_losses else tensors(output)
                ends = [end for end in ends if end.requires_grad]
                torch.autograd.backward(ends, [torch.ones_like(end) * has_losses for end in ends])
        return _take_gradients(plain.model, total if has_losses else 1.0)

    runs = replayer.by_module(work, stretch, weights)
    if runs is None:
        return ModuleSteps()
    (truth, true_gradients), (noise_run, noisy_gradients) = runs
    tolerance, ranks = replayer.tolerance, replayer.ranks
    verdicts = ModuleSteps(judge_modules(truth, noise_run, tolerance, ranks, backward=False))
    if has_losses and (verdicts.forward is None or verdicts.forward.check.passed):
        verdicts.backward = judge_modules(truth, noise_run, tolerance, ranks, backward=True)
        if all(gradient.isfinite().all() for gradient in [*true_gradients.values(), *noisy_gradients.values()]):
            verdicts.parameters = judge_gradients(ours, true_gradients, noisy_gradients, tolerance, ranks)
    return verdicts


def replay_forward_by_module(replayer: Replayer, stretch: str, *, training: bool = False) -> ModuleVerdict | None:
    def work(plain: Replayable, contexts: list[tuple[Piece, Any]]) -> None:
        plain.set_training(training)
        for piece, context in contexts:
            with context, torch.no_grad():
                plain.call(piece.inputs)

    runs = replayer.by_module(work, stretch)
    return (runs and judge_modules(runs[0][0], runs[1][0], replayer.tolerance, replayer.ranks, backward=False)) or None


def _take_gradients(model: Any, scale: float) -> Gradients:
    """The parameters' gradients over `scale`. The model is left without any."""
    gradients = {
        name: parameter.grad.to_dense() if scale == 1 else parameter.grad.to_dense().div_(scale)
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    model.zero_grad()
    return gradients
