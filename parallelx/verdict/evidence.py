"""What a job's `Task.check` gets."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from parallelx.result import Check
from parallelx.verdict.compare.outputs import compare_output
from parallelx.verdict.judge import Judge
from parallelx.verdict.record.micro_batches import MicroBatchTrace
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.record.step import Call
from parallelx.verdict.record.tensor_file import TensorFile
from parallelx.verdict.reference.reference import StepWeights


@dataclass
class Evidence:
    """The ranks' observation beside the plain model's, and the judge that replays what the ranks recorded."""

    actual: Observation
    # The plain model at the job's dtype, the widest run of it, and the run whose distance from that is the noise.
    plain: Observation
    truth: Observation
    noise_run: Observation
    plain_runner: Callable[[], Any]
    judge: Judge
    # By the section in which the task had them recorded.
    traces: dict[str, list[MicroBatchTrace]]

    def output(
        self, name: str, *, mask: torch.Tensor | None = None, actual_name: str | None = None, noise: float = 0.0
    ) -> Check:
        """Compare the vectors along the last dim at the positions in `mask`. `noise` is a floor for the noise."""
        judge = self.judge
        sides = self.actual.stored.get(actual_name or name), self.truth.stored[name], self.noise_run.stored[name]
        check, resolution = compare_output(
            name, *sides, judge.tolerance, judge.reference.factors, mask=mask, noise=noise
        )
        judge.findings.note_resolution("outputs", resolution)
        return check

    def replayed(
        self, observe: Callable[[Any, Observation], None], call: Call, weights: StepWeights | None = None
    ) -> "Evidence":
        """This evidence with a truth and a noise run that `observe` makes anew, with the call's routing."""

        def work(plain: Any) -> Observation:
            folder = self.judge.reference.folder
            observation = Observation(folder, file=TensorFile.temporary(folder))
            observe(plain, observation)
            return observation

        truth, noise_run = self.judge.replayer.whole(work, call, weights)
        return dataclasses.replace(self, truth=truth, noise_run=noise_run)
