"""Whether the logged log-probabilities of rollouts are the model's, within the model's own 16-bit rounding."""

import dataclasses
import math
import random
from dataclasses import dataclass
from pathlib import Path

import torch

from parallelx.diff.findings import Differences, listed
from parallelx.diff.model import NamedModel
from parallelx.diff.rollouts.causes import Explanation, Suspects
from parallelx.diff.rollouts.rows import Rollout, read_rollouts
from parallelx.diff.rollouts.sampling import GAIN, squared_error
from parallelx.diff.rollouts.scores import Scores, inputs_of, length_of, score
from parallelx.errors import UserError
from parallelx.jobs.reporting.text import count
from parallelx.verdict.compare.tolerance import Tolerance
from parallelx.verdict.reference.matmuls import widen_slow_matmuls
from parallelx.verdict.reference.reference import Reference
from parallelx.verdict.reference.routing import routing_modules

NAME = "log-probabilities"
_TOLERANCE = Tolerance.of(torch.bfloat16).for_one_module(1)
# An engine's noise as a share of bfloat16's. float16 has three more bits.
_EXACTNESS = {"bfloat16": 1.0, "float16": 1 / 8, "float32": 0.0}
_FEW_TOKENS, _MORE_OFTEN = 32, 3
# Logged numbers may have been cut to two decimals.
_LEAST_NOISE = 3e-3
# The causes are tried on so many tokens.
_TRIED_TOKENS = 768
# Where nothing is past its limit, a cause must take away this many squared errors of one token each.
_CERTAIN = 40
_TOKENS_FOR_A_CAUSE = 6
_LARGEST_LOG_RATIO = 20
_FIXES = {
    "temperature": "If that is intended, divide the trainer's logits by it too, and pass --temperature.",
    "top-k": "Have the engine log the raw log-probabilities, from before top-k, top-p or min-p.",
    "top-p": "Have the engine log the raw log-probabilities, from before top-k, top-p or min-p.",
    "min-p": "Have the engine log the raw log-probabilities, from before top-k, top-p or min-p.",
    "padding": "Log each row without its padding.",
    "start token": "Give the engine token ids and not text, and log the ids that it ran.",
    "adapter ignored": "Load the adapter in the engine, and name it in each request.",
    "shift by one": "A token's log-probability comes from the logits at the position before it.",
}


@dataclass
class Row:
    """One rollout's errors, and what rounding explains of each."""

    rollout: Rollout
    truth: torch.Tensor
    errors: torch.Tensor
    noise: torch.Tensor
    limits: torch.Tensor
    # How many times its limit the row's mean error may be.
    slack: float

    @property
    def shares(self) -> torch.Tensor:
        return self.errors.abs() / self.limits


def compare_rollouts(model: NamedModel, path: Path, temperature: float, dtype: str | None, found: Differences) -> None:
    """`dtype` is the engine's, if the user has stated it."""
    if not model.meta.can_generate() or model.meta.main_input_name != "input_ids":
        raise UserError(f"{type(model.meta).__name__} does not generate from token ids. Give the model that did.")
    rollouts, unread = read_rollouts(path, model.meta)
    if missing := model.missing:
        raise UserError(f"The model's files lack {listed(missing)}, which would be random. Give a whole checkpoint.")
    if unread:
        found.note(f"The rows' other fields were not read: {listed(unread)}.")
    widen_slow_matmuls()
    reference = model.reference(inputs_of([max(rollouts, key=length_of)], model.meta), torch.bfloat16)
    scores = score(reference, rollouts, temperature)
    rows = _with_limits(rollouts, scores, dtype, has_experts=bool(routing_modules(model.meta)))
    _measure(rows, found)
    wrong = [row for row in rows if row.shares.max() > 1 or _overall_share([row]) > row.slack]
    has_failed = bool(wrong) or _overall_share(rows) > 1
    explanation = _explain(model, reference, wrong or rows, temperature, has_failed=has_failed)
    if has_failed or explanation:
        _fail(model, rows, wrong, explanation, found)
    else:
        worst = max(rows, key=lambda row: float(row.shares.max()))
        at, tokens = int(worst.shares.argmax()), sum(len(row.errors) for row in rows)
        detail = f"{count(tokens, 'token')} in {count(len(rows), 'row')}"
        found.same(NAME, detail, float(worst.errors[at].abs()), float(worst.limits[at]))
        gap, own = found.metrics["mean_gap"], float(torch.cat([each.error for each in scores]).abs().mean())
        found.note(f"The mean gap is {gap:.2g} nats. The model's own bfloat16 rounding error is {own:.2g}.")


def _with_limits(rollouts: list[Rollout], scores: list[Scores], dtype: str | None, *, has_experts: bool) -> list[Row]:
    typical = float(torch.cat([each.noise for each in scores]).median())
    own = torch.cat([each.error for each in scores]).abs().sort(descending=True).values
    # This raises if the plain model has overflowed.
    _TOLERANCE.limit(typical, float(own[0]))
    errors = [torch.tensor(row.logprobs) - each.truth for row, each in zip(rollouts, scores, strict=True)]
    sizes = torch.cat(errors).abs()
    exactness = _EXACTNESS[dtype] if dtype else _measured_exactness(sizes, own)
    # Rounding has rare large errors. An engine may have them twice as large, and a few times as often.
    ranks = sizes.argsort(descending=True).argsort()
    rare = 2 * own[(ranks - _MORE_OFTEN).clamp(min=0) // _MORE_OFTEN]
    # A token that changes its expert is as far off in any dtype, and moves the rest of its row.
    slack = 1 / exactness if has_experts and exactness else 1.0
    rare = (rare * exactness * slack).split([len(each) for each in errors])
    rows = []
    for rollout, each, error, least_limits in zip(rollouts, scores, errors, rare, strict=True):
        # The logged number may itself have been rounded to 16 bits.
        least = (each.truth.abs() * _TOLERANCE.floor).clamp(min=_LEAST_NOISE)
        noise = torch.maximum(each.noise.clamp(min=typical) * exactness, least)
        limits = torch.maximum(2 * _TOLERANCE.multiple * noise, least_limits)
        rows.append(Row(rollout, each.truth, error, noise, limits, slack))
    return rows


def _measured_exactness(sizes: torch.Tensor, own: torch.Tensor) -> float:
    """An engine that is mostly more exact than bfloat16 is held to that, down to the rounding of float16."""
    # Of few tokens, all may be certain ones, which no rounding moves.
    if len(sizes) < _FEW_TOKENS:
        return 1.0
    # The tenth of the tokens with the largest errors may be the fault, and are left out.
    usual = sizes.sort().values[: math.ceil(0.9 * len(sizes))].sum()
    return min(1.0, max(_EXACTNESS["float16"], 6 * float(usual / own.sum().clamp(min=1e-30))))


def _overall_share(rows: list[Row]) -> float:
    """How much of its limit the mean error takes. That of few tokens varies more by chance."""
    # A rare large error, as of a token that changes its expert, has a limit of its own.
    sizes = torch.cat([row.errors / row.noise for row in rows]).abs().clamp(max=2 * _TOLERANCE.multiple)
    return float(sizes.mean()) / (_TOLERANCE.multiple / 2 * (1 + 3 / math.sqrt(len(sizes))))


def _measure(rows: list[Row], found: Differences) -> None:
    errors = torch.cat([row.errors for row in rows]).double()
    found.metrics |= {"mean_gap": float(errors.abs().mean()), "largest_gap": float(errors.abs().max())}
    # For tokens that the engine has sampled, this estimates KL(engine || model) and is never negative.
    ratios = (-errors).clamp(max=_LARGEST_LOG_RATIO)
    found.metrics["kl"] = float((ratios.exp() - 1 - ratios).mean())


def _explain(
    model: NamedModel, reference: Reference, rows: list[Row], temperature: float, *, has_failed: bool
) -> Explanation | None:
    """The simplest usual cause that takes away most of the error. One may show although no token is past its limit."""
    tried, room = [], _TRIED_TOKENS
    for row in random.Random(0).sample(rows, len(rows)):
        if room > 0:
            tried.append(_cut(row, min(room, _TRIED_TOKENS // 4) if len(rows) >= 4 else room))
            room -= len(tried[-1].errors)
    noise, truth = torch.cat([row.noise for row in tried]), torch.cat([row.truth for row in tried])
    if torch.cat([row.errors for row in tried]).abs().max() <= _LEAST_NOISE:
        return None
    suspects = Suspects(model, reference.model(True), [row.rollout for row in tried], noise, temperature)
    before = squared_error(suspects.logged, truth, noise)
    best = min(suspects.explanations(has_failed=has_failed), key=lambda each: each.error / GAIN ** len(each.causes))
    # Each setting that is fitted takes away the error of a few tokens by itself.
    spare = len(noise) - _TOKENS_FOR_A_CAUSE * len(best.causes)
    if not best.causes or best.error > GAIN * before or spare <= 0:
        return None
    if has_failed:
        return best if best.error < before / 4 or best.error < 1 else None
    return best if (before - best.error) * spare > _CERTAIN * len(best.causes) * best.error else None


def _cut(row: Row, tokens: int) -> Row:
    own = row.rollout
    rollout = dataclasses.replace(own, completion=own.completion[:tokens], logprobs=own.logprobs[:tokens])
    return Row(rollout, row.truth[:tokens], row.errors[:tokens], row.noise[:tokens], row.limits[:tokens], row.slack)


def _fail(
    model: NamedModel, rows: list[Row], wrong: list[Row], explanation: Explanation | None, found: Differences
) -> None:
    """Name the first token that is past its limit, or if none is, the one that is nearest to it."""
    past = [row for row in rows if row.shares.max() > 1]
    row = past[0] if past else max(wrong or rows, key=lambda each: float(each.shares.max()))
    at = int((row.shares > 1).int().argmax() if past else row.shares.argmax())
    token, where = row.rollout.completion[at], f"token {at + 1} of the completion in {row.rollout.line}"
    seen = f"{row.rollout.logprobs[at]:.4g} was logged for the id {token}, and the model gives {row.truth[at]:.4g}"
    if past:
        tokens, total = sum(int((each.shares > 1).sum()) for each in past), sum(len(each.errors) for each in rows)
        seen += f"; {tokens} of {total} tokens differ, in {len(past)} of {count(len(rows), 'row')}"
        found.differ(NAME, where, seen, float(row.errors[at].abs()), float(row.limits[at]))
    else:
        found.differ(NAME, where, f"{seen}; rounding could explain each token's gap, but not all of them together")
    found.output |= {"causes": list(explanation.causes) if explanation else []}
    if explanation:
        fixes = dict.fromkeys(_FIXES[cause] for cause in explanation.causes)
        found.suspects.append(f"The logged values {', and '.join(explanation.causes.values())}. {' '.join(fixes)}")
    else:
        found.suspects.append("No usual cause explains it. The engine may have other weights, or other inputs.")
    if model.tokenizer is not None:
        before = model.tokenizer.decode((row.rollout.prompt + row.rollout.completion[:at])[-8:])
        found.note(f"That token is {model.tokenizer.decode([token])!r}, after {before!r}.")
