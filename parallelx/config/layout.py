"""The layout: how many ranks each axis has, and the name that stands for that."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from parallelx.config.section import Count, Section, Size
from parallelx.errors import UserError


@dataclass(frozen=True)
class Axis:
    """One way of splitting."""

    # Its key under `parallel`, and its group in the mesh.
    name: str
    # Its prefix in a layout's name, as in `tp2`.
    label: str
    # Ranks along an axis that divides rows are given different inputs. Along the others they are given the same.
    divides: Literal["rows", "positions", "weights"]
    # Its place in the mesh. Ranks along the deepest axis are neighbours, so that is the one which talks most.
    # None for an axis that adds no ranks, but lies across those of others.
    depth: int | None


# In the order of a layout's name.
AXES = (
    Axis("data", "dp", divides="rows", depth=1),
    Axis("context", "cp", divides="positions", depth=2),
    Axis("expert", "ep", divides="weights", depth=None),
    Axis("tensor", "tp", divides="weights", depth=3),
    Axis("pipeline", "pp", divides="weights", depth=0),
)
MESH_AXES = tuple(axis for axis in AXES if axis.depth is not None)
MESH_ORDER = tuple(axis.name for axis in sorted(MESH_AXES, key=lambda axis: axis.depth or 0))


Schedule = Literal["gpipe", "1f1b", "interleaved", "zbv"]


class Layout(Section):
    """The size of each axis of the device mesh, and its options."""

    data: Size = 1
    """Data parallelism: ranks that each take some rows of the batch."""
    tensor: Size = 1
    """Tensor parallelism: ranks that each hold a shard of every layer."""
    pipeline: Size = 1
    """Pipeline parallelism: ranks that each hold some of the layers."""
    context: Size = 1
    """Context parallelism: ranks that each hold a part of every sequence."""
    expert: Size = 1
    """Expert parallelism: experts are spread over this many of the data and context ranks."""
    sequence: bool = False
    """Sequence parallelism: between tensor-parallel layers, each rank keeps a part of the sequence."""
    chunked_loss: bool = True
    """Compute the model's cross-entropy in chunks, without ever holding the logits."""
    zero: Annotated[int, Field(ge=0, le=3, strict=True)] = 0
    """The ZeRO stage. 0 is DDP, 1 shards the optimizer state, and 2 and 3 are FSDP2. 3 reshards after the forward."""
    replicas: Size = 1
    """Under ZeRO 2 or 3, this many groups of data ranks each hold all shards (HSDP)."""
    microbatches: Size | None = None
    """The micro-batches in which a pipeline runs a batch. The default in training is 4 for each rank."""
    schedule: Schedule = "1f1b"
    """The pipeline's schedule. `interleaved` and `zbv` put two stages on each rank."""
    stage_layers: list[Count] | None = None
    """The layers in each stage, as in [7,5]. The default balances their cost."""
    plan: str | None = None
    """A plan.yaml that says how to shard each layer, in place of the derived plan. It is verified first."""
    auto: bool = False
    """Search for the fastest layout that passes. `parallel=auto` sets it."""
    devices: Size | None = None
    """How many devices the search may use."""
    candidates: Count = 4
    """How many of the most promising layouts the search times."""

    @model_validator(mode="after")
    def _with_ranks_for_the_experts(self) -> Self:
        """If `data` is 1, raise it to the fewest ranks over which the experts can be spread."""
        if self.data == 1 and self._least_data > 1 and not self.auto:
            self.data = self._least_data
        return self

    @classmethod
    def from_name(cls, name: str) -> "Layout":
        """The layout whose `name` this is, with its parts in any order."""
        keys = {axis.label: axis.name for axis in AXES} | {"fsdp": "data", "zero": "zero", "replicas": "replicas"}
        words = [] if name == "single" else name.split("_")
        parts = [re.fullmatch(rf"({'|'.join(keys)})(\d+)", word) for word in words]
        values = {keys[part[1]]: int(part[2]) for part in parts if part}
        if "sp" in words:
            values["sequence"] = True
        if len(values) < len(parts):
            raise UserError(f"{name!r} is not a layout. Join axes, each once, as in 'dp2_tp2_pp2', or pass a Layout.")
        if "fsdp" in name and values.get("zero", 3) < 2:
            unsharded = name.replace("fsdp", "dp")
            raise UserError(f"{name!r} is not a layout, as FSDP is ZeRO 2 or 3. Write {unsharded!r}.")
        return cls.of({"zero": 3 if "fsdp" in name else 0} | values)

    @classmethod
    def of(cls, layout: "Layout | Mapping[str, Any] | str") -> "Layout":
        """The layout from its name or its fields. Raises UserError."""
        if isinstance(layout, str):
            return cls.from_name(layout)
        try:
            return cls.model_validate(layout)
        except ValidationError as error:
            faults = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg'].lower()}" for each in error.errors())
            fields = ", ".join(cls.model_fields)
            raise UserError(f"{layout!r} is not a layout ({faults}). Its fields are {fields}.") from None

    @property
    def sizes(self) -> dict[str, int]:
        """The number of ranks along each axis of the mesh."""
        return {axis.name: getattr(self, axis.name) for axis in MESH_AXES}

    @property
    def world_size(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def token_ranks(self) -> int:
        """The data and context ranks. They work on different tokens with the same weights, which ZeRO shards."""
        return self.data * self.context

    @property
    def shards(self) -> int:
        """The number of data and context ranks in each replica."""
        return self.token_ranks // self.replicas

    @property
    def shards_weights(self) -> bool:
        return self.zero >= 2 and self.shards > 1

    @property
    def conflict(self) -> str | None:
        """A message if the keys contradict each other, or else None."""
        if self.sequence and self.tensor == 1:
            return (
                "parallel.sequence divides the sequence among tensor ranks. Set parallel.tensor, or parallel.context."
            )
        if self.replicas > 1 and self.zero < 2:
            return f"parallel.replicas={self.replicas} is for sharded weights. Set parallel.zero to 2 or 3, or drop it."
        if self.replicas > 1 and (self.token_ranks % self.replicas or self.shards < 2):
            return (
                f"parallel.data={self.data} ranks cannot form {self.replicas} equal replicas of two or more shards. "
                "parallel.data counts the ranks of all replicas: raise it to a multiple, or lower parallel.replicas."
            )
        if self.shards % self.expert:
            ranks = f"{self.shards} data and context ranks"
            if self.replicas > 1:
                ranks += " of a replica"
            return f"parallel.expert={self.expert} does not divide the {ranks}. Make parallel.data a multiple of it."
        return None

    @property
    def fault_factors(self) -> tuple[int, ...]:
        """The group sizes, the tensor axis first. A missing or doubled reduction scales a result by one of them."""
        return self.tensor, self.data, self.pipeline, self.context, self.expert, self.world_size

    @property
    def _least_data(self) -> int:
        return self.expert // math.gcd(self.expert, self.context)

    @property
    def stages(self) -> int:
        """Pipeline stages in all: the looping schedules put two on each rank."""
        return self.pipeline * (2 if self.pipeline > 1 and self.schedule in ("interleaved", "zbv") else 1)

    @property
    def name(self) -> str:
        """A short label such as `dp2_tp2`."""
        parts = {axis.name: f"{axis.label}{size}" for axis in AXES if (size := getattr(self, axis.name)) > 1}
        replicas = f"_replicas{self.replicas}" if self.replicas > 1 else ""
        if self.zero == 3 and "data" in parts:
            parts["data"] = f"fsdp{self.data}{replicas}"
        elif self.zero and (sharded := next((name for name in ("data", "context") if name in parts), None)):
            parts[sharded] += f"_zero{self.zero}{replicas}"
        elif self.data == self._least_data:
            parts.pop("data", None)
        if self.sequence and "tensor" in parts:
            parts["tensor"] += "_sp"
        return "auto" if self.auto else "_".join(parts.values()) or "single"
