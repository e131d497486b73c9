"""A context plan: which blocks work on a part of the sequence, and how the rest reaches what mixes positions."""

from dataclasses import dataclass, field
from typing import Literal

# How attention sees the other ranks' positions: all positions of some heads, or all keys for its own queries.
# The keys of cross-attention are another sequence's, which every rank has whole.
Exchange = Literal["heads", "keys", "cross"]


@dataclass(frozen=True)
class Positions:
    """Where the positions lie in a tensor of `ndim` dims."""

    dim: int
    ndim: int
    # The dim runs over the rows and the positions together.
    folded: bool = False


@dataclass
class Signature:
    """The tensors of a module's call that run along the sequence, by paths such as `position_embeddings.0`."""

    # The first is the module's main input.
    arguments: dict[str, Positions]
    # None for an output that is known to be whole.
    outputs: dict[str, Positions | None]


@dataclass
class BlockPlan:
    """How each of the like modules `blocks` works on a part. All other names are relative to a block."""

    blocks: list[str]
    signature: Signature
    # The exchanges that were proved for each module that calls transformers' attention interface.
    attention: dict[str, list[Exchange]] = field(default_factory=dict)
    # Modules that mix positions in another way. Every rank runs them on the whole sequence.
    gathered: dict[str, Signature] = field(default_factory=dict)
    # Modules that compute attention or count positions themselves. They get shards that pass for the whole.
    traced: dict[str, Signature] = field(default_factory=dict)
    # The layers in those that treat each position alone.
    per_position: dict[str, Signature] = field(default_factory=dict)
    # Modules that the planner's inputs did not reach.
    unproved: list[str] = field(default_factory=list)

    @property
    def is_wholly_divided(self) -> bool:
        return not self.gathered and all(self.attention.values())


@dataclass
class ContextPlan:
    ranks: int
    kinds: list[BlockPlan]
    # Blocks that every rank runs on the whole sequence, under the reason.
    whole: dict[str, list[str]] = field(default_factory=dict)
    # Blocks that the inputs do not reach with a sequence, such as an image tower's.
    unused: list[str] = field(default_factory=list)

    def by_block(self) -> dict[str, BlockPlan]:
        return {name: kind for kind in self.kinds for name in kind.blocks}
