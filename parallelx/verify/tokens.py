"""Where two generations part, and whether a near tie explains it."""

import itertools

import torch

from parallelx.verify.pieces import Reader
from parallelx.verify.tolerance import Tolerance

Tokens = list[list[int]]
# A step and a row, both from 0.
Place = tuple[int, int]
NO_TIE = "the reference's scores for the two tokens are further apart than its noise"


def partings(actual: Tokens, expected: Tokens) -> list[Place]:
    """For each row that differs, the first step at which it does."""
    places = []
    for row, pair in enumerate(itertools.zip_longest(actual, expected, fillvalue=list[int]())):
        steps = (step for step, (one, other) in enumerate(itertools.zip_longest(*pair)) if one != other)
        places += [(step, row) for step in itertools.islice(steps, 1)]
    return places


def place_of(step: int, row: int) -> str:
    return f"token {step + 1} of row {row + 1}"


def first_false_tie(
    logits: tuple[Reader, Reader, Reader], tolerance: Tolerance, tokens: Tokens, rivals: Tokens
) -> Place | None:
    """The first place where a token gained more on its rival, the truth's best, than the noise in the logits allows.

    `logits` are the actual ones, the truth's and the noise run's.
    """
    places = sorted(
        (step, row) for row, own in enumerate(tokens) for step, token in enumerate(own) if token != rivals[row][step]
    )
    if not places:
        return None
    actual, truth, noisy = (read() for read in logits)
    noises = (noisy - truth).where(truth.abs() < 1e4, 0).square().mean(-1).sqrt().nan_to_num(0)
    for step, row in places:
        pair = torch.tensor([tokens[row][step], rivals[row][step]])
        errors = actual[row, step, pair].double() - truth[row, step, pair]
        rounding = tolerance.floor * float(truth[row, step, pair].abs().max())
        # Either logit may be off, and each by more than the typical one is.
        limit = 4 * tolerance.multiple * max(float(noises[row, step]), float(noises.median()), rounding / 2)
        if not errors[0] - errors[1] <= limit:
            return step, row
    return None
