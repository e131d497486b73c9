"""Finds the keys that would change what is trained or saved, but that the job would not read."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from parallelx.config.schema import FINETUNE_KEYS, Config
from parallelx.config.traits import BUILT_IN_TASKS

_TRAINING = ("finetune", "train", "hybrid")
# A task of the user's own may read any key.
_BUILT_IN = set(BUILT_IN_TASKS)


class _Keys(NamedTuple):
    """Keys that only the tasks in `readers` read. Those in `misled` refuse them, as the user expects another outcome.

    `forward` and `generate` take most, since the user who chose one expects nothing to be trained.
    """

    names: tuple[str, ...]
    readers: tuple[str, ...]
    misled: tuple[str, ...]


_RULES = (
    _Keys(
        (*(f"task.{key}" for key in sorted(FINETUNE_KEYS)), "data.eval_path", "data.eval_split", "data.eval_rows"),
        readers=("finetune",),
        misled=("auto", "checkpoint", "train", "hybrid"),
    ),
    _Keys(("optimizer",), readers=("finetune",), misled=tuple(_BUILT_IN - {"finetune"})),
    _Keys(("task.lr",), readers=_TRAINING, misled=("checkpoint",)),
    _Keys(("save_tensors",), readers=("train", "hybrid", "forward", "generate", "auto"), misled=("finetune",)),
    _Keys(("task.save",), readers=(*_TRAINING, "checkpoint"), misled=("auto", "forward", "generate")),
    _Keys(("task.max_length",), readers=("generate", "hybrid", "auto"), misled=("train", "finetune")),
    _Keys(("task.options",), readers=(), misled=(*_TRAINING, "checkpoint")),
)
_OTHER_REMEDIES = {
    "task.max_length": "Set task.seq_len to cut the rows",
    "task.options": "It is for a task of your own, so use the keys that --help lists",
    "task.save": "Set task=checkpoint or task=train",
}


def without_other_tasks_keys(config: Config) -> Config:
    """The config, with the keys that are meant for another task of its sweep at their defaults."""
    config, others = config.model_copy(deep=True), set(config.sweep.tasks) - {config.task.name}
    for name, readers in list(_unread(config)):
        if others & set(readers) or others - _BUILT_IN:
            section, _, key = name.rpartition(".")
            setattr(_value(config, section) if section else config, key, _value(Config(), name))
    return config


def unused_keys(config: Config) -> Iterator[str]:
    """A message for each key that the job would ignore."""
    task = config.task
    for name, readers in _unread(config):
        remedy = _OTHER_REMEDIES.get(name) or f"Set task={readers[0]}"
        yield f"{name} is set, but task={task.name} does not use it. {remedy}, or drop it."
    if len(config.sweep.tasks) < 2 and task.name in (*_TRAINING, "checkpoint"):
        yield from _unused_for_the_save(config)
    if task.traits.streams_data:
        yield from _unused_in_finetuning(config)


def _unused_for_the_save(config: Config) -> Iterator[str]:
    """The keys that promise another model than the one that a job, which is no part of a sweep over tasks, saves."""
    task, data = config.task, config.data
    if not config.saves_model:
        if config.has_adapter and config.adapter.merge:
            yield "adapter.merge is set, but the job saves nothing. Set task.save=true, or drop it."
        return
    if task.name == "checkpoint" and data.has_source and _is_set(config, "task.steps"):
        yield "task.steps is set, but task=checkpoint saves the model untrained. Set task=finetune, or drop it."
    if task.name in ("train", "finetune") and _is_set(config, "task.prompts") and data.name != "prompts":
        yield f"task.prompts is set, but the model learns from data={data.name}. Set data=prompts, or drop it."
    if task.name in ("train", "hybrid") and config.adapter.dropout:
        yield f"adapter.dropout is set, but task={task.name} trains without dropout. Set task=finetune, or drop it."


def _unused_in_finetuning(config: Config) -> Iterator[str]:
    task, data = config.task, config.data
    if data.eval_rows and not data.has_evaluation:
        yield "data.eval_rows is set, but there is nothing to evaluate on. Set data.eval_path or data.eval_split."
    if config.adapter.dropout and not task.dropout:
        yield "adapter.dropout is set, but task.dropout=false turns all dropout off. Drop one of them."
    for key in ("lr", "weight_decay"):
        own = getattr(config.optimizer, key, None)
        if own is not None and _is_set(config, f"task.{key}") and own != getattr(task, key):
            yield f"task.{key} and optimizer.{key} differ, and only the second would count. Drop one."


def _unread(config: Config) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each key that is set in vain, with the tasks that read it."""
    for rule in _RULES:
        if config.task.name in rule.misled:
            yield from ((name, rule.readers) for name in rule.names if _is_set(config, name))


def _is_set(config: Config, name: str) -> bool:
    return _value(config, name) != _value(Config(), name)


def _value(config: Config, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), config)
