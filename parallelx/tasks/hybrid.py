"""The RLHF loop: generate, switch to training and back, generate again, then train and generate anew."""

import dataclasses
from typing import Any

from parallelx.config.schema import Config
from parallelx.data.inputs import Inputs
from parallelx.jobs.job import Job, Workload
from parallelx.result import Check
from parallelx.tasks.base import Run, Task, Timed
from parallelx.tasks.generate import Generate
from parallelx.tasks.train import Train
from parallelx.verdict.evidence import Evidence
from parallelx.verdict.record.observation import Observation

_BEFORE, _AFTER = "logits before training", "logits after training"


class Hybrid(Task):
    trains = generates = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._generate, self._train = Generate(config), Train(config)

    def workload(self, inputs: Inputs) -> Workload:
        workload, training = self._generate.workload(inputs), self._train.workload(inputs)
        workload.batches, workload.steps_done = training.batches, training.steps_done
        return workload

    def observe(self, run: Run) -> None:
        runner = run.runner
        self._generate.observe(run, _BEFORE)
        if not run.is_reference:
            runner.set_training(True)
            runner.set_training(False)
            run.observation.values["again"] = self._generate.decode(run.job, runner)[0]
        self._train.observe(run)
        # The reference for this is a replay from our weights.
        if not run.is_reference:
            runner.set_training(False)
            self._generate.observe(run, _AFTER)

    def finish(self, run: Run) -> None:
        self._train.finish(run)

    def check(self, job: Job, evidence: Evidence) -> list[Check]:
        values = evidence.ours.values
        changed = [
            row for row, pair in enumerate(zip(values["again"], values[_BEFORE], strict=True)) if pair[0] != pair[1]
        ]
        again = Check(
            "tokens after switching modes", not changed, len(changed), 0, f"row {changed[0] + 1}" if changed else None
        )
        findings = evidence.judge.findings
        findings.comparisons += [*self._generate.check(job, evidence, _BEFORE), again]
        if weights := self._train.judge(job, evidence):
            logits, tokens = self._generate.check_by_replay(job, evidence, _AFTER, weights)
            self._generate.add_modules(logits, job, evidence, _AFTER, weights)
            # Training may leave a model too noisy for this, when its steps have been judged already.
            findings.comparisons += [dataclasses.replace(logits, decided=True), tokens]
        return findings.checks

    def can_stream(self) -> bool:
        return self._train.can_stream()

    def temporary_bytes(self, job: Job) -> int:
        return self._train.temporary_bytes(job)

    def timed(self, run: Run) -> dict[str, Timed]:
        """One turn of the loop. Its tokens are the generated ones."""
        runner, batch = run.runner, run.job.workload.batches[0]
        runner.set_training(False)
        generation = self._generate.timed(run, _AFTER)

        def turn() -> None:
            generation["step"].call()
            runner.set_training(True)
            runner.train_step(batch)
            runner.set_training(False)

        return generation | {"step": Timed(turn, generation["step"].tokens, generation["step"].examples)}

    def retrace(self, run: Run) -> None:
        self._generate.decode(
            run.job, run.runner, forced=run.reference_values[_BEFORE] if run.reference_values else None
        )
        super().retrace(run)

    def output(self, job: Job, observation: Observation) -> dict[str, Any]:
        before, after = (self._generate.output(job, observation, name) for name in (_BEFORE, _AFTER))
        after.pop("prompts", None)
        return (
            before
            | {f"{key}_after_training": value for key, value in after.items()}
            | self._train.output(job, observation)
        )
