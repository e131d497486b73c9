"""How far one model's outputs are from another's, in the terms that people know: KL, and the top token."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from parallelx.data.batch import batch_rows
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.compare.outputs import outputs_of, unpadded
from parallelx.verdict.reference.model import ReferenceModel

_VALUES_AT_ONCE = 2**22


@dataclass
class Outputs:
    """A model's first output. Unless that has scores over classes or tokens, distances are relative squared errors."""

    values: torch.Tensor
    mask: torch.Tensor
    are_scores: bool

    @classmethod
    @torch.no_grad()
    def of(cls, plain: ReferenceModel, batch: dict[str, Any]) -> "Outputs":
        output = plain.call(batch)
        values, mask = outputs_of(output, batch_rows(batch))["logits"].cpu(), unpadded(batch, plain.model.config)
        if mask is None or mask.shape != values.shape[:-1]:
            mask = torch.ones(values.shape[:-1], dtype=torch.bool)
        return cls(values, mask, "logits" in output and values.shape[-1] > 1)

    @property
    def positions(self) -> int:
        return int(self.mask.sum())

    def divergence(self, other: "Outputs") -> float:
        """The mean of KL(self || other) over the positions, in nats."""
        total = 0.0
        for own, others in zip(self._parts(), other._parts(), strict=True):
            if self.are_scores:
                own, others = own.log_softmax(-1), others.log_softmax(-1)
                total += float((own.exp() * (own - others)).where(own.isfinite(), 0).sum())
            else:
                total += norm_of(own - others) ** 2 / self._mean_square
        return max(0.0, total / self.positions)

    def agreement(self, other: "Outputs") -> float:
        """The share of the positions at which both have the same top token."""
        return float((self.values.argmax(-1) == other.values.argmax(-1))[self.mask].float().mean())

    def random_gradient(self, generator: torch.Generator) -> torch.Tensor:
        """A gradient at the values whose covariance is the curvature of `divergence`."""
        draws = torch.randint(2, self.values.shape, generator=generator, dtype=torch.int8) * 2 - 1
        if not self.are_scores:
            return draws * self.mask[..., None] * (2 / self._mean_square) ** 0.5
        probabilities = self.values.softmax(-1)
        scaled = probabilities.sqrt() * draws
        return (scaled - probabilities * scaled.sum(-1, keepdim=True)) * self.mask[..., None]

    @functools.cached_property
    def _mean_square(self) -> float:
        return max(norm_of(self.values[self.mask]) ** 2 / self.positions, 1e-30)

    def _parts(self) -> Iterator[torch.Tensor]:
        rows, size = self.values.flatten(0, -2), max(1, _VALUES_AT_ONCE // self.values.shape[-1])
        return (rows[part].double() for part in self.mask.flatten().nonzero()[:, 0].split(size))
