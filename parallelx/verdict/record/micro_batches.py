"""Joins the ranks' recordings into traces: each is what the whole model did on one micro-batch."""

import collections
import dataclasses
import functools
import math
import zlib
from dataclasses import dataclass, field
from typing import Any

import torch

from parallelx.models.structure import ancestors
from parallelx.utils.trees import raw_bytes, tensors
from parallelx.verdict.record.recorder import ModelCall, ModuleCall, OutputPath, RecordedTensor, Recording
from parallelx.verdict.record.sampling import CallSample, Positions
from parallelx.verdict.record.tensor_file import Reader, StoredTensor, times
from parallelx.verdict.reference.routing import Choices
from parallelx.verdict.reference.row_parts import RowParts, rows_of, take_rows

# Outputs that are this near to each other and to the plain model's are copies of one value, and not terms of a sum.
ALIKE = 0.3


@dataclass
class Boundary:
    """One call of a module. A value is None if it was not recorded, or if each tensor rank had only a part of it."""

    time: int
    output: Reader | None
    gradient: Reader | None
    # How far the other tensor ranks' outputs are from the first one's, as a share of it.
    spread: float = 0.0
    # Those at which both values were kept, or None for all.
    positions: Positions | None = None


@dataclass
class MicroBatchTrace:
    """What the whole model did on one micro-batch, gathered from all stages and tensor ranks."""

    inputs: dict[str, Any]
    modules: dict[str, list[Boundary]] = field(default_factory=dict)
    # Each choice of experts, as the output of the module that made it.
    routers: dict[str, list[Boundary]] = field(default_factory=dict)
    # The gradients that reached the model's outputs; None for one that each tensor rank had only a part of.
    seeds: dict[OutputPath, Reader | None] = field(default_factory=dict)
    classes: dict[str, str] = field(default_factory=dict)
    sample: CallSample | None = None

    @functools.cached_property
    def choices(self) -> Choices:
        return {
            name: [call.output() if call.output and not call.spread else torch.empty(0) for call in calls]
            for name, calls in self.routers.items()
        }

    def divided(self, parts: RowParts) -> list["MicroBatchTrace"]:
        """Cut this trace into traces of fewer rows, leaving out values that do not run along rows and positions."""
        if not parts.size or parts.size >= len(rows_of(self.inputs)):
            return [self]
        leading = rows_of(self.inputs).shape[:2]

        def of_rows(read: Reader | None, rows: slice, length: int, *, is_gradient: bool = True) -> Reader | None:
            if not isinstance(read, StoredTensor):
                return read
            if read.shape[0] == 1:
                # All rows share such an output, and its gradient is their sum.
                return None if is_gradient else read
            return functools.partial(read.rows, rows) if read.shape[:2] == (leading[0], length) else None

        def boundary(call: Boundary, rows: slice) -> Boundary:
            length = len(call.positions.kept) if call.positions else leading[-1]
            output = of_rows(call.output, rows, length, is_gradient=False)
            return dataclasses.replace(call, output=output, gradient=of_rows(call.gradient, rows, length))

        def part(rows: slice) -> "MicroBatchTrace":
            trace = MicroBatchTrace(take_rows(self.inputs, rows), classes=self.classes, sample=self.sample)
            for name, calls in self.modules.items():
                trace.modules[name] = [boundary(call, rows) for call in calls]
            trace.choices = {
                name: [_of_tokens(each, rows, leading[0]) for each in made] for name, made in self.choices.items()
            }
            for key, read in self.seeds.items():
                if read and key == ("loss",):
                    trace.seeds[key] = times(read, parts.share(trace.inputs, self.inputs))
                else:
                    trace.seeds[key] = of_rows(read, rows, leading[-1])
            return trace

        return [part(rows) for rows in parts.spans(leading[0])]


def _of_tokens(choices: torch.Tensor, rows: slice, total: int) -> torch.Tensor:
    each = len(choices) // total
    return choices[rows.start * each : rows.stop * each]


def join_recordings(recordings: list[Recording]) -> dict[str, list[MicroBatchTrace]]:
    """The traces of each section that was watched. The first recording of each tensor group has the tensors."""
    share_a_clock = not any(recording.has_travelled for recording in recordings)
    groups = collections.defaultdict(list)
    for recording in recordings:
        groups[recording.data_rank, recording.stage].append(recording)
    joined: dict[str, dict[Any, MicroBatchTrace]] = collections.defaultdict(dict)
    for (data_rank, _), (first, *others) in sorted(groups.items()):
        for name, calls in first.calls.items():
            repeats: collections.Counter[Any] = collections.Counter()
            for number, call in enumerate(calls):
                # Micro-batches may have equal inputs, and a rank with two stages runs each of them twice.
                digest = tuple((each.shape, zlib.crc32(raw_bytes(each))) for each in tensors(call.inputs))
                ran = tuple(sorted((path, len(each)) for path, each in [*call.modules.items(), *call.choices.items()]))
                repeats[digest, ran] += 1
                key = data_rank, digest, repeats[digest, ran]
                peers = [(other.calls.get(name, [])[number:] or [ModelCall({})])[0] for other in others]
                _add(joined[name].setdefault(key, MicroBatchTrace(call.inputs)), first, call, peers, share_a_clock)
    return {name: list(traces.values()) for name, traces in joined.items()}


def spans_of(traces: list[MicroBatchTrace], batch: dict[str, Any]) -> list[tuple[slice, MicroBatchTrace]]:
    """The traces that are rows of `batch`, with those rows. One that only stands in for a missing row comes first."""
    spans: list[tuple[slice, MicroBatchTrace]] = []
    for trace in traces:
        own, whole = rows_of(trace.inputs), rows_of(batch)
        windows = (slice(start, start + len(own)) for start in range(len(whole) - len(own) + 1))
        matches = [span for span in windows if own.equal(whole[span].to(own.dtype))]
        taken = {row for span, _ in spans for row in range(span.start, span.stop)}
        if free := [span for span in matches if span.start not in taken]:
            spans.append((free[0], trace))
        elif matches:
            spans.insert(0, (matches[0], trace))
    return spans


def _add(
    trace: MicroBatchTrace, recording: Recording, call: ModelCall, peers: list[ModelCall], share_a_clock: bool
) -> None:
    def agreed(values: list[RecordedTensor | None], *, within: float = 0.0) -> Reader | None:
        is_agreed = len(values) > len(peers) and _spread(values) <= within
        return values[0].stored if values[0] and is_agreed else None

    def boundary(calls: tuple[ModuleCall, ...]) -> Boundary:
        outputs, gradients = [each.output for each in calls], [each.gradient for each in calls]
        time, positions = calls[0].time, calls[0].positions
        return Boundary(time, agreed(outputs, within=ALIKE), agreed(gradients), _spread(outputs), positions)

    def merged(earlier: list[Boundary], own: list[ModuleCall], others: list[list[ModuleCall]]) -> list[Boundary]:
        """Add this stage's calls to those of earlier stages that share the module, in order of time."""
        sides = [own, *(each for each in others if len(each) == len(own))]
        boundaries = earlier + [boundary(same) for same in zip(*sides, strict=True)]
        if earlier and not share_a_clock:
            return [Boundary(0, None, None)] * len(boundaries)
        return sorted(boundaries, key=lambda each: each.time)

    trace.sample = trace.sample or call.sample
    for name, own in call.modules.items():
        # Every stage may return the model's output.
        earlier = trace.modules.get(name, []) if name else []
        trace.modules[name] = merged(earlier, own, [peer.modules.get(name, []) for peer in peers])
        trace.classes |= {path: recording.classes[path] for path in ancestors(name) if path in recording.classes}
    for name, own in call.choices.items():
        trace.routers[name] = merged(trace.routers.get(name, []), own, [peer.choices.get(name, []) for peer in peers])
    for key in call.seeds:
        trace.seeds[key] = agreed([each.seeds.get(key) for each in [call, *peers]])


def _spread(values: list[RecordedTensor | None]) -> float:
    """The largest relative distance from the first value. It is 0 only if all have the same bits."""
    first, *others = values
    distances = [0.0]
    for other in others:
        if first is None or other is None or len(other.fingerprint) != len(first.fingerprint):
            return math.inf
        if other.checksum != first.checksum:
            distance = math.dist(other.fingerprint, first.fingerprint) / (math.hypot(*first.fingerprint) or 1e-30)
            distances.append(max(distance, 1e-30) if math.isfinite(distance) else math.inf)
    return max(distances)
