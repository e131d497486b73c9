"""How far a result may be from the truth, given how far the plain model is."""

import dataclasses
import math
from dataclasses import dataclass

import torch

from parallelx.errors import NoReference
from parallelx.result import Check

FLOAT32_EPSILON = torch.finfo(torch.float32).eps
# Under this limit on the outputs, a replay of each module would add little.
SHARP_ENOUGH = 1e-4


@dataclass(frozen=True)
class Tolerance:
    """The ranks' error may be `multiple` times the plain model's own, which is never taken to be below `floor`."""

    multiple: float
    floor: float
    ceiling: float = math.inf
    # Past this limit a wrong result could pass, so passing decides nothing.
    too_noisy: float = 1e-2
    # The share of `multiple` that is allowed for the error over many values, which varies little by chance.
    share_for_many: float = 1.0
    # False where the plain model's error says nothing about how far a single value may be off.
    judges_single_values: bool = True

    @classmethod
    def of(cls, dtype: torch.dtype) -> "Tolerance":
        if dtype.itemsize == 2:
            return cls(4, torch.finfo(dtype).eps / 2, too_noisy=1.0)
        # A float64 model still computes its loss and many norms in float32, so float32 sets its limits too.
        return cls(10, FLOAT32_EPSILON, ceiling=1e-4 if dtype == torch.float64 else math.inf)

    @property
    def is_coarse(self) -> bool:
        return self.floor > FLOAT32_EPSILON

    def for_one_module(self, tensor_ranks: int) -> "Tolerance":
        """A module on its own input may round only once, which on average is less than half of `floor`.

        Summing two ranks' parts gives up to 1.4 times the plain model's error, and each further rank rounds again.
        """
        share = min(1.0, 2.5 * math.sqrt(max(1.0, tensor_ranks / 2)) / self.multiple)
        return dataclasses.replace(self, floor=self.floor / 2, share_for_many=share) if self.is_coarse else self

    def for_one_backward(self, tensor_ranks: int) -> "Tolerance":
        """Tensor ranks round their terms of an input's gradient, and the plain model only the sum.

        Where the terms cancel, and a large activation multiplies what is left, one value is far off and none is wrong.
        """
        is_rounded_in_terms = self.is_coarse and tensor_ranks > 1
        return dataclasses.replace(self.for_one_module(tensor_ranks), judges_single_values=not is_rounded_in_terms)

    def limit(self, *noises: float) -> float:
        if not all(map(math.isfinite, noises)):
            raise NoReference(
                "The unsplit model itself overflows or gives NaN, so there is nothing to compare with. In training, "
                "try a lower learning rate. In float16 or float64, try bfloat16 or float32."
            )
        return min(self.multiple * max(self.floor, *noises), self.ceiling)


def verdict_on(
    name: str, error: float, limit: float, where: str, detail: str | None = None, *, step: int | None = None
) -> Check:
    """A check of one error against its limit. Only a failure has `where` and `detail`, and NaN fails."""
    check = Check(name, error <= limit, error if math.isfinite(error) else None, limit, step=step)
    return check if check.passed else dataclasses.replace(check, where=where, detail=detail)
