"""A plan: how one model splits under one layout."""

from dataclasses import dataclass, field
from typing import Literal

from parallelx.models.cut import Cut
from parallelx.models.structure import join

# One call of a module: the entry point that was running ("" or the encoder), the module, and which call of it.
Call = tuple[str, str, int]
# The entry point of a `forward` with inputs that only `generate` gives it. No module can have this name.
GENERATION = ".generate"
# How attention sees the other ranks' positions: all positions of some heads, or all keys for its own queries.
# The keys of cross-attention are another sequence's, which every rank has whole.
Exchange = Literal["heads", "keys", "cross"]


@dataclass
class Argument:
    """How to split a module's argument that has an entry per head, such as a position bias."""

    cut: Cut
    # The dim runs over the batch and the heads together.
    folded: bool = False


@dataclass
class Split:
    """How each of the like modules `scopes` is split. All other names are relative to a scope.

    paired     `columns` compute a shard of their outputs, `row` reads that shard, and its outputs are summed
    experts    the scope computes with a shard of every expert, and its outputs are summed
    gathered   the scope is a linear layer that computes a shard of its outputs, which are then joined
    embedding  the scope looks up the tokens in its shard of the vocabulary, and the results are summed
    """

    kind: Literal["paired", "experts", "gathered", "embedding"]
    scopes: list[str]
    cuts: dict[str, Cut]
    columns: list[str] = field(default_factory=list)
    row: str | None = None
    # Whole on every rank but applied to that rank's shard, so their gradients are summed.
    shared: list[str] = field(default_factory=list)
    # Likewise for the outputs [start, stop) of layers that every rank computes whole, such as a latent key.
    shared_outputs: dict[str, tuple[int, int]] = field(default_factory=dict)
    # Head counts and widths, with each rank's value.
    attributes: dict[str, list[int]] = field(default_factory=dict)
    arguments: dict[str, Argument] = field(default_factory=dict)


@dataclass
class TensorPlan:
    """The tensor-parallel splits of a model, and the reasons for what is not split in the best way."""

    ranks: int
    splits: list[Split]
    # Matrices that stay whole on every rank, under the reason.
    replicated: dict[str, list[str]] = field(default_factory=dict)
    # Gathered layers whose pair could not be proved, under the reason. They save memory but cost more collectives.
    unpaired: dict[str, list[str]] = field(default_factory=dict)

    def by_scope(self) -> list[tuple[str, Split]]:
        return [(scope, split) for split in self.splits for scope in split.scopes]

    def cuts(self) -> dict[str, Cut]:
        return {join(scope, name): cut for scope, split in self.by_scope() for name, cut in split.cuts.items()}

    def layers(self) -> list[str]:
        """The full names of the layers whose `forward` is split: columns, rows, experts and single layers."""
        return [join(scope, name) for scope, split in self.by_scope() for name in [*split.columns, split.row or ""]]

    def shared(self) -> set[str]:
        """The full names of the replicated parameters whose gradients are summed over the ranks."""
        return {join(scope, name) for scope, split in self.by_scope() for name in split.shared}


@dataclass
class Stage:
    """One pipeline stage: its rank, the module calls that it runs, and the parameters that it holds."""

    rank: int
    calls: list[Call]
    blocks: int
    # Share of the model's estimated cost.
    cost: float
    parameters: list[str]
    # Outputs, as (call, which of its tensors), that no later stage reads.
    unneeded: set[tuple[Call, int]]


@dataclass
class PipelinePlan:
    """A model's pipeline stages, in the order in which they run."""

    stages: list[Stage]
    # The encoder, which `generate` calls on its own.
    encoder: str | None = None
    # Inputs that `generate` adds, with which the model makes other calls: those of the entry point GENERATION.
    generation_inputs: tuple[str, ...] = ()

    def owners(self) -> dict[str, list[int]]:
        """The pipeline ranks that hold each parameter."""
        ranks: dict[str, set[int]] = {}
        for stage in self.stages:
            for name in stage.parameters:
                ranks.setdefault(name, set()).add(stage.rank)
        return {name: sorted(held) for name, held in ranks.items()}


@dataclass
class ExpertPlan:
    """The stacks of experts that are spread over the expert ranks."""

    ranks: int
    # The number of experts in each.
    stacks: dict[str, int]
    # Stacks that every rank holds whole, under the reason.
    whole: dict[str, list[str]] = field(default_factory=dict)

    def cut(self, parameter: str) -> Cut | None:
        """Which experts of the named parameter each rank holds, or None if it is in no stack that is spread."""
        count = self.stacks.get(parameter.rpartition(".")[0])
        return Cut.even(0, count, self.ranks) if count else None


@dataclass(frozen=True)
class Positions:
    """Where the positions lie in a tensor of `ndim` dims."""

    dim: int
    ndim: int
    # The dim runs over the rows and the positions together.
    folded: bool = False


@dataclass
class CallLayout:
    """The tensors of a module's call that run along the sequence, by paths such as `position_embeddings.0`."""

    # The first is the module's main input.
    arguments: dict[str, Positions]
    # None for an output that is known to be whole.
    outputs: dict[str, Positions | None]


@dataclass
class BlockPlan:
    """How each of the like modules `blocks` works on a part. All other names are relative to a block."""

    blocks: list[str]
    signature: CallLayout
    # The exchanges that were proved for each module that calls transformers' attention interface.
    attention: dict[str, list[Exchange]] = field(default_factory=dict)
    # Modules that mix positions in another way. Every rank runs them on the whole sequence.
    gathered: dict[str, CallLayout] = field(default_factory=dict)
    # Modules that compute attention or count positions themselves. They get shards that pass for the whole.
    traced: dict[str, CallLayout] = field(default_factory=dict)
    # The layers in those that treat each position alone.
    per_position: dict[str, CallLayout] = field(default_factory=dict)
    # Modules that the planner's inputs did not reach.
    unproved: list[str] = field(default_factory=list)

    @property
    def is_wholly_divided(self) -> bool:
        return not self.gathered and all(self.attention.values())


@dataclass
class ContextPlan:
    """Which blocks work on a part of the sequence, and how each reaches the other positions."""

    ranks: int
    kinds: list[BlockPlan]
    # Blocks that every rank runs on the whole sequence, under the reason.
    whole: dict[str, list[str]] = field(default_factory=dict)
    # Blocks that the inputs do not reach with a sequence, such as an image tower's.
    unused: list[str] = field(default_factory=list)

    def by_block(self) -> dict[str, BlockPlan]:
        return {name: kind for kind in self.kinds for name in kind.blocks}


@dataclass
class Plan:
    """A model's plan for each axis. Each is None where parallelx does not split along that axis."""

    tensor: TensorPlan | None = None
    pipeline: PipelinePlan | None = None
    context: ContextPlan | None = None
    expert: ExpertPlan | None = None

    @property
    def divides_weights(self) -> bool:
        """Whether ranks hold different weights, other than by ZeRO."""
        return bool(self.tensor or self.pipeline or self.expert)
