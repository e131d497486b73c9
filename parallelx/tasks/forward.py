"""One forward pass in evaluation mode."""

import functools
from typing import Any

import torch

from parallelx.data.batch import ModelInputs, batch_rows, batch_tokens
from parallelx.data.inputs import Inputs
from parallelx.jobs.job import Job, Runner, Workload
from parallelx.result import Check
from parallelx.tasks.base import Run, Task, Timed
from parallelx.tasks.plain import PlainRunner
from parallelx.utils.redaction import redact
from parallelx.verdict.compare.outputs import outputs_of, unpadded
from parallelx.verdict.evidence import Evidence
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.record.sampling import LogitSketch
from parallelx.verdict.record.step import FORWARD, Call
from parallelx.verdict.reference.model import Mode
from parallelx.verdict.reference.row_parts import RowParts


class Forward(Task):
    def workload(self, inputs: Inputs) -> Workload:
        rows, length = self.shape(inputs)
        if self.config.data.name == "prompts":
            rows = self.settings.batch_size or len(self.settings.prompts)
        return Workload([inputs.batch(rows, length, labels=False)])

    def observe(self, run: Run) -> None:
        with run.watching(FORWARD, modules=True):
            record_forward(run.runner, run.observation, run.job.workload.batches[0])

    def observe_again(self, run: Run) -> None:
        first = run.observation
        batch = run.job.workload.batches[0]
        for name, value in outputs_of(run.runner.forward(batch, gather=True), batch_rows(batch)).items():
            first.record(f"again.{name}", value, store=name in first and not value.cpu().equal(first[name]))

    def check(self, job: Job, evidence: Evidence) -> list[Check]:
        batch = job.workload.batches[0]
        mask = unpadded(batch, job.model.config)
        call = Call(
            batch, Mode(autocast=job.autocast), evidence.actual.outputs(), traces=evidence.traces.get(FORWARD, [])
        )
        call.expected, call.mask = (evidence.truth.outputs(), evidence.noise_run.outputs()), mask
        checks = evidence.judge.forward(call)
        for index, first in enumerate(checks):
            if first.passed and (again := f"again.{first.name}") in evidence.actual:
                if call.has_routing:
                    evidence = evidence.replayed(functools.partial(record_forward, batch=batch), call)
                later = evidence.output(first.name, mask=mask, actual_name=again)
                later.detail = "the first call was right, and a later one was not"
                checks[index] = first if later.passed else later
        return checks

    def timed(self, run: Run) -> dict[str, Timed]:
        batch = run.job.workload.batches[0]
        return {"step": Timed(lambda: run.runner.forward(batch, gather=False), batch_tokens(batch), batch_rows(batch))}

    def output(self, job: Job, observation: Observation) -> dict[str, Any]:
        """For a decoder that was given real text, the likeliest next token of each row."""
        batch = job.workload.batches[0]
        is_decoder = job.model.model_class.can_generate() and "decoder_input_ids" not in batch
        if self.config.data.name == "synthetic" or not is_decoder or "attention_mask" not in batch:
            return {}
        last = batch["attention_mask"].sum(1) - 1
        tokens = observation["logits"][torch.arange(len(last)), last].argmax(-1, keepdim=True).tolist()
        return with_text(job, batch, tokens)


def record_forward(
    runner: Runner,
    observation: Observation,
    batch: ModelInputs,
    logits_as: str | None = None,
    sketch: LogitSketch | None = None,
) -> None:
    """Record all outputs, or under the name `logits_as` only the first. Given a `sketch`, only that of the logits."""
    parts = runner.parts if isinstance(runner, PlainRunner) else RowParts()
    for part in parts.of(batch):
        outputs = outputs_of(runner.forward(part, gather=True), batch_rows(part), sketch)
        if logits_as is None:
            observation.values["outputs"] = list(outputs)
        for name, value in ({logits_as: outputs["logits"]} if logits_as else outputs).items():
            if parts.size and parts.current:
                observation.store_rows(name, value, first=parts.current.start, total=batch_rows(batch))
            else:
                observation.record(name, value)
        del outputs, value


def with_text(job: Job, prompts: ModelInputs, tokens: list[list[int]]) -> dict[str, Any]:
    output: dict[str, Any] = {"token_ids": tokens}
    if tokenizer := job.model.tokenizer():
        output["text"] = tokenizer.batch_decode(tokens, skip_special_tokens=True)
        if redact(output["text"]) != output["text"]:
            # The model has repeated a secret, which the ids would spell out.
            del output["token_ids"]
        if "input_ids" in prompts:
            real = prompts.get("attention_mask", torch.ones_like(prompts["input_ids"])).bool()
            rows = [row[keep].tolist() for row, keep in zip(prompts["input_ids"], real, strict=True)]
            output["prompts"] = tokenizer.batch_decode(rows, skip_special_tokens=True)
    return output
