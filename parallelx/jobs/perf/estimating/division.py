"""Divides a model's parameters and a traced pass among the ranks, as a plan and a layout would."""

import collections
import copy
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy
import torch
from torch import nn

from parallelx.config.schema import Layout
from parallelx.jobs.perf.estimating.probe import CallSpan, Pass
from parallelx.models.cut import Cut
from parallelx.models.four_bit import bytes_per_value
from parallelx.models.structure import aliases, ancestors, block_names, cast_by_autocast, join
from parallelx.parallel.chunked_loss.cross_entropy import chunk_rows
from parallelx.planning.plan import GENERATION, ContextPlan, ExpertPlan, PipelinePlan, Plan, Split


@dataclass(frozen=True)
class Collective:
    """A collective among `ranks`, on a tensor of `nbytes` for each row. A gather sends half of what a sum does.

    Where `time` and `nbytes` are arrays, it stands for all collectives of its kind.
    """

    time: Any
    nbytes: Any
    gathers: bool
    ranks: int
    # The expert axis lies along the context and data ranks.
    axis: str = "tensor"


def _by_kind(exchanges: list[Collective]) -> list[Collective]:
    """Join the collectives that differ only in time and size. A search goes over them thousands of times."""
    kinds = collections.defaultdict(list)
    for each in exchanges:
        kinds[each.gathers, each.ranks, each.axis].append(each)
    return [
        Collective(numpy.array([each.time for each in alike]), numpy.array([each.nbytes for each in alike]), *kind)
        for kind, alike in kinds.items()
    ]


def widest_share(cut: Cut | None) -> float:
    """The largest fraction of a tensor that any rank holds under `cut`."""
    return max(cut.widths) / cut.size if cut else 1.0


class DividedTrace:
    """A traced pass under one layout: each operator's share of the work, its stage, and the collectives.

    Figures are those of the tensor and data rank with the largest share. They are for one row, until `batched`.
    """

    def __init__(self, run: Pass, plan: Plan, layout: Layout, device_type: str) -> None:
        self._is_cpu = device_type == "cpu"
        self.run, self.trace, self.layout = run, run.trace, layout
        end = run.trace.end
        # The parts in which a step accumulates its gradient, each part's micro-batches, and the rows of one of those.
        self.parts = self.microbatches = self.rows = 1

        # For each operator, a rank's share of its work, of the tensors that it makes, and of those that are cached.
        self.work, self._made, self._cached = numpy.ones((3, end + 1))
        self.exchanges: list[Collective] = []
        if plan.tensor:
            for split in plan.tensor.splits:
                for scope in split.scopes:
                    self._split(split, scope)
        # For each operator, the bytes of further tensors that a rank keeps of one row for the backward.
        self.also_saved = numpy.zeros(end + 1)
        # Under a chunked loss, a rank's part of the vocabulary.
        self._chunk_width = 0.0
        tensors = self.trace.tensors
        head = self.trace.calls[run.head][-1] if run.head in self.trace.calls and layout.chunked_loss else None
        # Sequence parallelism divides the tensors between the splits, except those that a split layer reads.
        times = [each.time for each in self.exchanges]
        is_between_splits = (tensors.born > min(times, default=end)) & (tensors.born < max(times, default=0) - 1)
        is_scattered = is_between_splits & (self._made == 1)[tensors.born] & (self.work == 1)[tensors.last_read]
        # For each operator, a rank's share of the weights that it reads, and of what it makes from them alone.
        self.weight_share = self.work.copy()
        if head:
            self._chunk_loss(head)
        if plan.context and not run.new_tokens:
            self._divide_positions(plan.context)
        if plan.expert:
            self._spread_experts(plan.expert)
        self.exchanges = _by_kind(self.exchanges)
        made = numpy.where(tensors.growth > 0, self._cached[tensors.born], self._made[tensors.born])
        if layout.sequence and not run.new_tokens:
            made /= numpy.where(is_scattered, layout.tensor, 1)
        of_rows = numpy.where(tensors.learned, made, 1)
        self.sizes = tensors.bytes * numpy.where(tensors.per_row, of_rows, self.weight_share[tensors.born])
        if layout.shards_weights:
            self.sizes[tensors.is_cast] = 0

        # For each operator, the pipeline rank that runs it.
        self.rank_at = numpy.zeros(end + 1, int)
        # For each cut, the ranks on both sides and the bytes that cross it for one row.
        self.cuts: list[tuple[int, int, float]] = []
        if plan.pipeline:
            self._cut(plan.pipeline)

    def batched(self, accumulate: int, microbatches: int | None) -> Self:
        """A copy for the job's whole batch, which is run in calls of `rows` rows."""
        run, layout, batched = self.run, self.layout, copy.copy(self)
        own_rows = math.ceil(run.rows / layout.data)
        if run.trains:
            batched.parts = min(accumulate, own_rows)
        if layout.pipeline > 1 and not run.new_tokens:
            wanted = microbatches or layout.pipeline * (4 if run.trains else 1)
            batched.microbatches = min(wanted, math.ceil(own_rows / batched.parts))
        batched.rows = math.ceil(own_rows / (batched.parts * batched.microbatches))
        batched.sizes = self.sizes * numpy.where(self.trace.tensors.per_row, batched.rows, 1)
        return batched

    @property
    def chunk_bytes(self) -> float:
        """The size of a chunked loss's chunk of logits."""
        if not self._chunk_width:
            return 0.0
        tokens = self.rows * self.run.length / self.layout.context
        return 4 * self._chunk_width * min(tokens, chunk_rows(round(self._chunk_width), is_cpu=self._is_cpu))

    def _spans(self, scope: str, names: Iterable[str]) -> list[CallSpan]:
        """All calls of the named modules of `scope`."""
        return [span for name in names for span in self.trace.calls.get(join(scope, name), [])]

    def _split(self, split: Split, scope: str) -> None:
        """Scale the operators of one tensor split to a rank's share, and add its collective."""
        calls = self.trace.calls
        if split.kind != "paired":
            share = max(map(widest_share, split.cuts.values()))
            for span in calls.get(scope, []):
                self.work[span.start : span.stop] = share
                if split.kind == "experts":
                    self._made[span.start : span.stop] = share
                gathers = split.kind == "gathered"
                self.exchanges.append(Collective(span.stop - 1, span.output_bytes, gathers, self.layout.tensor))
            return
        share = widest_share(split.cuts[f"{split.row}.weight"])
        # Key and value heads are repeated where there are fewer of them than ranks.
        key_share = max(widest_share(split.cuts[f"{column}.weight"]) for column in split.columns)
        starts = sorted(span.start for span in self._spans(scope, split.columns))
        previous = 0
        for row in calls.get(join(scope, str(split.row)), []):
            start = next((start for start in starts if start >= previous), row.start)
            self.work[start : row.stop] = self._made[start : row.start] = share
            self._cached[start : row.start] = key_share
            self.exchanges.append(Collective(row.stop - 1, row.output_bytes, False, self.layout.tensor))
            previous = row.stop

    def _chunk_loss(self, head: CallSpan) -> None:
        """Account for the chunked loss: from the head on, one chunk of logits is held, and none is gathered."""
        share = self.work[head.start]
        self.work[head.start :], self._made[head.start :] = share, 0
        self.exchanges = [each for each in self.exchanges if each.time < head.start]
        self._chunk_width = self.run.vocabulary * share

    def _divide_positions(self, plan: ContextPlan) -> None:
        calls, ranks = self.trace.calls, self.layout.context
        share, ends, added = numpy.ones(len(self.work)), [], []
        for name, kind in plan.by_block().items():
            for span in calls.get(name, []):
                share[span.start : span.stop] = 1 / ranks
                ends.append(span.stop)
            for span in self._spans(name, kind.gathered):
                share[span.start : span.stop] = 1
                added.append(Collective(span.start, span.output_bytes, True, ranks, "context"))
            for span in self._spans(name, {*kind.attention, *kind.traced}):
                # Queries, keys, values and outputs, of which the last are kept on both sides of the exchange.
                size = span.output_bytes * self.work[span.start : span.stop].min() / ranks
                added.append(Collective(span.stop - 1, 2 * size, False, ranks, "context"))
                self.also_saved[span.stop - 1] += size
        if self._chunk_width:
            share[max(ends, default=len(share)) :] = 1 / ranks
        self.exchanges = [replace(each, nbytes=each.nbytes * share[each.time]) for each in self.exchanges] + added
        self.work *= share
        self._made *= share

    def _spread_experts(self, plan: ExpertPlan) -> None:
        for span in self._spans("", plan.stacks):
            self.weight_share[span.start : span.stop] /= plan.ranks
            size = span.output_bytes * self.run.experts_per_token / self.layout.context
            self.exchanges.append(Collective(span.stop - 1, size, False, plan.ranks, "context"))

    def _cut(self, plan: PipelinePlan) -> None:
        """Assign the operators to pipeline ranks, and record the bytes that cross each cut."""
        tensors, made = self.trace.tensors, collections.Counter[str]()
        for before, stage in itertools.pairwise(plan.stages):
            made.update(name for entry, name, _ in before.calls if entry != GENERATION)
            names = [name for entry, name, _ in stage.calls if entry != GENERATION]
            starts = (span.start for name in names for span in self.trace.calls.get(name, [])[made[name] :])
            start = next(starts, self.trace.end)
            self.rank_at[start:] = stage.rank
            crosses = tensors.learned & tensors.per_row & (tensors.born < start) & (tensors.last_read >= start)
            self.cuts.append((before.rank, stage.rank, float(self.sizes[crosses].sum())))


@dataclass(frozen=True)
class HeldParameter:
    """One parameter on a pipeline rank, with its size in bytes."""

    name: str
    # After the tensor and expert splits, and before the data axis shards it.
    nbytes: float
    # The same in the dtype that FSDP gathers it in.
    gathered_bytes: float
    # What drawing it at random takes beside it: whole rows, in float32.
    source_bytes: float
    # FSDP gathers a block at a time. "" is everything else, which stays gathered throughout a step.
    block: str
    is_tied_across_stages: bool
    is_trained: bool = True
    # Over how many of the data and context ranks the expert axis has spread it.
    spread: int = 1


class Parameters:
    """The sizes, tied names and blocks of a model's parameters, read once for all layouts."""

    def __init__(self, meta_model: nn.Module, autocast: torch.dtype | None) -> None:
        self.blocks = block_names(meta_model)
        blocks = set(self.blocks)
        parameters = dict(meta_model.named_parameters())
        self._aliases = aliases(meta_model)
        self._frozen = {name for name, value in parameters.items() if not value.requires_grad}
        self._sizes = {name: (parameters[name].numel(), size) for name, size in bytes_per_value(meta_model).items()}
        self._homes = {name: next((a for a in ancestors(name) if a in blocks), "") for name in parameters}
        self._narrow = dict.fromkeys(cast_by_autocast(meta_model), autocast.itemsize) if autocast else {}
        self.buffer_bytes = sum(buffer.nbytes for buffer in meta_model.buffers())

    def by_pipeline_rank(self, plan: Plan, ranks: int) -> list[list[HeldParameter]]:
        cuts = plan.tensor.cuts() if plan.tensor else {}
        owners = plan.pipeline.owners() if plan.pipeline else {}
        held: list[list[HeldParameter]] = [[] for _ in range(ranks)]
        for name, names in self._aliases.items():
            cut = next((cuts[alias] for alias in names if alias in cuts), None)
            count, itemsize = self._sizes[name]
            experts = plan.expert.cut(name) if plan.expert else None
            holders = owners.get(name, [0])
            share = widest_share(cut) * widest_share(experts)
            parameter = HeldParameter(
                name,
                nbytes=count * share * itemsize,
                gathered_bytes=count * share * self._narrow.get(name, itemsize),
                source_bytes=4 * count * (widest_share(cut) if cut and cut.dim == 0 else 1),
                block=self._homes[name],
                is_tied_across_stages=len(holders) > 1,
                is_trained=name not in self._frozen,
                spread=len(experts.ranges) if experts else 1,
            )
            for rank in holders:
                held[rank].append(parameter)
        return held
