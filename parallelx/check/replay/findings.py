"""What a check has found: the judge's comparisons, the known faults that explain them, and what it could not check."""

from collections.abc import Container
from dataclasses import dataclass, field

from parallelx.check.faults import FIXES, OWN_LOSS, fix_for, option_for
from parallelx.result import Check, Result, TrainStep
from parallelx.verdict.findings import Findings

_ORDER = (
    *("first weights", "rows", "targets", "outputs", "routing", "slopes", "gradients", "gradient norm", "loss"),
    *("weights", "optimizer state", "replicas"),
)
_COMPARE_SPLITS = (
    "To test it, check the script with --keep-record under two splits of the same batch, such as on one rank and on "
    "two, and give both folders to `parallelx diff`."
)


@dataclass
class ScriptFindings(Findings):
    # The names that the user has given to `--accept`.
    accepted: Container[str] = ()
    framework: str | None = None
    # What was seen, under the name of the fault; and what could not be checked, under the name that accepts it.
    diagnoses: dict[str, str] = field(default_factory=dict)
    gaps: dict[str, str] = field(default_factory=dict)
    # The failed checks that the diagnoses account for.
    explained: list[Check] = field(default_factory=list)
    steps: dict[int, TrainStep] = field(default_factory=dict)
    _intended: dict[str, str] = field(default_factory=dict)

    def add(self, check: Check, step: int | None = None, *, is_explained: bool = False) -> None:
        super().add(check, step)
        if is_explained:
            self.explained.append(check)

    def diagnose(self, fault: str, seen: str) -> None:
        """Record a known fault. If several steps show it, the first one's description is kept."""
        assert fault in FIXES
        self.diagnoses.setdefault(fault, seen)

    def takes_as_intended(self, name: str, seen: str) -> bool:
        """Whether the user has accepted this finding. If so, it becomes a note."""
        if name in self.accepted:
            self._intended.setdefault(name, seen)
        return name in self.accepted

    def fail(
        self, name: str, where: str, fault: str, seen: str, step: int | None = None, size: float | None = None
    ) -> None:
        """Add a failed check that has no limit, together with its diagnosis, unless that is accepted."""
        if not self.takes_as_intended(fault, seen):
            self.add(Check(name, False, size, None, where, fault), step, is_explained=True)
            self.diagnose(fault, seen)

    def leave_unchecked(self, name: str, what: str) -> None:
        """Record that something central was not checked, which makes a `pass` `partial` unless it is accepted."""
        if not self.takes_as_intended(name, what):
            self.gaps.setdefault(name, what)

    def step(self, number: int) -> TrainStep:
        return self.steps.setdefault(number, TrainStep(number, None, None))

    def conclude(self, result: Result) -> None:
        """The reason for a failure is the diagnoses, and then the first failed check that they do not explain."""
        if OWN_LOSS in self.gaps or OWN_LOSS in self._intended:
            self.comparisons = [check for check in self.comparisons if check.name != "loss" or not check.passed]
        result.notes += [f"{_headline(name)} was accepted: {seen}" for name, seen in self._intended.items()]
        super().conclude(result)
        result.checks.sort(key=lambda check: _ORDER.index(check.name))
        result.steps = list(self.steps.values())
        fixes = {name: fix_for(name, self.framework) for name in FIXES if name in self.diagnoses}
        result.output["diagnoses"] = [
            {"fault": name, "seen": self.diagnoses[name], "fix": fix} for name, fix in fixes.items()
        ]
        gaps = [f"{_headline(name)}: {what}" for name, what in self.gaps.items()]
        if result.verdict == "pass" and gaps:
            options = " ".join(_option(name) for name in self.gaps)
            result.verdict = "partial"
            result.reason = "\n".join([*gaps, f"Everything else passed. To accept this, pass {options}."])
            if OWN_LOSS in self.gaps:
                result.reason += f"\n{_COMPARE_SPLITS}"
        else:
            result.notes += gaps
        if result.verdict == "fail":
            lines = [f"{_headline(name)}: {self.diagnoses[name]}\nFix: {fix}" for name, fix in fixes.items()]
            others = [check for check in self.comparisons if not check.passed and check not in self.explained]
            others.sort(key=lambda check: _ORDER.index(check.name))
            result.reason = "\n".join(lines + [check.failure() for check in others[:1]])


def _headline(name: str) -> str:
    return name[0].upper() + name[1:]


def _option(name: str) -> str:
    return "--own-loss" if name == OWN_LOSS else f"--accept {option_for(name)}"
