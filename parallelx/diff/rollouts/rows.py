"""Reads a file of rollouts, and refuses a bad row by its line."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parallelx.data.text_files import read_text_file
from parallelx.errors import UserError
from parallelx.models.structure import most_positions, rescaled_past

FIELDS = ("prompt_ids", "completion_ids", "logprobs")
# An engine's rounding may leave a certain token's log-probability a little above 0.
_HIGHEST = 1e-2


@dataclass(frozen=True)
class Rollout:
    # Such as "line 7".
    line: str
    prompt: list[int]
    completion: list[int]
    logprobs: list[float]


def read_rollouts(path: Path, model: Any) -> tuple[list[Rollout], list[str]]:
    """The rows that have a completion, and the names of the fields that are not read. They must fit the `model`."""
    rollouts, unread = [], dict[str, None]()
    vocabulary = model.get_input_embeddings().weight.shape[0]
    # Such a model stretches its rotary positions to fit.
    positions = (most_positions(model) if rescaled_past(model) == math.inf else None) or math.inf
    for row in read_text_file(path, FIELDS):
        try:
            prompt, completion, logprobs = (_numbers(row.values, name) for name in FIELDS)
            _check_ids("prompt_ids", prompt, vocabulary)
            _check_ids("completion_ids", completion, vocabulary)
            _check_lengths(prompt, completion, logprobs, positions, model.config.is_encoder_decoder)
        except ValueError as error:
            raise UserError(f"{row.where}: {error}.") from None
        unread |= dict.fromkeys(key for key in row.values if key not in FIELDS)
        if completion:
            line = row.where.removeprefix(f"{path}, ")
            rollouts.append(Rollout(line, list(map(int, prompt)), list(map(int, completion)), logprobs))
    if not rollouts:
        raise UserError(f"{path} has no completion. Give a row for each rollout, with {', '.join(FIELDS)}.")
    return rollouts, list(unread)


def _numbers(values: dict[str, Any], name: str) -> list[Any]:
    if name not in values:
        raise ValueError(f"it has no {name}. A row needs {', '.join(FIELDS)}")
    if not isinstance(values[name], list):
        raise ValueError(f"{name} is not a list. Give one number for each token")
    for at, each in enumerate(values[name]):
        if type(each) not in (int, float) or not abs(each) < 1e30:
            raise ValueError(f"{name}[{at}] is {each!r:.40}. Give one finite number for each token")
    return values[name]


def _check_ids(name: str, ids: list[Any], vocabulary: int) -> None:
    for at, token in enumerate(ids):
        if token != int(token) or not 0 <= token < vocabulary:
            raise ValueError(
                f"{name}[{at}] is {token}, and the model's tokens are 0 to {vocabulary - 1}. Remove any padding, or "
                "give the model that wrote the rollouts"
            )


def _check_lengths(prompt: list, completion: list, logprobs: list, positions: float, is_encoder_decoder: bool) -> None:
    if len(logprobs) != len(completion):
        raise ValueError(
            f"it has {len(completion)} completion_ids and {len(logprobs)} logprobs. Give one for each completion "
            "token, and none for the prompt"
        )
    if not prompt:
        raise ValueError("prompt_ids is empty, so the first token follows nothing. Give at least the start token")
    # The last token is never an input.
    length = max(len(prompt), len(completion)) if is_encoder_decoder else len(prompt) + len(completion) - 1
    if length > positions:
        raise ValueError(f"it needs {length} positions, and the model has {positions}. Cut it, or leave it out")
    if (highest := max(logprobs, default=0)) > _HIGHEST:
        raise ValueError(
            f"logprobs[{logprobs.index(highest)}] is {highest:.4g}, and none can be above 0. Log log-probabilities, "
            "and not logits, probabilities or losses"
        )
