"""The axes of a layout, as data. Layout names, the mesh and the layout search are all derived from this table."""

from dataclasses import dataclass
from typing import Literal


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
