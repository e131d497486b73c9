"""What a diff has found. Its checks are added in the order in which data flows, so the first failure is the cause."""

from dataclasses import dataclass, field
from typing import Any

from parallelx.result import Check, Result, worst_of_each_name
from parallelx.verdict.findings import Findings

_MOST_LISTED = 4


@dataclass
class Differences(Findings):
    # Why the two could not be shown to be equal, although nothing differs that should not. They give `partial`.
    gaps: list[str] = field(default_factory=list)
    # What may be behind a difference and is none by itself, such as two versions of a library.
    suspects: list[str] = field(default_factory=list)
    # For the result's fields of these names.
    metrics: dict[str, float] = field(default_factory=dict)
    output: dict[str, Any] = field(default_factory=dict)

    def same(self, name: str, detail: str | None, error: float | None = None, limit: float | None = None) -> None:
        self.add(Check(name, True, error, limit, detail=detail))

    def differ(
        self,
        name: str,
        where: str,
        seen: str | None,
        error: float | None = None,
        limit: float | None = None,
        step: int | None = None,
    ) -> None:
        self.add(Check(name, False, error, limit, where, seen), step)

    def differ_first(self, name: str, places: list[tuple[str, str]]) -> None:
        """Fail at the first of these places, each of which comes with what was seen there, and list the others."""
        (where, seen), *others = places
        also = f"; also {listed([each for each, _ in others])}" if others else ""
        self.differ(name, where, seen + also)

    def conclude(self, result: Result) -> None:
        super().conclude(result)
        failed = worst_of_each_name([check for check in self.comparisons if not check.passed])
        result.metrics |= self.metrics
        differences = [{"kind": each.name, "where": each.where, "seen": each.detail} for each in failed]
        result.output |= self.output | {"differences": differences}
        if failed:
            lines = [_first_difference(failed[0])]
            if later := [f"{check.name}, at {check.where}" for check in failed[1:]]:
                lines.append(f"Later differences: {'; '.join(later)}.")
            result.reason = "\n".join(lines + self.suspects)
            result.notes += self.gaps
            return
        result.notes += self.suspects
        if result.verdict == "pass" and self.gaps:
            result.verdict, result.reason = "partial", "\n".join([*self.gaps, "Nothing else differs."])


def listed(names: list[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def both(one: Any, other: Any) -> str:
    return f"it is {one!r:.80} in A, and {other!r:.80} in B"


def _first_difference(check: Check) -> str:
    seen = f": {check.detail}" if check.detail else ""
    size = ""
    if check.error is not None and check.limit:
        size = f" The difference is {check.error:.2g}, where rounding error explains up to {check.limit:.2g}."
    return f"The first difference is in the {check.name}, at {check.where}{seen}.{size}"
