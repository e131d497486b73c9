"""The losses of the `loss` group. Each is also a `loss_fn` for `parallelize`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate

from parallelx.config.schema import LossConfig
from parallelx.data.batch import IGNORED_LABEL, REFERENCE_SCORES
from parallelx.errors import ConfigError, first_line


@dataclass(frozen=True)
class DPO:
    """Direct preference optimisation, https://arxiv.org/abs/2305.18290.

    A batch has each chosen row followed by its rejected one. A row's score is the sum of its targets'
    log-probabilities, and the batch's `reference_scores` are those of the model that training must stay near.
    """

    beta: float = 0.1

    def __post_init__(self) -> None:
        if type(self.beta) not in (int, float) or not 0 < self.beta < torch.inf:
            raise ValueError(f"beta is {self.beta!r}, and must be a number above 0")

    def __call__(self, output: Any, batch: Mapping[str, Any]) -> torch.Tensor:
        return self.of_scores(scores_of(output["logits"], batch["labels"]), batch[REFERENCE_SCORES])

    def of_scores(self, scores: torch.Tensor, reference_scores: torch.Tensor) -> torch.Tensor:
        return -torch.nn.functional.logsigmoid(self.margins(scores, reference_scores)).mean()

    def margins(self, scores: torch.Tensor, reference_scores: torch.Tensor) -> torch.Tensor:
        """For each pair, by how much the chosen row's reward exceeds the rejected one's."""
        chosen, rejected = (self.beta * (scores - reference_scores)).view(-1, 2).unbind(1)
        return chosen - rejected


def scores_of(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The sum of each row's targets' log-probabilities, for a model that predicts the next token."""
    logits = logits[:, :-1].to(torch.promote_types(logits.dtype, torch.float32))
    losses = torch.nn.functional.cross_entropy(logits.mT, labels[:, 1:], ignore_index=IGNORED_LABEL, reduction="none")
    return -losses.sum(1)


def configured_loss(config: LossConfig) -> Callable | None:
    """The `loss` group as a `loss_fn(output, batch)`. None stands for the model's own loss."""
    if config.target is None:
        return None
    settings, given = config.model_dump(exclude={"name"}), f"loss._target_={config.target}"
    try:
        made = instantiate(settings, _partial_=True, _convert_="all")
        # A target that still needs two arguments is the loss itself.
        needs = [each for each in inspect.signature(made).parameters.values() if each.default is each.empty]
        loss = made if len(needs) == 2 and not inspect.isclass(made.func) else made()
    except (InstantiationException, TypeError, ValueError) as error:
        cause = first_line(error.__cause__ or error)
        raise ConfigError(
            [f"{given} cannot be used ({cause}). Check its dotted path and the keys of `loss`."]
        ) from error
    if not callable(loss):
        raise ConfigError([f"{given} gives a {type(loss).__name__}. It must give a function of (output, batch)."])
    if isinstance(loss, DPO) and not config.is_dpo:
        problem = f"{given} gives a {type(loss).__name__}, but a job computes DPO in chunks and would not call it"
        raise ConfigError([f"{problem}. Set loss=dpo, or use it with parallelx.parallelize."])
    if isinstance(loss, torch.nn.Module) and any(each.requires_grad for each in loss.parameters()):
        raise ConfigError([f"{given} has parameters, which a job would not train. Use parallelx.parallelize."])
    return loss
