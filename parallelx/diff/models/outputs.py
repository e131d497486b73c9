"""Runs both models on one batch. The judge takes A for the plain model, and B for the ranks.

Weights that differ only by rounding or quantisation have been judged as such. Here both sides get the same values for
those, so that all else is judged as sharply as in float32. A second run then measures what the rounding does.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import torch

from parallelx.data.batch import batch_rows
from parallelx.diff.findings import Differences
from parallelx.diff.model import NamedModel
from parallelx.diff.models.distance import Outputs
from parallelx.diff.models.quantised import MEASURED_MODULES, rank_modules
from parallelx.diff.models.weights import WeightVerdict
from parallelx.jobs.reporting.text import count
from parallelx.models.generation_settings import one_token_at_a_time
from parallelx.result import Check
from parallelx.utils import progress
from parallelx.verdict.compare.outputs import first_false_tie, outputs_of, place_of
from parallelx.verdict.judge import Judge, run_judge
from parallelx.verdict.record.micro_batches import join_recordings
from parallelx.verdict.record.recorder import Recorder
from parallelx.verdict.record.step import FORWARD, Call
from parallelx.verdict.record.tensor_file import Reader, StoredTensor
from parallelx.verdict.reference.model import Mode, ReferenceModel

_PROMPT_TOKENS, _NEW_TOKENS = 12, 16


@dataclass
class OutputComparison:
    a: NamedModel
    b: NamedModel
    batch: dict[str, Any]
    weights: WeightVerdict
    found: Differences

    def judge_modules(self) -> None:
        """Judge each module of B on the input that it had, and then B's top tokens."""
        a, b, excused = self.a, self.b, self.weights.excused
        # An adapter runs as it is, and so is a witness of the merge that its weights were compared by.
        a_borrows = b.has_adapter and not a.has_adapter
        for_a = _merged(a) | _merged(b, excused) if excused and a_borrows else None
        for_b = _merged(b) | _merged(a, excused) if excused and not a_borrows else None
        progress.report("Running B")
        call = self._record(self._build(b, for_b), (a if for_a is None else a.base).meta)
        progress.report("Running A, module by module")
        own = run_judge(a.reference(self.batch, torch.float32, for_a), functools.partial(self._judge, call))
        if not self.found.passed:
            own.coverage.never_ran = []
        self.found.merge(own)

    def measure(self) -> None:
        """Add the distance between the two models as they are, unless that is known to be none."""
        if self.found.passed and not self.weights.excused:
            return
        progress.report("Measuring the distance")
        first, second = (Outputs.of(self._build(each), self.batch) for each in (self.a, self.b))
        if first.values.shape != second.values.shape:
            return
        divergence, positions = first.divergence(second), count(first.positions, "position")
        if first.are_scores:
            self.found.metrics |= {"kl": divergence, "top_token_agreement": first.agreement(second)}
            distance = f"KL is {divergence:.2g} nats, and the top token agrees at {first.agreement(second):.1%} of "
            distance += positions
        else:
            self.found.metrics["relative_error"] = divergence**0.5
            distance = f"the outputs differ by {divergence**0.5:.2%}"
        if self.weights.quantised:
            self._rank(first, second, distance)
        else:
            self.found.note(f"With each model's own weights, {distance}.")

    def show_continuations(self) -> None:
        """Where the models differ, note how each continues the first row under its own generation settings."""
        a, b, ids = self.a, self.b, self.batch.get("input_ids")
        tokenizer = a.tokenizer or b.tokenizer
        generates = tokenizer is not None and ids is not None and a.meta.can_generate() and b.meta.can_generate()
        if self.found.passed or not generates or a.budget(self.batch, torch.float32).is_streamed:
            return
        assert ids is not None and tokenizer is not None
        prompt = ids[:1, : min(_PROMPT_TOKENS, int(self.batch.get("attention_mask", ids)[0].count_nonzero()))]
        texts = []
        for plain in map(self._build, (a, b)):
            options = one_token_at_a_time(plain.model.generation_config) | {"do_sample": False}
            inputs = plain.own_copy({"input_ids": prompt, "attention_mask": torch.ones_like(prompt)})
            with plain.running():
                tokens = plain.model.generate(**inputs, max_new_tokens=_NEW_TOKENS, **options)[0]
            texts.append(tokenizer.decode(tokens if a.spec.config.is_encoder_decoder else tokens[prompt.shape[1] :]))
        if texts[0] != texts[1]:
            self.found.note(f"A continues {tokenizer.decode(prompt[0])!r} with {texts[0]!r}, and B with {texts[1]!r}.")

    def _build(self, model: NamedModel, merged: dict[str, Reader] | None = None) -> ReferenceModel:
        return model.build(model.budget(self.batch, torch.float32), merged=merged)

    @torch.no_grad()
    def _record(self, plain: ReferenceModel, other: Any) -> Call:
        recorder = Recorder(plain.model, self.b.folder / "modules", modules=bool, routers=bool)
        with recorder.watching(FORWARD, modules=True, inputs=self.batch):
            outputs = outputs_of(plain.call(self.batch), batch_rows(self.batch))
        # Modules of one name are compared, whatever their classes are called.
        recorder.recording.classes = {name: type(module).__name__ for name, module in other.named_modules()}
        stored = {name: recorder.recording.file.keep(value.cpu()) for name, value in outputs.items()}
        return Call(self.batch, Mode(), stored, traces=join_recordings([recorder.recording]).get(FORWARD, []))

    def _judge(self, call: Call, judge: Judge) -> None:
        # A second attempt must not find the outputs of a first one that has overflowed.
        call = dataclasses.replace(call)
        truth, noisy = judge.replayer.outputs(call, None)
        call.expected, call.mask = (truth.outputs, noisy.outputs), truth.mask
        first = judge.forward(call)[0]
        first.name = "modules"
        logits = call.outputs["logits"], truth.outputs["logits"], noisy.outputs["logits"]
        if self.a.meta.can_generate() and logits[0].shape == logits[1].shape and len(logits[0].shape) == 3:
            check = _compare_top_tokens(logits, truth.mask, judge)
            if check.passed and self.weights.excused:
                check.detail = "the same top tokens, once both have the same rounding of the weights"
            judge.findings.add(check)

    def _rank(self, first: Outputs, second: Outputs, distance: str) -> None:
        is_reversed = bool(self.a.quantisation and not self.b.quantisation)
        exact, quantised = (self.b, self.a) if is_reversed else (self.a, self.b)
        build = functools.partial(self._build, exact)
        packed = _merged(quantised, self.weights.quantised)
        ranking = rank_modules(build, _merged(exact), packed, self.batch, second if is_reversed else first)
        self.found.output["harm"] = ranking
        kind = f" to {quantised.quantisation}" if quantised.quantisation else ""
        worst = ", ".join(f"{each['module']} ({each['harm']:.2g})" for each in ranking[:MEASURED_MODULES])
        self.found.gaps += [
            f"{quantised.label} is {exact.label} quantised{kind}, so they cannot be equal: {distance}.",
            f"Of its {count(len(ranking), 'module')}, these change the output most when quantised alone: {worst}.",
        ]


def _merged(model: NamedModel, names: list[str] | None = None) -> dict[str, Reader]:
    def values(name: str) -> torch.Tensor:
        return model.merged[name]().values

    return {name: functools.partial(values, name) for name in (model.merged if names is None else names)}


def _compare_top_tokens(logits: tuple[StoredTensor, ...], mask: torch.Tensor | None, judge: Judge) -> Check:
    """At each position, B's top token must be A's, or tie with it."""
    tokens, rivals = (each().argmax(-1) for each in logits[:2])
    if mask is not None and mask.shape == tokens.shape:
        tokens = tokens.where(mask, rivals)
    place = first_false_tie((logits[0], logits[1], logits[2]), judge.tolerance, tokens.tolist(), rivals.tolist())
    if place is None:
        return Check("tokens", True, None, None, detail="the same top token at every position")
    seen = f"the most likely next token differs, at {count(int((tokens != rivals).sum()), 'position')} in all"
    return Check("tokens", False, None, None, place_of(*place), seen)
