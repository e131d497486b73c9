"""The RLHF loop: generate, switch to training and back, generate again, then train and generate anew."""

import dataclasses
from typing import Any

from parallelx.config.schema import Config
from parallelx.data.inputs import Inputs
from parallelx.jobs.job import Job, Workload
from parallelx.result import Check
from parallelx.tasks.base import Run, Timed
from parallelx.tasks.generate import Generate
from parallelx.tasks.train import Train
from parallelx.verdict.evidence import Evidence
from parallelx.verdict.record.observation import Observation

_BEFORE, _AFTER = "logits before training", "logits after training"


class Hybrid(Train):
    generates = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._generate = Generate(config)

    def workload(self, inputs: Inputs) -> Workload:
        workload, training = self._generate.workload(inputs), super().workload(inputs)
        workload.batches, workload.steps_done = training.batches, training.steps_done
        return workload

    def observe(self, run: Run) -> None:
        runner = run.runner
        self._generate.observe(run, _BEFORE)
        if not run.is_reference:
            runner.set_training(True)
            runner.set_training(False)
            run.observation.values["again"] = self._generate.decode(run.job, runner)[0]
        super().observe(run)
        # The reference for this is a replay from the ranks' weights.
        if not run.is_reference:
            runner.set_training(False)
            self._generate.observe(run, _AFTER)

    def check(self, job: Job, evidence: Evidence) -> list[Check]:
        values = evidence.actual.values
        pairs = zip(values["again"], values[_BEFORE], strict=True)
        changed = [f"row {row}" for row, (again, before) in enumerate(pairs, 1) if again != before]
        again = Check("tokens after switching modes", not changed, len(changed), 0, changed[0] if changed else None)
        findings = evidence.judge.findings
        findings.comparisons += [*self._generate.check(job, evidence, _BEFORE), again]
        if weights := self.judge(job, evidence):
            logits, tokens = self._generate.check_by_replay(job, evidence, _AFTER, weights)
            self._generate.add_modules(logits, job, evidence, _AFTER, weights)
            # Training may leave a model too noisy for this, when its steps have been judged already.
            findings.comparisons += [dataclasses.replace(logits, decided=True), tokens]
        return findings.checks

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
        self._generate.retrace(run, _BEFORE)
        super().retrace(run)

    def output(self, job: Job, observation: Observation) -> dict[str, Any]:
        before, after = (self._generate.output(job, observation, name) for name in (_BEFORE, _AFTER))
        after.pop("prompts", None)
        renamed = {f"{key}_after_training": value for key, value in after.items()}
        return before | renamed | super().output(job, observation)
