"""How much of an adapter's update another model's weight has."""

import torch

from parallelx.diff.rounding import Weight
from parallelx.verdict.compare.distance import norm_of

# A merge that changes fewer values than this might change none, if it were summed in another order.
_TELLING_CHANGES = 16
_SAMPLED = 2**16
# The search for a scale goes up to the largest, and one this near to 1 counts as 1.
_LARGEST_SCALE, _SCALE_SLACK, _BISECTIONS = 64.0, 0.05, 16


def along_update(adapted: Weight, other: Weight) -> tuple[float, float]:
    """The squared norm of the adapter's update, and its product with what the other weight adds to the same base."""
    assert adapted.update is not None and adapted.base is not None
    update = adapted.update
    return norm_of(update) ** 2, float(((other.values.float() - adapted.base) * update).sum(dtype=torch.float64))


def lacks_update(one: Weight, other: Weight, dtype: torch.dtype = torch.float32) -> bool:
    """Whether one side's weight is the other's without its adapter, which a merge in `dtype` would have changed."""
    for adapted, plain in ((one, other), (other, one)):
        if adapted.base is not None and adapted.base.to(plain.values.dtype).equal(plain.values):
            update = adapted.update
            assert update is not None
            base = adapted.base.to(dtype)
            merged = (base.float() + update).to(dtype)
            return int((merged != base).sum()) >= _TELLING_CHANGES
    return False


def other_scale(adapted: Weight, merged: Weight, dtype: torch.dtype) -> float | None:
    """The factor on the adapter's update with which a merge in `dtype` gives `merged`, if that is clearly not 1.

    A slight update is smaller than most values' rounding, so any factor stays within that. It still decides which way
    each value rounds.
    """
    assert adapted.update is not None and adapted.base is not None
    flat = (each.reshape(-1) for each in (adapted.base, adapted.update, merged.values))
    stored, update, target = (each[:: len(each) // _SAMPLED | 1].float() for each in flat)
    # The base may have been cast before the merge.
    bases = [stored, stored.to(dtype).float()]

    def excess(base: torch.Tensor, scale: float) -> torch.Tensor:
        return (base + scale * update).to(dtype).float() - target

    def fitted(base: torch.Tensor) -> tuple[int, float]:
        """How many values the best scale leaves unexplained, and that scale."""
        low, high = 0.0, _LARGEST_SCALE
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if excess(base, middle).dot(update.sign()) < 0 else (low, middle)
        return int(excess(base, high).count_nonzero()), high

    unexplained = min(int(excess(base, 1.0).count_nonzero()) for base in bases)
    if unexplained < _TELLING_CHANGES:
        return None
    left, scale = min(map(fitted, bases))
    return scale if 4 * left < unexplained and abs(scale - 1) > _SCALE_SLACK else None


def scale_in_words(scale: float, names: str) -> str:
    """`names` has the label of the side with the adapter, and then that of the other."""
    if abs(scale) < 0.02:
        return f"{names[1]} has the base's weight, without what {names[0]}'s adapter adds"
    return f"{names[1]} has {scale:.3g} times what {names[0]}'s adapter adds, as with another alpha"
