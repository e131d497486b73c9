"""Divides a traced pass among the ranks, as a plan and a layout would."""

import collections
import itertools
import math
from dataclasses import dataclass

import numpy

from parallelx.config.schema import Config
from parallelx.estimating.probe import Pass
from parallelx.models.cut import Cut
from parallelx.models.structure import join
from parallelx.planning.plan import GENERATION, Plan, Split


@dataclass(frozen=True)
class Exchange:
    """A collective of the tensor axis, on a tensor of `nbytes` for each row."""

    time: int
    nbytes: float
    gathers: bool


def widest_share(cut: Cut | None) -> float:
    """The largest fraction of a tensor that any rank holds under `cut`."""
    return max(cut.widths) / cut.size if cut else 1.0


class Division:
    """A traced pass under one layout: each operator's share of the work, its stage, and the collectives.

    Figures are those of the tensor and data rank with the largest share.
    """

    def __init__(self, run: Pass, plan: Plan, config: Config) -> None:
        self.run, self.trace, self.layout = run, run.trace, config.parallel
        layout, end = self.layout, run.trace.end
        self.own_rows = math.ceil(run.rows / layout.data)
        self.parts = min(config.task.accumulate, self.own_rows) if run.trains else 1
        wanted = layout.microbatches or layout.pipeline * (4 if run.trains else 1)
        is_pipelined = layout.pipeline > 1 and not run.new_tokens
        self.microbatches = min(wanted, math.ceil(self.own_rows / self.parts)) if is_pipelined else 1
        # In one call of the model.
        self.rows = math.ceil(self.own_rows / (self.parts * self.microbatches))

        # For each operator, a rank's share of its work, of the tensors that it makes, and of those that are cached.
        self.work, self._made, self._cached = numpy.ones((3, end + 1))
        self.exchanges: list[Exchange] = []
        for split in plan.tensor.splits if plan.tensor else []:
            for scope in split.scopes:
                self._split(split, scope)
        tensors = self.trace.tensors
        made = numpy.where(tensors.growth > 0, self._cached[tensors.born], self._made[tensors.born])
        share = numpy.where(tensors.per_row, numpy.where(tensors.learned, made, 1) * self.rows, self.work[tensors.born])
        self.sizes = tensors.bytes * share * ~(tensors.is_cast & (layout.zero >= 2 and layout.data > 1))

        # For each operator, the pipeline rank that runs it.
        self.rank_at = numpy.zeros(end + 1, int)
        # For each cut, the ranks on both sides and the bytes that cross it in one call.
        self.cuts: list[tuple[int, int, float]] = []
        if plan.pipeline:
            self._cut(plan)

    def _split(self, split: Split, scope: str) -> None:
        calls = self.trace.calls
        if split.kind != "paired":
            share = max(map(widest_share, split.cuts.values()))
            for span in calls.get(scope, []):
                self.work[span.start : span.stop] = share
                if split.kind == "experts":
                    self._made[span.start : span.stop] = share
                self.exchanges.append(Exchange(span.stop - 1, span.output_bytes, split.kind == "gathered"))
            return
        share = widest_share(split.cuts[f"{split.row}.weight"])
        # Key and value heads are repeated where there are fewer of them than ranks.
        key_share = max(widest_share(split.cuts[f"{column}.weight"]) for column in split.columns)
        starts = sorted(span.start for column in split.columns for span in calls.get(join(scope, column), []))
        previous = 0
        for row in calls.get(join(scope, str(split.row)), []):
            start = next((start for start in starts if start >= previous), row.start)
            self.work[start : row.stop] = self._made[start : row.start] = share
            self._cached[start : row.start] = key_share
            self.exchanges.append(Exchange(row.stop - 1, row.output_bytes, gathers=False))
            previous = row.stop

    def _cut(self, plan: Plan) -> None:
        assert plan.pipeline is not None
        tensors, made = self.trace.tensors, collections.Counter[str]()
        for before, stage in itertools.pairwise(plan.pipeline.stages):
            made.update(name for entry, name, _ in before.calls if entry != GENERATION)
            spans = (
                span
                for entry, name, _ in stage.calls
                if entry != GENERATION
                for span in self.trace.calls.get(name, [])[made[name] :]
            )
            start = next((span.start for span in spans), self.trace.end)
            self.rank_at[start:] = stage.rank
            crosses = tensors.learned & tensors.per_row & (tensors.born < start) & (tensors.last_read >= start)
            self.cuts.append((before.rank, stage.rank, float(self.sizes[crosses].sum())))
