"""The replay that later steps get: module by module only, and with the rows shared among several judges.

Each module is judged on the ranks' input to it, with no gap between two, so a replay from end to end would add only
that the micro-batches make up the step. Here the plain model takes its rows from its own copy of the batch, and weights
their losses itself. That holds for a loss that is a mean over the labels.

This replay can only pass a step. Where it finds anything, the whole replay decides and says what is wrong.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass

import torch

from parallelx.data.batch import ModelInputs
from parallelx.errors import Unsupported
from parallelx.result import Check
from parallelx.verdict.compare.modules import ModuleReplay, ModuleVerdict, judge_modules
from parallelx.verdict.compare.tolerance import verdict_on
from parallelx.verdict.record.micro_batches import MicroBatchTrace
from parallelx.verdict.record.step import Call, StepRecord
from parallelx.verdict.record.tensor_file import sketch_of
from parallelx.verdict.reference.coverage import without_gradient
from parallelx.verdict.reference.model import ReferenceModel
from parallelx.verdict.reference.row_parts import RowParts, count_rows, is_by_rows, rows_of, take_rows
from parallelx.verdict.replay import Replayer

_LOSS = ("loss",)
_WEIGHTING_LIMIT = 1e-4


@dataclass
class Terms:
    """What some rows add to one run's loss, and to the sketches of its gradients."""

    loss: float
    gradients: dict[str, torch.Tensor]

    def __add__(self, other: "Terms") -> "Terms":
        both = {name: own + other.gradients[name] for name, own in self.gradients.items() if name in other.gradients}
        return Terms(self.loss + other.loss, self.gradients | other.gradients | both)


@dataclass
class LocalReplay:
    """What the replay of some of a step's rows has shown. It is small enough to be sent to another judge."""

    forward: list[ModuleVerdict]
    backward: list[ModuleVerdict]
    routing: list[Check]
    truth: Terms
    noisy: Terms
    # None if the judge had no rows.
    without_gradient: list[str] | None
    has_relu_flips: bool = False

    def __add__(self, other: "LocalReplay") -> "LocalReplay":
        idle = other.without_gradient if self.without_gradient is None else self.without_gradient
        if idle and other.without_gradient is not None:
            idle = [name for name in idle if name in other.without_gradient]
        return LocalReplay(
            self.forward + other.forward,
            self.backward + other.backward,
            self.routing + other.routing,
            self.truth + other.truth,
            self.noisy + other.noisy,
            idle,
            self.has_relu_flips or other.has_relu_flips,
        )


def replay_locally(replayer: Replayer, record: StepRecord, judge: int = 0, judges: int = 1) -> LocalReplay | None:
    """Replay this judge's share of the step's rows. None if that cannot stand for the whole replay."""
    (call,), reference = record.calls, replayer.reference
    # The engine's factor on the loss, which the gradients at its modules have too.
    scale = sum(float(read().sum()) for trace in call.traces if (read := trace.seeds.get(_LOSS)))
    if not (record.is_finite and 0 < scale < math.inf):
        return None
    traces = _weighted_traces(call, reference.model(True, record.weights).parts, scale, judges)
    if traces is None:
        return None
    if not (own := traces[judge::judges]):
        return LocalReplay([], [], [], Terms(0.0, {}), Terms(0.0, {}), None)
    try:
        truth, noisy = replayer.by_module([dataclasses.replace(call, traces=own)], _run, record.weights)
    except Unsupported:
        return None
    finally:
        routing = replayer.take_routing()
    compare = functools.partial(judge_modules, truth, noisy, reference.tolerance, reference.factors)
    forward, backward = compare(), compare(backward=True)
    if forward is None or backward is None:
        return None
    idle = without_gradient(reference.model(False, record.weights).model, truth.parameters)
    terms = _terms(truth, scale), _terms(noisy, scale)
    return LocalReplay([forward], [backward], routing, *terms, idle, replayer.has_relu_flips)


def check_weighting(call: Call, parts: RowParts, step: int) -> Check | None:
    """A failed check, if a micro-batch's loss was not weighted by its share of the targets.

    In 16 bits a few percent of that hide in the noise of the gradients.
    """
    counted, by_row = _counted_rows(call, parts) or [], dataclasses.replace(parts, size=1)
    seeds = [(rows, read()) for rows, trace in counted if (read := trace.seeds[_LOSS])]
    scale = sum(float(seed) for _, seed in seeds)
    for rows, seed in seeds:
        share = by_row.share(take_rows(call.inputs, rows), call.inputs)
        weight, limit = float(seed) / scale, max(_WEIGHTING_LIMIT, 2 * torch.finfo(seed.dtype).eps)
        if share and not (error := abs(weight / share - 1)) <= limit:
            where = f"rows {', '.join(str(row + 1) for row in sorted(rows))}"
            detail = f"they have {share:.2%} of the target tokens, and their loss counted for {weight:.2%}"
            return verdict_on("gradients", error, limit, where, detail, step=step)
    return None


def _counted_rows(call: Call, parts: RowParts) -> list[tuple[list[int], MicroBatchTrace]] | None:
    """The traces whose loss counted, each with its rows. None unless they have every row with targets once."""
    if not is_by_rows(call.inputs):
        return None
    counted, free = [], list(range(count_rows(call.inputs)))
    for trace in call.traces:
        if not ((read := trace.seeds.get(_LOSS)) and read().any()):
            continue
        rows = []
        for own in range(count_rows(trace.inputs)):
            # The ranks may take the rows in any order.
            row = next((row for row in free if _is_same_row(trace.inputs, own, call.inputs, row)), None)
            if row is None:
                return None
            free.remove(row)
            rows.append(row)
        counted.append((rows, trace))
    is_any_left_out = free and dataclasses.replace(parts, size=1).share(take_rows(call.inputs, free), call.inputs)
    return None if is_any_left_out else counted


def _is_same_row(traced: ModelInputs, own: int, batch: ModelInputs, row: int) -> bool:
    """Rows with the same inputs may differ in their labels."""
    pairs = [(rows_of(traced), rows_of(batch)), (traced.get("labels"), batch.get("labels"))]
    return all(
        one[own].equal(other[row].to(one.dtype)) for one, other in pairs if one is not None and other is not None
    )


def _weighted_traces(call: Call, parts: RowParts, scale: float, judges: int) -> list[MicroBatchTrace] | None:
    """The traces that have targets, with the batch's own rows and the weight that each should have had.

    None unless the modules of all those rows were recorded.
    """
    counted, rows = _counted_rows(call, parts), count_rows(call.inputs)
    if counted is None or not all(trace.modules for _, trace in counted):
        return None
    parts = dataclasses.replace(parts, size=min(parts.size or rows, math.ceil(rows / judges)))
    traces = []
    for own, trace in counted:
        for part in dataclasses.replace(trace, inputs=take_rows(call.inputs, own)).divided(parts):
            if share := parts.share(part.inputs, call.inputs):
                part.seeds = {_LOSS: functools.partial(torch.tensor, scale * share, dtype=torch.float64)}
                traces.append(part)
    return traces


def _run(plain: ReferenceModel, trace: MicroBatchTrace) -> float:
    """Returns the micro-batch's part of the loss, times the scale."""
    read = trace.seeds[_LOSS]
    assert read is not None
    loss = plain.loss(trace.inputs)
    loss.backward(read().to(loss))
    return loss.item() * read().item()


def _terms(replay: ModuleReplay, scale: float) -> Terms:
    gradients = {name: sketch_of(gradient) / scale for name, gradient in replay.parameters.items()}
    return Terms(sum(replay.returned) / scale, gradients)
