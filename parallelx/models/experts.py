"""Recognises mixture-of-experts weights that are stacked in one tensor, by their shapes."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

from parallelx.models.cut import Cut, Ranges, spans
from parallelx.models.structure import has_parameters

# torch's `grouped_mm` takes only rows of a multiple of this many bytes.
ROW_ALIGNMENT = 16


@dataclass(frozen=True)
class ExpertStack:
    """A module that holds, for every expert, matrices into an inner width and one back out of it."""

    width: int
    # For each parameter that has the inner width: its dim, and how many projections are fused along it.
    dims: dict[str, tuple[int, int]]

    # Experts are this wide in a sketch, where their real width would take too long.
    narrow_width: ClassVar[int] = 17

    @classmethod
    def of(cls, module: nn.Module) -> "ExpertStack | None":
        """The module's stack of experts, or None if its parameters do not have those shapes."""
        shapes = {name: parameter.shape for name, parameter in module.named_parameters(recurse=False)}
        stacks = [name for name, shape in shapes.items() if len(shape) == 3 and min(shape) > 1]
        if len(stacks) < 2 or any(has_parameters(child) for child in module.children()):
            return None
        # Like squares are the blocks of block-diagonal matrices, unless the module says that they are experts.
        if len({size for name in stacks for size in shapes[name][1:]}) == 1 and not hasattr(module, "num_experts"):
            return None
        # The last stack leads back out, so its inner width is on the other dim than that of the rest.
        for inward in (1, 2):
            width, outer = shapes[stacks[-1]][3 - inward], shapes[stacks[-1]][inward]
            if all(shapes[name][3 - inward] == outer and shapes[name][inward] % width == 0 for name in stacks[:-1]):
                hidden = getattr(module, "hidden_dim", getattr(module, "hidden_size", outer))
                if outer != hidden:
                    continue
                dims = {name: (inward, shapes[name][inward] // width) for name in stacks[:-1]}
                biases = {f"{name}_bias": (1, parts) for name, (_, parts) in dims.items() if f"{name}_bias" in shapes}
                return cls(width, dims | biases | {stacks[-1]: (3 - inward, 1)})
        return None

    def narrowed(self, name: str, shape: torch.Size) -> torch.Size:
        """The shape of the parameter `name` with its inner width reduced to `narrow_width`."""
        if name not in self.dims:
            return shape
        dim, parts = self.dims[name]
        return torch.Size(parts * self.narrow_width if at == dim else size for at, size in enumerate(shape))

    @property
    def unit(self) -> int:
        """The granularity of a shard, in features, which keeps it aligned in every dtype in which the whole is."""
        return math.gcd(self.width, ROW_ALIGNMENT // torch.bfloat16.itemsize)

    def cuts(self, width: int, ranks: int, *, interleaved: bool, unit: int = 1) -> dict[str, Cut]:
        """Each rank's shard of experts that are `width` wide, in whole units."""
        shards = tuple(((start * unit, stop * unit),) for start, stop in spans(width // unit, ranks))
        return self.following(Cut(0, width, shards), interleaved=interleaved)

    def following(self, features: Cut, *, interleaved: bool) -> dict[str, Cut]:
        """The cuts that leave each rank these inner features. Fused projections lie in a row, or alternate."""
        width = features.size

        def ranges(parts: int, held: Ranges) -> Ranges:
            if interleaved:
                return tuple((start * parts, stop * parts) for start, stop in held)
            return tuple((part * width + start, part * width + stop) for part in range(parts) for start, stop in held)

        return {
            name: Cut(dim, parts * width, tuple(ranges(parts, held) for held in features.ranges))
            for name, (dim, parts) in self.dims.items()
        }
