"""Generation with transformers' own `generate`, greedy or sampled."""

import dataclasses
import itertools
from typing import Any, cast

import torch
from transformers import LogitsProcessor, LogitsProcessorList

from parallelx.backends.base import Engine
from parallelx.data.batch import Batch, batch_rows
from parallelx.data.inputs import Inputs
from parallelx.errors import ConfigError
from parallelx.jobs.job import Job, Runner, Workload
from parallelx.models.generation_settings import one_token_at_a_time, stop_after
from parallelx.parallel.generation import has_stock_loop
from parallelx.result import Check
from parallelx.tasks.base import Run, Task, Timed
from parallelx.tasks.forward import with_text
from parallelx.tasks.one_pass import DECODED_STEPS, can_take_one_pass, logits_in_one_pass, stands_for_decoding
from parallelx.verdict.compare.modules import judge_modules
from parallelx.verdict.compare.outputs import NO_TIE, Tokens, first_false_tie, partings, place_of
from parallelx.verdict.evidence import Evidence
from parallelx.verdict.record.micro_batches import MicroBatchTrace, spans_of
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.record.step import Call
from parallelx.verdict.reference.model import Mode
from parallelx.verdict.reference.reference import StepWeights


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
        return Workload(
            prompts=prompts,
            new_tokens=new_tokens,
            pad_token_id=inputs.pad_token_id,
            language_options=inputs.language_options(),
        )

    def observe(self, run: Run, name: str = "logits") -> None:
        """Generate, and record the tokens and logits. The reference's other runs follow the plain model's tokens."""
        expected = run.reference_values.get(name) if run.reference_values else None
        prompts = run.job.workload.prompts or {}
        own = run.runner.own_rows(batch_rows(prompts))
        batch = Batch(prompts, run.job.model.config)
        inputs = dict(batch if batch.indivisible else batch.take(own.start, own.stop))
        if not run.is_reference:
            cast(Engine, run.runner).prepare_decoding(prompts, self._options(run.job, run.runner), run.compiler)
        if expected and run.narrow and (logits := self._in_one_pass(run, expected, run.narrow[name])) is not None:
            tokens = expected
        else:
            with run.watching(_section(name), modules=True, inputs=inputs):
                tokens, logits = self.decode(run.job, run.runner, forced=expected if run.is_reference else None)
        run.observation.values[name] = tokens
        run.observation.record(name, logits)
        run.observation.record(f"tokens.{name}", torch.tensor([token for row in tokens for token in row]), store=False)

    def _in_one_pass(self, run: Run, tokens: Tokens, narrow: torch.Tensor) -> torch.Tensor | None:
        """The truth's logits along the plain model's tokens, if one forward is shown to give what decoding does."""
        job, runner, prompts = run.job, run.runner, run.job.workload.prompts or {}
        # In 16 bits the noise would hide a real difference between the two.
        if job.is_coarse or not (has_stock_loop(runner.model) and can_take_one_pass(runner.model, prompts, tokens)):
            return None
        options = self._options(job, runner)
        logits = logits_in_one_pass(
            runner.model, lambda batch, **own: runner.generate(batch, **options | own), prompts, tokens
        )
        _, decoded = self.decode(job, runner, forced=tokens, stopping_criteria=stop_after(DECODED_STEPS))
        return logits if logits is not None and stands_for_decoding(logits, decoded, narrow) else None

    def check(self, job: Job, evidence: Evidence, name: str = "logits") -> list[Check]:
        """Logits can be compared only on the same prefix, so other tokens than the plain model's take a replay."""
        expected, tokens = evidence.plain.values[name], evidence.actual.values[name]
        parted = partings(tokens, expected)
        title = name.replace("logits", "tokens")
        if len(tokens) != len(expected):
            return [Check(title, False, None, None, "the rows", f"there are {len(tokens)}, not {len(expected)}")]
        if parted or _call_of(job, evidence, name).has_routing:
            closeness, picks = self.check_by_replay(job, evidence, name)
            if parted and closeness.passed and picks.passed:
                picks.detail = f"a near tie, decided by rounding, at {place_of(*min(parted))}"
        else:
            closeness = evidence.output(name, mask=_unfinished(expected))
            picks = Check(title, True, 0, 0, detail="the same as the unsplit model's")
        if closeness.passed and evidence.actual.values.get("timed tokens differ"):
            picks = Check(picks.name, False, None, None, "a timed run", "its tokens are not the first run's")
        self.add_modules(closeness, job, evidence, name)
        return [closeness, picks]

    def check_by_replay(
        self, job: Job, evidence: Evidence, name: str, weights: StepWeights | None = None
    ) -> list[Check]:
        """The logits against the plain model's along the ranks' tokens, `weights` and routing; then the tokens."""
        tokens, title = evidence.actual.values[name], name.replace("logits", "tokens")

        def observe(runner: Runner, observation: Observation) -> None:
            observation.record(name, self.decode(job, runner, forced=tokens)[1])

        replayed = evidence.replayed(observe, _call_of(job, evidence, name), weights)
        closeness = replayed.output(name, mask=_unfinished(tokens))
        picked = self._picks_from(job, evidence, evidence.actual[name])
        if parted := partings(tokens, picked):
            detail = "transformers' generate picks another token from the same logits"
            return [closeness, Check(title, False, len(parted), 0, place_of(*min(parted)), detail)]
        if closeness.passed and not self.settings.sample:
            rivals = replayed.truth[name].argmax(-1).tolist()
            logits = replayed.actual.stored[name], replayed.truth.stored[name], replayed.noise_run.stored[name]
            if place := first_false_tie(logits, evidence.judge.tolerance, tokens, rivals):
                return [closeness, Check(title, False, None, None, place_of(*place), NO_TIE)]
        return [closeness, Check(title, True, 0, 0, detail="what transformers' generate picks from these logits")]

    def timed(self, run: Run, name: str = "logits") -> dict[str, Timed]:
        job, runner = run.job, run.runner
        tokens = run.observation.values.get(name) or self.decode(job, runner)[0]

        def step() -> None:
            self._last_timed = self._generate(job, runner)

        def warm_up() -> None:
            """The prompt and one decoding step."""
            self._generate(job, runner, stopping_criteria=stop_after(2))

        return {
            "step": Timed(step, sum(map(len, tokens)), len(tokens), warm_up if has_stock_loop(runner.model) else None),
            "first_token": Timed(lambda: self._generate(job, runner, max_new_tokens=1)),
        }

    def observe_again(self, run: Run) -> None:
        if self._last_timed is not None:
            tokens = run.observation.values["logits"]
            timed = self._last_timed[:, -max(map(len, tokens)) :]
            run.observation.record("tokens.timed", timed, store=False)
            rows = zip(timed.tolist(), tokens, strict=True)
            run.observation.values["timed tokens differ"] = any(row[: len(own)] != own for row, own in rows)

    def retrace(self, run: Run, name: str = "logits") -> None:
        self.decode(run.job, run.runner, forced=run.reference_values[name] if run.reference_values else None)

    def output(self, job: Job, observation: Observation, name: str = "logits") -> dict[str, Any]:
        return with_text(job, job.workload.prompts or {}, observation.values[name])

    def decode(
        self, job: Job, runner: Runner, forced: Tokens | None = None, **options: Any
    ) -> tuple[Tokens, torch.Tensor]:
        """Each row's new tokens up to its end token, and the logits of every step."""
        assert job.workload.prompts is not None
        options |= {"return_dict_in_generate": True, "output_logits": True}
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
        if self.settings.sample:
            torch.manual_seed(self.config.seed)
        return runner.generate(job.workload.prompts or {}, **self._options(job, runner) | extra)

    def _options(self, job: Job, runner: Runner) -> dict[str, Any]:
        settings, workload = self.settings, job.workload
        options: dict[str, Any] = {
            "max_new_tokens": workload.new_tokens,
            "pad_token_id": workload.pad_token_id,
            "do_sample": settings.sample,
            **workload.language_options,
            **one_token_at_a_time(runner.model.generation_config),
            "return_dict_in_generate": False,
            # On CUDA transformers would compile a static-cache run by itself; here that is what `compile` is for.
            "disable_compile": True,
        }
        if settings.sample:
            options |= {"temperature": settings.temperature, "top_k": settings.top_k, "top_p": settings.top_p}
        if settings.cache == "static":
            options["cache_implementation"] = "static"
        return options

    def _picks_from(self, job: Job, evidence: Evidence, logits: torch.Tensor) -> Tokens:
        """The tokens that the plain `generate` picks when it is handed these logits."""
        runner, steps = evidence.plain_runner(), iter(logits.unbind(1))

        def hand_over(_module: Any, _inputs: Any, output: Any) -> None:
            if (actual := next(steps, None)) is not None:
                output.logits = actual.unsqueeze(1).to(output.logits.device)

        runner.model.register_forward_hook(hand_over)
        return self.decode(job, runner)[0]

    def add_modules(
        self, check: Check, job: Job, evidence: Evidence, name: str, weights: StepWeights | None = None
    ) -> None:
        """Sharpen the check of the logits by replaying each data rank's modules along the tokens that it generated."""
        tokens, call, judge = evidence.actual.values[name], _call_of(job, evidence, name), evidence.judge
        if not call.has_modules or len(tokens) != batch_rows(call.inputs):
            return
        spans = {id(trace): span for span, trace in spans_of(call.traces, call.inputs)}

        def run(runner: Runner, trace: MicroBatchTrace) -> None:
            own = dataclasses.replace(job, workload=dataclasses.replace(job.workload, prompts=trace.inputs))
            self.decode(own, runner, forced=tokens[spans[id(trace)]])

        # Under sharded weights, a rank that has finished keeps running.
        replays = judge.replayer.by_module([call], run, weights, may_run_on=True)
        judge.add_modules(check, judge_modules(*replays, judge.tolerance, judge.reference.factors))


class _Lead(LogitsProcessor):
    """Leaves only the given token possible at each step."""

    def __init__(self, tokens: Tokens) -> None:
        self._steps = itertools.zip_longest(*tokens, fillvalue=0)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        chosen = torch.tensor(next(self._steps, [0] * len(scores)), device=scores.device).unsqueeze(1)
        return torch.full_like(scores, -torch.inf).scatter_(1, chosen, 0.0)


def _call_of(job: Job, evidence: Evidence, name: str) -> Call:
    """A whole generation counts as one call."""
    traces = evidence.traces.get(_section(name), [])
    return Call(job.workload.prompts or {}, Mode(autocast=job.autocast), traces=traces)


def _section(name: str) -> str:
    return name.replace("logits", "generation")


def _unfinished(tokens: Tokens) -> torch.Tensor:
    """For each row and step, whether the row had not yet ended."""
    lengths = torch.tensor([len(row) for row in tokens])
    return torch.arange(int(lengths.max())) < lengths.unsqueeze(1)
