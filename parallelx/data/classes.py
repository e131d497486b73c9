"""Finds the classes of a labelled data set, and the head that a model needs for them."""

import math
import re
import unicodedata
from typing import Any

from transformers.models.auto import modeling_auto

from parallelx.config.schema import DataConfig, ModelConfig
from parallelx.data.examples import Example, ExampleReader, Medium
from parallelx.data.sources import Source
from parallelx.data.tokens import pad_token_id
from parallelx.errors import Unsupported, UserError
from parallelx.models.spec import ModelSpec
from parallelx.utils import progress

MOST_CLASSES = 50_000
_MEDIA: dict[str, Medium] = {"input_ids": "text", "pixel_values": "image", "input_features": "audio"}
_MEDIA["input_values"] = "audio"
_CLASSIFIERS = {
    "text": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "image": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "audio": modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
}
_WHOLE_NUMBER, _DECIMAL_COMMA = re.compile(r"-?\d{1,18}"), re.compile(r"-?\d+,\d+")


def medium_of(model_class: Any) -> Medium:
    if model_class.main_input_name not in _MEDIA:
        name = model_class.main_input_name
        raise Unsupported(f"parallelx cannot make the input {name}; use parallelx.parallelize with your own.")
    return _MEDIA[model_class.main_input_name]


def is_classifier(model_class: Any) -> bool:
    """Whether the model gives each row one class."""
    return model_class.__name__.endswith("Classification") and not re.search("Token|Frame", model_class.__name__)


def fitted_to_classes(spec: ModelSpec, data: DataConfig, notes: list[str]) -> ModelConfig:
    """The model's settings, with a head for the classes in the data if it has any.

    A model that generates keeps its head, and writes its labels if it learns them at all.
    """
    settings, model_class = spec.settings, spec.model_class
    if data.name != "dataset" or not data.label or model_class.can_generate() or "Token" in model_class.__name__:
        return settings
    medium = medium_of(model_class)
    reader = ExampleReader(Source.for_training(data), data, medium, classifies=True)
    if not is_classifier(model_class):
        first = next(reader.source.rows(reader.columns), None)
        name = _CLASSIFIERS[medium].get(spec.config.model_type)
        if data.label == "label" and not (first and data.label in first.values):
            return settings
        if not name:
            raise Unsupported(f"transformers has no classifier of type {spec.config.model_type}; set data.label=null.")
        name = name if isinstance(name, str) else name[0]
        notes.append(f"The rows have a {data.label!r}, so the model is a {name}. data.label=null would ignore it.")
        settings = settings.model_copy(update={"architecture": name})
    names, config = data.labels or _names_in(reader), spec.config
    if medium == "text" and getattr(config, "pad_token_id", 0) is None:
        # A decoder's head reads the last token that is not padding.
        settings = settings.model_copy(update={"config": settings.config | {"pad_token_id": pad_token_id(config)}})
    if not data.labels and all(_class_id(name, config) is not None for name in names):
        return settings
    if not data.labels and any("." in name for name in names) and None not in map(_number, names):
        changes: dict[str, Any] = {"num_labels": 1, "problem_type": "regression"}
        notes.append("The labels are real numbers, so the model is trained to predict them.")
    elif len(names) < 2:
        raise UserError(f"Every row of {data.path} has the label {names[0]!r}. List all classes as data.labels.")
    else:
        changes = {"id2label": dict(enumerate(names)), "label2id": {name: at for at, name in enumerate(names)}}
        changes["problem_type"] = "single_label_classification"
        notes.append(f"The {len(names)} classes are, from id 0: {', '.join(names[:10])}{', ...' * (len(names) > 10)}.")
    given = {key: value for key, value in settings.config.items() if key != "num_labels"}
    return settings.model_copy(update={"config": given | changes})


def target_of(example: Example, config: Any) -> int | float:
    """The id of the example's class or, for a model with one output, its number."""
    label = str(example.label)
    target = _number(label) if config.num_labels == 1 else _class_id(label, config)
    if target is None:
        known = "a number" if config.num_labels == 1 else f"among {list(config.id2label.values())[:10]}"
        raise UserError(f"{example.where}: the label {label!r} is not {known}. Fix the row, or set data.labels.")
    return target


def _class_id(label: str, config: Any) -> int | None:
    """The label's id in the model, if it has one. A whole number is an id, unless classes are named by numbers."""
    names = config.id2label
    if label in (config.label2id or {}) and names.get(int(config.label2id[label])) == label:
        return int(config.label2id[label])
    if label in names.values():
        return next(at for at, name in names.items() if name == label)
    is_id = _WHOLE_NUMBER.fullmatch(label) and not any(_WHOLE_NUMBER.fullmatch(name) for name in names.values())
    return int(label) if is_id and int(label) in names else None


def _number(label: str) -> float | None:
    try:
        return float(label) if math.isfinite(float(label)) else None
    except ValueError:
        return None


def _names_in(reader: ExampleReader) -> list[str]:
    """The distinct labels, sorted. A regression's are collected only up to MOST_CLASSES."""
    progress.report("finding the classes")
    names: dict[str, str] = {}
    for example in reader.examples():
        label = str(example.label)
        plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if (earlier := names.setdefault(plain, label)) != label:
            raise UserError(f"{example.where}: the label {label!r} is spelt {earlier!r} above. Use one spelling.")
        if _DECIMAL_COMMA.fullmatch(label):
            raise UserError(f"{example.where}: write the number {label} with a point, or list it in data.labels.")
        if len(names) > MOST_CLASSES:
            if "." in label and _number(label) is not None:
                break
            raise UserError(f"{reader.source.path} has over {MOST_CLASSES:,} classes. Check data.label.")
    are_numbers = None not in map(_number, names)
    return sorted(names.values(), key=float if are_numbers else str)
