"""Tries the usual reasons why an engine's log-probabilities are not the model's."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from parallelx.diff.model import NamedModel
from parallelx.diff.rollouts.rows import Rollout
from parallelx.diff.rollouts.sampling import Distributions, Sampling, squared_error
from parallelx.diff.rollouts.scores import logits_of
from parallelx.models.structure import most_positions
from parallelx.verdict.reference.model import ReferenceModel


@dataclass
class Explanation:
    """A way to get log-probabilities from the model, with those that it gives."""

    # Their short names, and a clause for each.
    causes: dict[str, str]
    expected: torch.Tensor
    error: float


@dataclass
class Suspects:
    """`logged` and `noise` have a value for each completion token of these rollouts."""

    model: NamedModel
    plain: ReferenceModel
    rollouts: list[Rollout]
    noise: torch.Tensor
    temperature: float

    def __post_init__(self) -> None:
        self.logged = torch.tensor([each for rollout in self.rollouts for each in rollout.logprobs]).double()

    def explanations(self, *, has_failed: bool) -> Iterator[Explanation]:
        """Each other model or prompt comes with the sampling settings that fit it best."""
        yield self._fitted({}, self.plain, self.rollouts)
        for words, rollouts in self._other_prompts():
            yield self._fitted({"start token": words}, self.plain, rollouts)
        if has_failed:
            yield from self._shifts()
            yield from self._without_padding()
        if self.model.has_adapter:
            base = self.model.base.build(self.model.budget({}, torch.float32))
            words = "are those of the base model: the engine has ignored the adapter"
            yield self._fitted({"adapter ignored": words}, base, self.rollouts)

    def _fitted(self, causes: dict[str, str], plain: ReferenceModel, rollouts: list[Rollout]) -> Explanation:
        logits = logits_of(plain, rollouts, "Trying the usual causes")
        parts = {at: Distributions.of(each, rollouts[at].completion) for at, each in logits}
        distributions = Distributions.joined([parts[at] for at in range(len(rollouts))])
        sampling = distributions.best_sampling(self.logged, self.noise, self.temperature)
        return self._explanation(causes | self._described(sampling), distributions.log_probabilities(sampling))

    def _described(self, sampling: Sampling) -> dict[str, str]:
        causes = {}
        if sampling.temperature != self.temperature:
            causes["temperature"] = f"were taken at a temperature of {sampling.temperature:g}"
        if sampling.top_k is not None:
            causes["top-k"] = f"were renormalised over the top-k tokens, with k = {sampling.top_k}"
        if sampling.top_p is not None:
            causes["top-p"] = f"were renormalised over the top-p tokens, with p = {sampling.top_p:g}"
        if sampling.min_p is not None:
            causes["min-p"] = f"were renormalised over the min-p tokens, with p = {sampling.min_p:g}"
        return causes

    def _without_padding(self) -> Iterator[Explanation]:
        """A trainer's batches have pad tokens before the prompt, and after the completion with a logged 0."""
        settings = self.model.meta.generation_config
        pads = {settings.pad_token_id, getattr(self.model.tokenizer, "pad_token_id", None)}
        prompts = [list(itertools.dropwhile(pads.__contains__, each.prompt)) or each.prompt for each in self.rollouts]
        rollouts = [dataclasses.replace(each, prompt=own) for each, own in zip(self.rollouts, prompts, strict=True)]
        tokens = (token for each in self.rollouts for token in each.completion)
        is_padding = torch.tensor([token in pads for token in tokens]) & (self.logged == 0)
        if rollouts != self.rollouts or is_padding.any():
            rows = dict(logits_of(self.plain, rollouts, "Trying the usual causes"))
            own = [
                self._scores(rows[at])[range(len(each.completion)), each.completion] for at, each in enumerate(rollouts)
            ]
            words = "are those of the rows without their padding"
            yield self._explanation({"padding": words}, torch.cat(own).masked_fill(is_padding, 0))

    def _scores(self, logits: torch.Tensor) -> torch.Tensor:
        return (logits.float() / self.temperature).log_softmax(-1).cpu()

    def _other_prompts(self) -> Iterator[tuple[str, list[Rollout]]]:
        model, tokenizer = self.model.meta, self.model.tokenizer
        ids = getattr(tokenizer, "bos_token_id", None), model.generation_config.bos_token_id
        start, room = next((each for each in ids if each is not None), None), most_positions(model) or torch.inf
        if start is None or not 0 <= start < len(model.get_input_embeddings().weight):
            return
        if all(len(each.prompt) + len(each.completion) <= room for each in self.rollouts):
            words = f"follow a start token ({start}) that the engine has added, and that prompt_ids lack"
            yield words, [dataclasses.replace(each, prompt=[start, *each.prompt]) for each in self.rollouts]
        if all(each.prompt[0] == start and len(each.prompt) > 1 for each in self.rollouts):
            words = f"were computed without the start token ({start}) that prompt_ids begin with"
            yield words, [dataclasses.replace(each, prompt=each.prompt[1:]) for each in self.rollouts]

    def _shifts(self) -> Iterator[Explanation]:
        """A value may belong to a neighbouring token, or to this token under a neighbouring position's logits."""
        logits = logits_of(self.plain, self.rollouts, "Trying the usual causes")
        rows = {at: self._shifted(self.rollouts[at], each) for at, each in logits}
        for words in rows[0]:
            expected = torch.cat([rows[at][words] for at in range(len(rows))])
            yield self._explanation({"shift by one": f"are shifted by one: {words}"}, expected)

    def _shifted(self, rollout: Rollout, logits: torch.Tensor) -> dict[str, torch.Tensor]:
        """The value at a row's end that has no neighbour is taken as it was logged."""
        scores, tokens = self._scores(logits), torch.tensor(rollout.completion)
        at, logged = torch.arange(len(tokens)), torch.tensor(rollout.logprobs, dtype=scores.dtype)
        own = scores[at, tokens]
        return {
            "each is that of the token after": torch.cat([own[1:], logged[-1:]]),
            "each is that of the token before": torch.cat([logged[:1], own[:-1]]),
            "each is read from the next position's logits": torch.cat([scores[at[1:], tokens[:-1]], logged[-1:]]),
            "each is read from the previous position's logits": torch.cat([logged[:1], scores[at[:-1], tokens[1:]]]),
        }

    def _explanation(self, causes: dict[str, str], expected: torch.Tensor) -> Explanation:
        return Explanation(causes, expected, squared_error(self.logged, expected, self.noise))
