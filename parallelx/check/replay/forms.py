"""Chooses the form of the plain model that a step is judged against, and so judges the script's patches."""

import collections
import contextlib
import math
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from parallelx.check.pickled_module import Patch
from parallelx.check.record import RecordedStep
from parallelx.check.replay.findings import ScriptFindings
from parallelx.check.replay.plain import CannotRun, PlainModel, ScriptModel
from parallelx.check.replay.weighting import Weighting
from parallelx.errors import Unsupported, cause_of
from parallelx.result import Check
from parallelx.utils.memory import is_out_of_memory
from parallelx.verdict.compare.distance import norm_of
from parallelx.verdict.findings import Findings, RandomModel
from parallelx.verdict.judge import StepVerdict, run_judge_in_memory
from parallelx.verdict.record.step import StepRecord
from parallelx.verdict.replay import Replayer

T = TypeVar("T")
_NOT_REPEATED = (
    "The unsplit model gives different results for the same call: it draws random numbers that were not recorded, "
    "as under torch.compile, or its forward changes its own weights."
)
# Which patches a form has.
_NONE, _HOOKS, _ALL = range(3)


@dataclass
class Attempt:
    """The judge's findings on a step under one weighting, against one form of the plain model."""

    weighting: Weighting
    record: StepRecord
    found: Findings
    verdict: StepVerdict
    replayer: Replayer

    @property
    def failed(self) -> list[Check]:
        return [check for check in self.found.comparisons if not check.passed]

    @property
    def wrong_output(self) -> Check | None:
        return next((check for check in self.failed if check.name != "gradients"), None)

    @property
    def scale(self) -> float:
        """The norm of the ranks' gradients over the true one. 0 if that is no number."""
        norm = math.hypot(*(norm_of(read()) for read in self.verdict.actual.values()))
        true = self.verdict.truth.norm if self.verdict.truth else 0.0
        return norm / true if 0 < norm < math.inf and 0 < true < math.inf else 0.0

    @property
    def misscaling(self) -> float:
        return abs(math.log(scale)) if (scale := self.scale) else math.inf

    @property
    def misses_parameters(self) -> bool:
        """Whether the ranks have a gradient for a parameter that the plain model never read."""
        unread = self.verdict.actual.keys() & self.found.coverage.never_ran
        return any(self.verdict.actual[name]().any() for name in unread)


class PlainForms:
    """The plain model has its libraries' stock code.

    It gets the script's hooks, and then its other patches, only if it cannot do without them what the ranks did. Later
    steps start from the form that the earlier ones needed.
    """

    def __init__(self, index: int, findings: ScriptFindings, folder: Path) -> None:
        self._index, self._findings, self._folder = index, findings, folder
        self._level = _ALL if "wrong backward" in findings.accepted else _NONE
        self._plain: PlainModel | None = None
        self._left_out: list[str] = []
        self._has_judged_patches = self._level == _ALL

    def plain(self, step: RecordedStep) -> PlainModel:
        patches = self._patches(step, self._level)
        if self._plain is None or self._plain.step is not step or self._plain.patches != patches:
            self._plain = PlainModel(self._index, step, self._folder, patches)
        return self._plain

    def _patches(self, step: RecordedStep, level: int) -> tuple[Patch, ...]:
        sent = step.first.models[self._index].module
        patches = (each for each in (sent.patches if sent else []) if each.label not in self._left_out)
        return tuple(each for each in patches if level >= (_HOOKS if each.is_hook else _ALL))

    def _higher_levels(self, step: RecordedStep) -> list[int]:
        counts = [len(self._patches(step, level)) for level in (_NONE, _HOOKS, _ALL)]
        return [level for level in range(self._level + 1, _ALL + 1) if counts[level] > counts[level - 1]]

    def run(self, step: RecordedStep, work: Callable[[ScriptModel], T]) -> T:
        """Do `work` with the model that rounds as the ranks do, in the first form that can."""
        while True:
            references = self.plain(step).references
            try:
                with _running_the_script():
                    return work(references[0].model(False))
            except (CannotRun, KeyError) as error:
                if not (levels := self._higher_levels(step)):
                    lacking = Unsupported(f"The loss reads the output {error}, which the unsplit model lacks.")
                    raise lacking if isinstance(error, KeyError) else error from error.__cause__
                self._level = levels[0]
            except Exception as error:
                if not is_out_of_memory(error) or len(references) == 1:
                    raise
                references.pop(0).release()

    def twice(self, step: RecordedStep, work: Callable[[ScriptModel], T]) -> tuple[T, T]:
        """Do `work` with the truth, and then with the model that rounds as the ranks do."""
        outcomes: list[tuple[T, T]] = []
        with _running_the_script():
            references = self.plain(step).references
            found = run_judge_in_memory(references, lambda judge: outcomes.append(judge.replayer.twice(work)))
        if found.undecided:
            raise found.undecided
        return outcomes[-1]

    def first_attempt(self, step: RecordedStep, weighting: Weighting, record: StepRecord) -> Attempt:
        """Judge the step against the first form that computes what the ranks did; or else against the stock one."""
        first_level = self._level
        differing: list[Attempt] = []
        refusals: list[Unsupported] = []
        for level in [first_level, *self._higher_levels(step)]:
            self._level = level
            try:
                attempt = self.attempt(step, weighting, record)
            except Unsupported as error:
                refusals.append(error)
                continue
            if attempt.wrong_output or (attempt.failed and attempt.misses_parameters):
                differing.append(attempt)
                continue
            stock = differing[-1] if differing else None
            if level == _ALL and stock and stock.wrong_output and not stock.misses_parameters:
                labels = [patch.label for patch in self._patches(step, _ALL) if not patch.is_hook]
                self._has_judged_patches = True
                self._judge_patch(labels, stock.wrong_output)
            elif level == _ALL and not self._has_judged_patches:
                self._has_judged_patches = True
                self._findings.note("The replay ran the script's patches, since the stock code cannot replace them.")
                self._judge_each_patch(step, weighting, record)
            return attempt
        self._level = first_level
        if not differing:
            raise refusals[0]
        return differing[0]

    def _judge_each_patch(self, step: RecordedStep, weighting: Weighting, record: StepRecord) -> None:
        """Some patch is needed. Any other kind of them is still judged against the stock code that it replaces."""
        kinds = collections.defaultdict(list)
        for patch in (each for each in self._patches(step, _ALL) if not each.is_hook):
            kinds[re.sub(r"\d+", "", patch.label)].append(patch.label)
        if len(kinds) < 2:
            return
        for labels in kinds.values():
            self._left_out = labels
            try:
                stock = self.attempt(step, weighting, record)
            except Unsupported:
                continue
            finally:
                self._left_out = []
            if stock.wrong_output and not stock.misses_parameters:
                return self._judge_patch(labels, stock.wrong_output)

    def _judge_patch(self, labels: list[str], wrong: Check) -> None:
        """The ranks compute what these patches do, and that is not what the stock code does."""
        label = next((each for each in labels if each.endswith(f" {wrong.where}")), labels[0])
        size = "" if wrong.error is None else f" by {wrong.error:.2g}"
        seen = f"the script has replaced {label}, and {wrong.where} then differs from the stock module{size}."
        if not self._findings.takes_as_intended("changed forward", seen):
            self._findings.add(wrong, is_explained=True)
            self._findings.diagnose("changed forward", seen)

    def attempt(self, step: RecordedStep, weighting: Weighting, record: StepRecord) -> Attempt:
        runs: list[tuple[StepVerdict, Replayer]] = []
        with _running_the_script():
            found = run_judge_in_memory(
                self.plain(step).references, lambda judge: runs.append((judge.step(record), judge.replayer))
            )
        if isinstance(found.undecided, RandomModel):
            raise Unsupported(_NOT_REPEATED)
        if found.undecided:
            raise found.undecided
        return Attempt(weighting, record, found, *runs[-1])


@contextlib.contextmanager
def _running_the_script() -> Iterator[None]:
    """Raise CannotRun in the place of what the script's module raises."""
    try:
        yield
    except Exception as error:
        frames = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
        if ScriptModel.call.__code__ not in frames or is_out_of_memory(error):
            raise
        raise CannotRun(f"The unsplit model cannot run the script's inputs ({cause_of(error)}).") from error
