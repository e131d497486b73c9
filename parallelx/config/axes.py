"""The axes of a layout, as data. Layout names, the mesh and the layout search are all derived from this table."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Axis:
    """One dimension of the device mesh."""

    # Its key under `parallel`, and its group in the mesh.
    name: str
    # Its prefix in a layout's name, as in `tp2`.
    label: str
    # Ranks along an axis that divides rows see different inputs; those along one that divides weights, the same.
    divides: Literal["rows", "weights"]
    # Its place in the mesh. Ranks along the deepest axis are neighbours, so that is the one which talks most.
    depth: int


# In the order of a layout's name.
AXES = (
    Axis("data", "dp", divides="rows", depth=1),
    Axis("tensor", "tp", divides="weights", depth=2),
    Axis("pipeline", "pp", divides="weights", depth=0),
)
MESH_ORDER = tuple(axis.name for axis in sorted(AXES, key=lambda axis: axis.depth))
