"""Compares what each target counts for, by the gradient that reaches its logits. That needs no formula of the loss."""

import collections
import math
import statistics
from dataclasses import dataclass

import torch

from parallelx.check.kept import KeptRow
from parallelx.data.tokenizer_differences import parting
from parallelx.diff.runs.matching import Drift, StepPair
from parallelx.diff.runs.record import Record
from parallelx.diff.runs.rows import RowPair
from parallelx.jobs.reporting.text import count
from parallelx.result import Check
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.compare.tolerance import Tolerance, verdict_on

NAME = "weights of the targets"
# A loss of the script's own may weight a row by its summed log-probabilities, as DPO does, and so have their noise.
_SENSITIVITY = 0.25
# A script may work out its weights in several steps of float32.
_LEAST_NOISE = 1e-6
# With fewer numbers than this, the gradient's direction says nothing about the noise in its size.
_TELLING_SUMS = 32
# Most of the gradient has turned.
_OTHER_LABELS = 0.7
# A limit wider than the first decides nothing about a difference that is larger than the second.
_TOO_NOISY, _SLIGHT = 0.2, 0.05


@dataclass
class _Fit:
    """B's gradients at one row's targets are `ratio` times A's, apart from the share `residual` of them."""

    rows: RowPair
    targets: int
    ratio: float
    residual: float
    is_telling: bool

    @property
    def error(self) -> float:
        return abs(self.ratio - 1)


@dataclass
class TargetVerdict:
    check: Check
    # The typical relative difference, which the parameters' gradients inherit.
    spread: float = 0.0


def compare_targets(pair: StepPair, rows: list[RowPair], drift: Drift) -> TargetVerdict | None:
    """None if the two runs' losses read the model at different places."""
    fits = []
    for each in rows:
        one, other = _gradient(pair.a, each.one), _gradient(pair.b, each.other)
        if one is None or other is None or each.one[0].width != each.other[0].width:
            return None
        if seen := _other_targets(each, len(one), len(other)):
            return TargetVerdict(Check(NAME, False, None, None, each.place, seen))
        if size := norm_of(one):
            ratio = float((one * other).sum()) / size**2
            residual = norm_of(other - ratio * one) / max(norm_of(other), 1e-300)
            fits.append(_Fit(each, len(one), ratio, residual, int(one.count_nonzero()) >= _TELLING_SUMS))
    if not fits:
        return None
    kept = [row for each in fits for row in (each.rows.one[0], each.rows.other[0])]
    noise = max(drift.growth * max(max(row.target_noise, row.logit_noise) for row in kept), drift.share / 2)
    tolerance, turned = pair.tolerance, max(fits, key=lambda each: each.residual)
    if turned.residual > tolerance.limit(noise):
        seen = "its target tokens are weighted differently, or the loss differs, as with label smoothing"
        seen = "the loss uses different labels for it" if turned.residual > _OTHER_LABELS else seen
        return TargetVerdict(verdict_on(NAME, turned.residual, tolerance.limit(noise), turned.rows.place, seen))
    limit = _limit(fits, kept, noise, drift.growth, tolerance)
    worst = max(fits, key=lambda each: each.error)
    check = verdict_on(NAME, worst.error, limit, worst.rows.place, _described(fits, limit))
    if check.passed:
        check.detail = f"{count(sum(each.targets for each in fits), 'target token')} in step {pair.number}"
        check.decided = limit <= _TOO_NOISY or worst.error <= _SLIGHT
    return TargetVerdict(check, math.sqrt(statistics.fmean(each.error**2 + each.residual**2 for each in fits)))


def _limit(fits: list[_Fit], kept: list[KeptRow], noise: float, growth: float, tolerance: Tolerance) -> float:
    """Rounding in the forward turns a row's gradient about as much as it scales it, and that turn has been measured."""
    if all(each.is_telling for each in fits):
        noise = max(each.residual for each in fits)
    own = [row for row in kept if row.has_own_loss and row.targets]
    sums = (_SENSITIVITY * growth * row.logit_noise * math.sqrt(row.targets.shape[0]) for row in own if row.targets)
    of_loss = min(max(sums, default=0.0), _spread_within_micro_batches(fits))
    return tolerance.multiple * max(noise, of_loss, *(row.precision for row in kept), _LEAST_NOISE)


def _spread_within_micro_batches(fits: list[_Fit]) -> float:
    """Rounding moves each row's weight by itself, and a loss that depends on the split moves a micro-batch's alike."""
    cells = _by_micro_batches(fits)
    # The two rows of a preference pair have one weight.
    spreads = [max(ratios) - min(ratios) for ratios in cells if len(ratios) > 2]
    return 2 * max(spreads) if len(spreads) > 1 or max(map(len, cells)) > 6 else math.inf


def _by_micro_batches(fits: list[_Fit]) -> list[list[float]]:
    """The ratios of the rows that share their micro-batch in both runs."""
    cells = collections.defaultdict(list)
    for each in fits:
        cells[each.rows.one[0].micro_batch, each.rows.other[0].micro_batch].append(each.ratio)
    return list(cells.values())


def _gradient(record: Record, copies: list[KeptRow]) -> torch.Tensor | None:
    """Summed over all copies of the row that count for anything."""
    if not all(row.targets for row in copies):
        return None
    gradients = sorted((record.read(row.targets) for row in copies if row.targets), key=len, reverse=True)
    return torch.stack([each for each in gradients if len(each) == len(gradients[0])]).sum(0)


def _other_targets(rows: RowPair, own: int, theirs: int) -> str | None:
    one, other = (max((row.positions or [] for row in side), key=len) for side in (rows.one, rows.other))
    if one and other and (at := parting(one, other)) is not None:
        position = min(one[at : at + 1] + other[at : at + 1])
        return f"the loss reads the logits of its token {position + 1} only in {'A' if position in one else 'B'}"
    return None if own == theirs else f"it has {count(own, 'target token')} in A, and {theirs} in B"


def _described(fits: list[_Fit], limit: float) -> str:
    least, most = min(each.ratio for each in fits), max(each.ratio for each in fits)
    if most - least <= limit * abs(most):
        return f"every target token counts for {statistics.fmean([least, most]):.4g} times as much in B as in A"
    seen = f"a target token counts for {least:.3g} to {most:.3g} times as much in B as in A"
    if all(max(ratios) - min(ratios) <= limit * abs(max(ratios)) for ratios in _by_micro_batches(fits)):
        seen += ", depending on its micro-batch: the loss depends on how the batch is split"
    return seen
