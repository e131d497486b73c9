"""Turns a composed config into the typed one, or lists everything that is wrong with it."""

import copy
import difflib
import functools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pydantic import ValidationError

from parallelx.config.keys import all_keys
from parallelx.config.schema import DEFAULT_BATCH_SIZE, Config, HardwareConfig
from parallelx.config.traits import BUILT_IN_TASKS, FINETUNE_KEYS
from parallelx.errors import ConfigError

# Each rank is a process with its own copy of torch's state.
MOST_LOCAL_RANKS = 64
# Except in fine-tuning, a job holds the inputs of all its steps, and the reference runs each of them.
MOST_HELD_STEPS, MOST_HELD_TOKENS = 10**5, 2**28
_KEYS_FOR_FILES = ("path", "pack", "eval_path", "eval_split", "shuffle", "pair", "subset")
_DATA_FILE = re.compile(r"\.(txt|jsonl?|ndjson|csv|tsv|parquet|arrow|gz|bz2|xz|zst|zip)$", re.IGNORECASE)
_SHORT_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64", "gpu": "cuda"}
_NOT_FOR_PAIRS = ("data.pack", "data.pair", "data.field", "data.labels")
_TRAINING = ("finetune", "train", "hybrid")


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
    _Keys(("optimizer", "loss"), readers=("finetune",), misled=tuple(BUILT_IN_TASKS.keys() - {"finetune"})),
    _Keys(("data.add_tokens",), readers=_TRAINING, misled=("auto", "forward", "generate", "checkpoint")),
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


def validate(values: dict[str, Any], *, cluster_ranks: int | None = None, combinations: bool = True) -> Config:
    """Return the typed config, or raise ConfigError with every problem.

    `cluster_ranks` is how many torchrun or Slurm started. `combinations` also checks keys against each other.
    """
    values = copy.deepcopy(values)
    problems: list[str] = []
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        problems = list(dict.fromkeys(map(_explain, error.errors())))
        # With the bad keys at their defaults, the rest can still be checked.
        for item in error.errors():
            _remove(values, item["loc"])
        config = Config.model_validate(values)
    config = _without_other_tasks_keys(config)
    if combinations:
        problems += _conflicts(config, cluster_ranks)
    if problems:
        raise ConfigError(problems)
    return config


def suggest(word: object, options: Iterable[str], template: str = "{}") -> str:
    """A sentence that names the option closest to `word`, or lists them all if none is close."""
    options = sorted(options)
    close = difflib.get_close_matches(str(word), options, n=1, cutoff=0.6)
    return f"Did you mean {template.format(close[0])}?" if close else f"Choose from: {', '.join(options)}."


def _explain(error: Any) -> str:
    key, given = ".".join(str(part) for part in error["loc"]), error["input"]
    if error["type"] == "extra_forbidden":
        return f"{key} is not a key. {_suggest_key(key)}"
    if error["type"] == "literal_error":
        options = re.findall(r"'([^']*)'", error["ctx"]["expected"])
        return f"{key}={given} is not allowed. {suggest(_SHORT_NAMES.get(str(given), given), options, key + '={}')}"
    if error["type"] == "less_than_equal" and error["ctx"]["le"] > 1000:
        return f"{key}={given} is over the limit of {error['ctx']['le']:,.0f}. Lower it."
    return f"{key}={given} {error['msg'].replace('Input should', 'should')}."


def _suggest_key(key: str) -> str:
    section, _, name = key.rpartition(".")
    keys = [each.name for each in all_keys()]
    if elsewhere := [known for known in keys if known.rpartition(".")[2] == name and "benchmark" not in known]:
        return f"Did you mean {elsewhere[0]}?"
    siblings = [known.rpartition(".")[2] for known in keys if known.rpartition(".")[0] == section]
    return suggest(name, siblings, f"{section}.{{}}" if section else "{}")


def _remove(values: dict[str, Any], location: tuple) -> None:
    first, *rest = location
    if rest and isinstance(values.get(first), dict):
        _remove(values[first], tuple(rest))
    else:
        values.pop(first, None)


def _conflicts(config: Config, cluster_ranks: int | None) -> Iterator[str]:
    """A message for each set of keys that are valid alone, but not together or not on this machine."""
    model, task = config.model, config.task
    yield from _layout_conflicts(config, cluster_ranks)
    if not model.name_or_path and not (model.dimensions and (model.weights == "random" or model.size == "tiny")):
        yield f"model={model.name} names no checkpoint. Set model.name_or_path to a hub id or a folder."
    yield from _hardware_conflicts(config.hardware)
    if config.profile and (config.dry_run or not task.traits.is_timed):
        yield "profile=true needs a step that is timed. Choose task=forward, generate or train, without dry_run."
    yield from _size_conflicts(config)
    yield from _data_conflicts(config)
    yield from _training_conflicts(config)
    yield from _loss_conflicts(config)
    yield from _unused_keys(config)
    if task.resume and not task.traits.can_resume:
        yield "task.resume continues training. Set task=train, or load the weights with model.name_or_path."
    yield from _missing_paths(config)


def _layout_conflicts(config: Config, cluster_ranks: int | None) -> Iterator[str]:
    layout = config.parallel
    ranks = (layout.devices or 1) if layout.auto else layout.world_size
    if not config.dry_run and cluster_ranks is None and ranks > MOST_LOCAL_RANKS:
        yield (
            f"The layout needs {ranks} ranks (parallel.data x context x tensor x pipeline), and one machine runs at "
            f"most {MOST_LOCAL_RANKS}. Lower them, start the job with torchrun or Slurm, or set dry_run=true."
        )
    if not config.dry_run and cluster_ranks is not None and ranks > cluster_ranks:
        yield f"The layout needs {ranks} ranks, but {cluster_ranks} were started. Start more, or lower its sizes."
    if layout.auto and layout.devices is None:
        yield "parallel=auto needs to know how many devices it may use. Set parallel.devices."
    if layout.devices and not layout.auto and layout.devices != ranks:
        yield f"parallel.devices={layout.devices}, but the layout has {ranks} ranks. Drop it, or set parallel=auto."
    if layout.conflict and not layout.auto:
        yield layout.conflict
    if layout.stage_layers and len(layout.stage_layers) != layout.stages:
        yield (
            f"parallel.stage_layers has {len(layout.stage_layers)} entries, but the layout has {layout.stages} "
            "pipeline stages. Give one number for each stage; interleaved and zbv have two stages on each rank."
        )
    if layout.plan and layout.tensor == 1:
        yield "parallel.plan is a tensor plan, but parallel.tensor is 1. Set it to the plan's number of ranks."


def _hardware_conflicts(hardware: HardwareConfig) -> Iterator[str]:
    if hardware.is_described and (unset := [key for key in hardware.RATES if not getattr(hardware, key)]):
        lacking = ", ".join(f"hardware.{key}" for key in unset)
        yield f"The hardware lacks {lacking}. Set them, or start from a preset such as hardware=h100."
    if hardware.memory_gb and hardware.memory_gb <= hardware.reserved_gb:
        yield f"hardware.reserved_gb={hardware.reserved_gb:g} leaves nothing of hardware.memory_gb. Lower it."
    if hardware.name == "measured" and (given := [key for key in hardware.RATES if getattr(hardware, key)]):
        yield f"hardware.{given[0]} is set, but hardware=measured times this machine. Drop one of them."


def _missing_paths(config: Config) -> Iterator[str]:
    layout, task = config.parallel, config.task
    # A fine-tuning run no longer needs it once it has checkpoints of its own, so it checks that itself.
    resume = None if task.traits.keeps_checkpoints else task.resume
    paths = {"parallel.plan": layout.plan, "task.resume": resume, "data.chat_template": config.data.chat_template}
    sources = {"data.path": config.data.path, "data.eval_path": config.data.eval_path}
    paths |= {key: path for key, path in sources.items() if path and not may_be_hub_id(path)}
    for key, path in paths.items():
        if path and not _exists(path):
            yield f"{key}={path} does not exist. A relative path starts at the working folder."


def may_be_hub_id(path: str) -> bool:
    """Whether the text has the form `owner/name`, and does not end as the name of a data file does."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path)) and not _DATA_FILE.search(path)


def _exists(path: str) -> bool:
    """pathlib would raise for an unknown `~user` or a name that is too long."""
    return os.path.exists(os.path.expanduser(path))


def _size_conflicts(config: Config) -> Iterator[str]:
    task = config.task
    steps = (task.steps or 1) if task.name in ("train", "hybrid") else 1
    if steps > MOST_HELD_STEPS:
        yield f"task.steps={steps} is over task={task.name}'s limit of {MOST_HELD_STEPS:,}. Set task=finetune."
        return
    keys = ["task.batch_size", "task.seq_len"]
    if steps > 1:
        keys.append("task.steps")
    per_row = steps * config.sequence_length()
    if task.name in ("auto", "generate", "hybrid"):
        keys.append("task.max_length" if task.max_length else "task.max_new_tokens")
        per_row += task.max_length or task.max_new_tokens
    if (tokens := (task.batch_size or DEFAULT_BATCH_SIZE) * per_row) > MOST_HELD_TOKENS:
        yield f"The job could hold {tokens:,} tokens, and the limit is {MOST_HELD_TOKENS:,}. Lower {' or '.join(keys)}."


def _data_conflicts(config: Config) -> Iterator[str]:
    data = config.data
    if data.has_source and not data.path:
        yield f"data={data.name} needs a file. Set data.path to a file such as rows.jsonl, a folder or a hub id."
    if not data.has_source and (key := next((key for key in _KEYS_FOR_FILES if getattr(data, key)), None)):
        yield f"data.{key} is set, but data={data.name} reads no file. Set data=text, data=chat or data=dataset."
    if data.name == "chat" and data.pair:
        yield "data.pair is set, but a conversation has no second text. Drop it, or set data=dataset."
    if data.subset and data.path and all(map(_exists, filter(None, [data.path, data.eval_path]))):
        yield "data.subset chooses among a hub data set's configurations. Drop it, and point data.path at the files."
    if data.labels and len(set(data.labels)) < len(data.labels):
        yield "data.labels names a class twice. List each once."
    try:
        "".encode(data.encoding or "utf-8")
    except LookupError:
        yield f"data.encoding={data.encoding} is not an encoding. Give Python's name for it, such as cp1252."


def _training_conflicts(config: Config) -> Iterator[str]:
    task, adapter = config.task, config.adapter
    if not config.has_adapter and (given := adapter.model_dump(exclude_defaults=True).keys() - {"merge"}):
        yield f"adapter.{min(given)} is set, but there is no adapter. Set adapter=lora."
    if adapter.path and (given := adapter.model_dump(exclude_defaults=True).keys() - {"name", "path", "merge"}):
        yield f"adapter.{min(given)} is set, but the adapter at adapter.path has its own. Drop one of them."
    if task.traits.streams_data:
        yield from _finetuning_conflicts(config)
    elif task.steps is None:
        yield "task.steps=null is for task=finetune, which can count epochs. Give a number."


def _loss_conflicts(config: Config) -> Iterator[str]:
    loss, data = config.loss, config.data
    if loss.target is None and loss.model_extra:
        yield f"loss.{min(loss.model_extra)} is set, but the loss is the model's own. Set loss=dpo, or loss._target_."
    if loss.is_dpo and data.name != "preference":
        yield f"loss=dpo needs a chosen and a rejected answer, and data={data.name} has none. Set data=preference."
    if data.name == "preference" and loss.target is None:
        yield "data=preference has rejected answers, which the model's own loss would learn. Set loss=dpo."
    if data.name == "preference" and (key := next(filter(lambda key: _is_set(config, key), _NOT_FOR_PAIRS), None)):
        yield f"{key} is set, but data=preference reads whole pairs of 'chosen' and 'rejected'. Drop it."


def _finetuning_conflicts(config: Config) -> Iterator[str]:
    task, data = config.task, config.data
    if task.steps and task.epochs:
        yield "task.steps and task.epochs both say how long to train. Drop one."
    if task.warmup_steps and task.warmup_ratio:
        yield "task.warmup_steps and task.warmup_ratio both say how long to warm up. Drop one."
    if not task.steps and not data.has_source:
        yield f"data={data.name} has no end, and so no epochs. Set task.steps, or give a file as data.path."
    for key in ("task.eval_every", "task.samples", "data.eval_rows"):
        if _value(config, key) and _is_set(config, key) and not data.has_evaluation:
            yield f"{key} is set, but there is nothing to evaluate on. Set data.eval_path or data.eval_split."
    if config.adapter.dropout and not task.dropout:
        yield "adapter.dropout is set, but task.dropout=false turns all dropout off. Drop it, or set task.dropout=true."
    for key in ("lr", "weight_decay"):
        own = getattr(config.optimizer, key, None)
        if own is not None and _is_set(config, f"task.{key}") and own != getattr(task, key):
            yield f"task.{key} and optimizer.{key} differ, and only optimizer.{key} would be used. Drop one."
    settings = config.compile
    if settings.name == "cudagraphs" or settings.whole or settings.closeness:
        yield (
            "task=finetune compiles each block with dynamic shapes, so it does not support compile=cudagraphs, "
            "compile.whole or compile.closeness. Set just compile=inductor."
        )


def _without_other_tasks_keys(config: Config) -> Config:
    """The config, with the keys that are meant for another task of its sweep at their defaults."""
    config, others = config.model_copy(deep=True), set(config.sweep.tasks) - {config.task.name}
    for name, readers in list(_unread(config)):
        # A task of the user's own may read any key.
        if others & set(readers) or others - BUILT_IN_TASKS.keys():
            section, _, key = name.rpartition(".")
            setattr(_value(config, section) if section else config, key, _value(Config(), name))
    return config


def _unused_keys(config: Config) -> Iterator[str]:
    """A message for each key that the job would ignore."""
    task = config.task
    for name, readers in _unread(config):
        remedy = _OTHER_REMEDIES.get(name) or f"Set task={readers[0]}"
        yield f"{name} is set, but task={task.name} does not use it. {remedy}, or drop it."
    if len(config.sweep.tasks) < 2 and task.name in (*_TRAINING, "checkpoint"):
        yield from _unused_for_the_save(config)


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


def _unread(config: Config) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each key that is set in vain, with the tasks that read it."""
    for rule in _RULES:
        if config.task.name in rule.misled:
            yield from ((name, rule.readers) for name in rule.names if _is_set(config, name))


def _is_set(config: Config, name: str) -> bool:
    return _value(config, name) != _value(Config(), name)


def _value(config: Config, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), config)
