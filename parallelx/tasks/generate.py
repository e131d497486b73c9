"""Generation with transformers' own `generate`, greedy or sampled."""

import itertools
from typing import Any

import torch
from transformers import LogitsProcessor, LogitsProcessorList

from parallelx.data.batch import batch_rows
from parallelx.data.inputs import Inputs
from parallelx.errors import ConfigError
from parallelx.jobs.job import Job, Runner, Workload
from parallelx.models.generation_settings import one_token_at_a_time
from parallelx.result import Check
from parallelx.tasks.base import Run, Task, Timed
from parallelx.tasks.forward import with_text
from parallelx.verify.compare import Evidence
from parallelx.verify.observation import Observation

Tokens = list[list[int]]


class Generate(Task):
    generates = True
    _last_timed: torch.Tensor | None = None

    def workload(self, inputs: Inputs) -> Workload:
        settings = self.settings
        prompts = inputs.prompts(settings.batch_size, settings.seq_len or 8)
        length = prompts["input_ids"].shape[1] if "input_ids" in prompts else 0
        # An encoder-decoder's output starts afresh, from one start token.
        start = 1 if inputs.is_encoder_decoder else length
        new_tokens = settings.max_length - start if settings.max_length else settings.max_new_tokens
        if new_tokens < 1:
            raise ConfigError([f"The prompt has {start} tokens, which leaves none to generate. Raise task.max_length."])
        inputs.check_length(max(length, start + new_tokens), "task.max_new_tokens, or shorten the prompt")
        return Workload(prompts=prompts, new_tokens=new_tokens, pad_token_id=inputs.pad_token_id)

    def observe(self, run: Run, name: str = "logits") -> None:
        """Logits are compared on the same prefix, so a run that leaves the plain model's text is led along it too."""
        expected = run.reference_values[name] if run.reference_values else None
        tokens, logits = self.decode(run.job, run.runner, forced=expected if run.is_reference else None)
        run.observation.values[name] = tokens
        run.observation.record(name, logits)
        run.observation.record(f"tokens.{name}", torch.tensor([token for row in tokens for token in row]), store=False)
        if expected and tokens != expected:
            run.observation.record(f"led.{name}", self.decode(run.job, run.runner, forced=expected)[1])

    def check(self, job: Job, evidence: Evidence, name: str = "logits", noise: float = 0.0) -> list[Check]:
        expected, tokens = evidence.plain.values[name], evidence.ours.values[name]
        steps = torch.arange(evidence.truth[name].shape[1])
        unfinished = steps < torch.tensor([len(row) for row in expected]).unsqueeze(1)
        closeness = evidence.output(
            name, mask=unfinished, ours=name if tokens == expected else f"led.{name}", noise=noise
        )
        title = name.replace("logits", "tokens")
        if closeness.passed and evidence.ours.values.get("timed tokens differ"):
            return [
                closeness,
                Check(title, False, None, None, "a timed run", "its tokens are not the first run's"),
            ]
        if tokens == expected:
            return [closeness, Check(title, True, 0, 0, detail="the same as the plain model's")]
        parted = [
            (step, row)
            for row, pair in enumerate(zip(tokens, expected, strict=False))
            if (step := _parting(*pair)) is not None
        ]
        step, row = min(parted, default=(0, min(len(tokens), len(expected))))
        where = f"token {step + 1} of row {row + 1}"
        if closeness.passed and self._is_near_tie(job, evidence, name, parted):
            return [closeness, Check(title, True, None, None, detail=f"a near tie, decided by rounding, at {where}")]
        return [closeness, Check(title, False, len(parted), 0, where, f"{len(parted)} of {len(expected)} rows differ")]

    def timed(self, run: Run, name: str = "logits") -> dict[str, Timed]:
        job, runner = run.job, run.runner
        tokens = run.observation.values.get(name) or self.decode(job, runner)[0]

        def step() -> None:
            self._last_timed = self._generate(job, runner)

        return {
            "step": Timed(step, sum(map(len, tokens)), len(tokens)),
            "first_token": Timed(lambda: self._generate(job, runner, max_new_tokens=1)),
        }

    def observe_again(self, run: Run) -> None:
        if self._last_timed is not None:
            tokens = run.observation.values["logits"]
            timed = self._last_timed[:, -max(map(len, tokens)) :]
            run.observation.record("tokens.timed", timed, store=False)
            rows = zip(timed.tolist(), tokens, strict=True)
            run.observation.values["timed tokens differ"] = any(row[: len(own)] != own for row, own in rows)

    def retrace(self, run: Run) -> None:
        self.decode(run.job, run.runner, forced=run.reference_values["logits"] if run.reference_values else None)

    def output(self, job: Job, observation: Observation, name: str = "logits") -> dict[str, Any]:
        return with_text(job, job.workload.prompts or {}, observation.values[name])

    def decode(self, job: Job, runner: Runner, forced: Tokens | None = None) -> tuple[Tokens, torch.Tensor]:
        """Each row's new tokens up to its end token, and the logits of every step."""
        assert job.workload.prompts is not None
        options: dict[str, Any] = {"return_dict_in_generate": True, "output_logits": True}
        if forced:
            own = forced[runner.own_rows(batch_rows(job.workload.prompts))]
            options["logits_processor"] = LogitsProcessorList([_Lead(own)])
        output = self._generate(job, runner, **options)
        ends = runner.model.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        rows = output.sequences[:, -len(output.logits) :].tolist()
        tokens = [row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)] for row in rows]
        return tokens, torch.stack(output.logits, 1).cpu()

    def _generate(self, job: Job, runner: Runner, **extra: Any) -> Any:
        settings, workload = self.settings, job.workload
        options: dict[str, Any] = {
            "max_new_tokens": workload.new_tokens,
            "pad_token_id": workload.pad_token_id,
            "do_sample": settings.sample,
            **one_token_at_a_time(runner.model.generation_config),
            "return_dict_in_generate": False,
            # On CUDA transformers would compile a static-cache run by itself; here that is what `compile` is for.
            "disable_compile": True,
        }
        if settings.sample:
            options |= {"temperature": settings.temperature, "top_k": settings.top_k, "top_p": settings.top_p}
            torch.manual_seed(self.config.seed)
        if settings.cache == "static":
            options["cache_implementation"] = "static"
        return runner.generate(workload.prompts or {}, **options | extra)

    def _is_near_tie(self, job: Job, evidence: Evidence, name: str, parted: list[tuple[int, int]]) -> bool:
        """True if our own run had the logits that were just checked, and the plain `generate` picks our tokens
        when it is handed them."""
        free, led = evidence.ours[name], evidence.ours[f"led.{name}"]
        if not parted or any(not torch.allclose(free[row, : step + 1], led[row, : step + 1]) for step, row in parted):
            return False
        runner, steps = evidence.plain_runner(), iter(free.unbind(1))

        def hand_over(_module: Any, _inputs: Any, output: Any) -> None:
            if (logits := next(steps, None)) is not None:
                output.logits = logits.unsqueeze(1).to(output.logits.device)

        runner.model.register_forward_hook(hand_over)
        return self.decode(job, runner)[0] == evidence.ours.values[name]


class _Lead(LogitsProcessor):
    """Leaves only the given token possible at each step."""

    def __init__(self, tokens: Tokens) -> None:
        self._steps = itertools.zip_longest(*tokens, fillvalue=0)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chosen = torch.tensor(next(self._steps, [0] * len(scores)), device=scores.device).unsqueeze(1)
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0.0)


def _parting(ours: list[int], expected: list[int]) -> int | None:
    return next((at for at, (one, other) in enumerate(itertools.zip_longest(ours, expected)) if one != other), None)
