"""The names that callers of the job's reference used before `Reference`. They go when those have moved."""

from dataclasses import dataclass
from typing import Any

from parallelx.jobs.verdict.plain import ObservedReference, PlainRunner
from parallelx.verdict.reference.model import Precision

Reference = ObservedReference


@dataclass(frozen=True)
class Variants:
    plain: Precision
    truth: Precision
    noise_run: Precision

    @classmethod
    def of(cls, *_: str) -> "Variants":
        return cls(Precision(is_truth=True), Precision(is_truth=True), Precision(jitter=2**-23))

    def __iter__(self) -> Any:
        return iter([self.plain, self.truth, self.noise_run])


def plain_runner(job: Any, variant: Precision, budget: Any, *, is_truth: bool = False) -> PlainRunner:
    return PlainRunner(job, variant, budget)
