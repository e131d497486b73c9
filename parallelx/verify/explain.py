"""Says what a wrong tensor looks like, where that is plain."""

import torch

# A guess must account for all but this share of the error.
_UNEXPLAINED = 0.25
_MOST_VALUES = 2**24


def explain(
    actual: torch.Tensor, truth: torch.Tensor, *, bias: torch.Tensor | None = None, ranks: tuple[int, ...] = ()
) -> str | None:
    """A clause such as "it is 2 times the reference's". `ranks` are the sizes of the axes that split the model."""
    if actual.shape != truth.shape or not truth.numel():
        return None
    width = truth.shape[-1] if truth.ndim else 1
    actual, truth = (each.reshape(-1, width)[: max(1, _MOST_VALUES // width)].double() for each in (actual, truth))
    if not actual.isfinite().all():
        return "it has NaN or infinity"
    if not actual.any():
        return "it is all zeros"
    error = actual - truth

    def fits(guess: torch.Tensor) -> bool:
        return bool((actual - guess).norm() < _UNEXPLAINED * error.norm())

    for times, words in ((1, "its bias was added twice"), (-1, "its bias is missing")):
        if bias is not None and bias.shape == (width,) and fits(truth + times * bias.double().cpu()):
            return words
    slope = float((actual * truth).sum() / truth.square().sum().clamp(min=1e-300))
    if fits(slope * truth):
        for size in ranks:
            for factor, verb in ((size, "multiplied"), (1 / size, "divided")):
                if size > 1 and abs(slope / factor - 1) < 0.02:
                    return f"it is the reference's {verb} by the number of ranks, {size}"
        return scaled_by(slope)
    for dim, noun in ((0, "rows"), (1, "columns")):
        moved = (actual.sort(dim).values - truth.sort(dim).values).norm() < 0.1 * error.norm()
        if moved and truth.shape[dim] > 1:
            return f"its {noun} are in another order"
    few = []
    for dim, noun in ((1, "rows"), (0, "columns")):
        squares = error.square().sum(dim)
        wrong = squares > max(25 * float(squares.median()), 1e-3 * float(squares.max()))
        if squares[wrong].sum() > 0.6 * squares.sum():
            some = f"{int(wrong.sum())} of its {len(squares)} {noun}"
            words = f"most of the error is in {some}, from index {int(wrong.nonzero()[0])}"
            few.append((float(wrong.float().mean()), words))
    if few:
        return min(few)[1]
    # The terms of a sum are about at right angles, so one of them is at right angles to the rest.
    is_a_term = abs(float((actual * error).sum())) < 0.25 * float(actual.norm() * error.norm())
    if is_a_term and any(size > 1 and abs(slope * size - 1) < 0.4 for size in ranks):
        return "it looks like one rank's part of a sum"
    return None


def scaled_by(factor: float) -> str:
    """The clause for a scaled tensor, with enough digits to tell the factor from 1."""
    digits = 4 if abs(factor - 1) >= 1e-3 else 7
    return f"it is {factor:.{digits}g} times the reference's"
