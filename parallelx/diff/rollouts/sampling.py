"""Finds the sampling settings under which a model's logits give the logged log-probabilities most nearly."""

import functools
import math
from dataclasses import dataclass

import torch

# The likeliest tokens are kept one by one, and the others in groups that each reach this much further down the order.
_EXACT_RANKS, _GROWTH = 256, 1.02
_TEMPERATURES = [round(0.05 * each, 2) for each in range(1, 41)] + [2.5, 3.0, 4.0, 5.0]
_TOP_PS = torch.tensor([*(each / 100 for each in range(10, 100)), 0.995, 0.999]).double()
# Those that people set beside a top-p.
_USUAL_TOP_KS = (20, 40, 50, 64, 100)
_MIN_PS = torch.tensor(
    [0.001, 0.005, 0.01, 0.02, 0.025, 0.03, 0.05, 0.08, 0.1, 0.15, 0.2, 0.25, 0.3], dtype=torch.float64
)
_FITTED_TOKENS = 192
# A further setting must leave no more than this share of the squared error.
GAIN = 0.7


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None

    def count_beside(self, temperature: float) -> int:
        """How many settings it has that a sampler at this temperature has not."""
        return (self.temperature != temperature) + 3 - [self.top_k, self.top_p, self.min_p].count(None)


@dataclass
class Distributions:
    """The logits at some positions, in order of size, with that of the token which was chosen at each."""

    logits: torch.Tensor
    # How many tokens each column stands for.
    counts: torch.Tensor
    chosen: torch.Tensor

    @classmethod
    def of(cls, logits: torch.Tensor, tokens: list[int]) -> "Distributions":
        logits = logits.float().cpu().clamp(min=-1e4)
        ordered, ends = logits.sort(1, descending=True).values, _group_ends(logits.shape[1])
        top = ordered[:, :1].double()
        counts = ends.diff(prepend=ends.new_zeros(1))
        means = torch.segment_reduce(ordered - top, "mean", lengths=counts.expand(len(logits), -1), axis=1)
        return cls(means, counts, logits.gather(1, torch.tensor(tokens)[:, None])[:, 0] - top[:, 0])

    @classmethod
    def joined(cls, parts: list["Distributions"]) -> "Distributions":
        return cls(torch.cat([each.logits for each in parts]), parts[0].counts, torch.cat([e.chosen for e in parts]))

    def log_probabilities(self, sampling: Sampling) -> torch.Tensor:
        """Those of the chosen tokens."""
        kept = masses = self._masses(sampling.temperature, sampling.top_k)
        if sampling.top_p:
            kept = _nucleus(masses, torch.tensor([sampling.top_p], dtype=torch.float64))
        elif sampling.min_p:
            kept = self._above(masses, sampling.temperature, torch.tensor([sampling.min_p], dtype=torch.float64))
        return self.chosen / sampling.temperature - kept[:, -1].log()

    def best_sampling(self, logged: torch.Tensor, noise: torch.Tensor, stated: float) -> Sampling:
        """The fewest settings that fit, beside the temperature that the user has `stated`."""
        step = math.ceil(len(logged) / _FITTED_TOKENS)
        few = Distributions(self.logits[::step], self.counts, self.chosen[::step])
        fit = functools.partial(few._fits, logged[::step], noise[::step])
        found = [fit(each) for each in _TEMPERATURES]
        candidates = [each for _, each in fit(stated)]
        for kind in range(len(candidates)):
            rough = min((each[kind] for each in found), key=lambda pair: pair[0])[1].temperature
            nearby = (fit(round(rough + each / 100, 2))[kind] for each in range(-4, 5))
            candidates.append(min(nearby, key=lambda pair: pair[0])[1])

        def price(sampling: Sampling) -> float:
            error = squared_error(logged, self.log_probabilities(sampling), noise)
            return error / GAIN ** sampling.count_beside(stated)

        return min(candidates, key=price)

    def _fits(self, logged: torch.Tensor, noise: torch.Tensor, temperature: float) -> list[tuple[float, Sampling]]:
        """At this temperature, the least error with no cut, with a top-k, with a top-p, with both, and with a min-p."""
        masses = self._masses(temperature, None)

        def best(kept: torch.Tensor) -> tuple[float, int]:
            errors = _squared((self.chosen / temperature - logged)[:, None] - kept.log(), noise[:, None]).mean(0)
            return float(errors.min()), int(errors.argmin())

        def by_top_p(top_k: int | None) -> tuple[float, Sampling]:
            error, at = best(_nucleus(masses[:, :top_k].contiguous(), _TOP_PS))
            return error, Sampling(temperature, top_k, float(_TOP_PS[at]))

        error, at = best(masses)
        by_top_k = error, Sampling(temperature, int(self.counts[: at + 1].sum()))
        error, at = best(self._above(masses, temperature, _MIN_PS))
        by_min_p = error, Sampling(temperature, min_p=float(_MIN_PS[at]))
        whole = best(masses[:, -1:])[0], Sampling(temperature)
        with_both = min(map(by_top_p, _USUAL_TOP_KS), key=lambda pair: pair[0])
        return [whole, by_top_k, by_top_p(None), with_both, by_min_p]

    def _masses(self, temperature: float, top_k: int | None) -> torch.Tensor:
        """The unnormalised probability of each number of likeliest tokens."""
        columns = top_k and int((self.counts.cumsum(0) <= top_k).sum())
        return ((self.logits[:, :columns] / temperature).exp() * self.counts[:columns]).cumsum(1)

    def _above(self, masses: torch.Tensor, temperature: float, shares: torch.Tensor) -> torch.Tensor:
        """For each share, the mass of the tokens that have at least that much of the likeliest one's probability."""
        kept = torch.searchsorted(
            -self.logits, (-temperature * shares.log()).expand(len(masses), -1).contiguous(), right=True
        )
        return masses.gather(1, (kept - 1).clamp(min=0))


def squared_error(logged: torch.Tensor, expected: torch.Tensor, noise: torch.Tensor) -> float:
    return float(_squared(logged - expected, noise).mean())


def _squared(errors: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """In units of the noise. A large error counts only by its size, so that no few tokens decide the fit."""
    squares = (errors / noise).square()
    return 2 * ((1 + squares).sqrt() - 1) + 1e-12


def _nucleus(masses: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    """For each share, the mass of the fewest tokens that reach it."""
    wanted = masses[:, -1:] * shares
    at = torch.searchsorted(masses, wanted).clamp(max=masses.shape[1] - 1)
    # Within a group of tokens, it is reached almost exactly.
    return masses.gather(1, at).where(at < _EXACT_RANKS, wanted)


@functools.cache
def _group_ends(vocabulary: int) -> torch.Tensor:
    ends = list(range(1, min(vocabulary, _EXACT_RANKS) + 1))
    while ends[-1] < vocabulary:
        ends.append(min(vocabulary, math.ceil(ends[-1] * _GROWTH)))
    return torch.tensor(ends)
