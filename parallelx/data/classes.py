"""Finds the classes of a labelled data set, and the head that a model needs for them."""

import itertools
import math
import re
import unicodedata
from typing import Any

from transformers.models.auto import modeling_auto

from parallelx.config.schema import DataConfig, ModelConfig
from parallelx.data.examples import Example, ExampleReader
from parallelx.data.folders import Medium
from parallelx.data.sources import UNLABELLED, Source
from parallelx.data.tokenizer import configured_tokenizer, pad_token_id
from parallelx.errors import ConfigError, Unsupported, UserError
from parallelx.models.spec import ModelSpec
from parallelx.utils import progress

MOST_CLASSES = 50_000
_MEDIA: dict[str, Medium] = {
    "input_ids": "text",
    "pixel_values": "image",
    "input_features": "audio",
    "input_values": "audio",
}
_CLASSIFIERS = {
    "text": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "image": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "audio": modeling_auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
}
_WHOLE_NUMBER = re.compile(r"-?\d{1,18}")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
# Data sets give one of these to a row whose class is not known.
_UNKNOWN = ("-1", UNLABELLED)


def medium_of(model_class: Any) -> Medium:
    if (name := model_class.main_input_name) not in _MEDIA:
        raise Unsupported(f"parallelx cannot make the input {name}; use parallelx.parallelize with your own.")
    return _MEDIA[name]


def is_classifier(model_class: Any) -> bool:
    """Whether the model gives each row one class."""
    return model_class.__name__.endswith("Classification") and not re.search("Token|Frame", model_class.__name__)


class ClassLabels:
    """A classifier's classes. A label is a class's name in any case, or its id unless the names are numbers."""

    def __init__(self, config: Any) -> None:
        self.names = [str(config.id2label[at]) for at in sorted(config.id2label)]
        self.predicts_a_number = len(self.names) == 1
        self.has_names = self.names != [f"LABEL_{at}" for at in range(len(self.names))]
        self._exact = {name: at for at, name in reversed(list(enumerate(self.names)))}
        self._plain = {_plain(name): at for name, at in self._exact.items()}
        self._takes_ids = not any(map(_WHOLE_NUMBER.fullmatch, self.names))

    def id_of_name(self, label: str) -> int | None:
        return self._exact.get(label, self._plain.get(_plain(label)))

    def id_of(self, label: str) -> int | None:
        if self._takes_ids and _WHOLE_NUMBER.fullmatch(label):
            return int(label) if 0 <= int(label) < len(self.names) else None
        return self.id_of_name(label)

    def is_unknown(self, label: str | None) -> bool:
        """Whether the label says that its row has none."""
        return label in _UNKNOWN and not self.predicts_a_number and label not in self._exact

    def target_of(self, example: Example) -> int | float:
        """The id of the example's class or, for a model with one output, its number."""
        label = str(example.label)
        target = _number(label) if self.predicts_a_number else self.id_of(label)
        if target is None:
            raise _not_among(example, "a number" if self.predicts_a_number else f"among {self.names[:10]}")
        return target


def fitted_to_classes(spec: ModelSpec, data: DataConfig, notes: list[str]) -> ModelConfig:
    """The model's settings, with a head for the classes in the data if it has any.

    A model that generates keeps its head, and learns to write its labels.
    """
    settings, model_class = spec.settings, spec.model_class
    if data.name != "dataset" and data.label not in (None, "label"):
        raise ConfigError([f"data.label is set, but data={data.name} reads no labels. Set data=dataset."])
    if data.name != "dataset" or not data.label or model_class.can_generate() or "Token" in model_class.__name__:
        if data.labels:
            raise ConfigError(
                ["data.labels is set, but the job has no classes. Drop it, or give a classifier data=dataset."]
            )
        return settings
    medium = medium_of(model_class)
    reader = ExampleReader(Source.for_training(data), data, medium, "class")
    first = reader.first_row()
    if not is_classifier(model_class):
        if data.label == "label" and data.label not in first.values and not data.labels:
            notes.append(
                "The rows have no 'label', so no classes are learned. To train a classifier, set data.label to the "
                "column that has the labels."
            )
            return settings
        if not (name := _CLASSIFIERS[medium].get(spec.config.model_type)):
            raise Unsupported(f"transformers has no classifier of type {spec.config.model_type}; set data.label=null.")
        name = name if isinstance(name, str) else name[0]
        notes.append(f"The rows have a {data.label!r}, so the model is a {name}. Set data.label=null to ignore it.")
        settings = settings.model_copy(update={"architecture": name})
    if medium == "text":
        settings = _with_config(settings, _padding(spec, data))
    listed = data.labels or first.classes.get(data.label)
    if listed and len(set(listed)) < len(listed):
        raise UserError(f"{data.path} has two classes of one name. Rename one.")
    # Each label, with its first row.
    labels = dict.fromkeys(listed, str(data.path)) if listed else _labels_in(reader)
    if not listed and _is_regression(labels, spec.config):
        notes.append("The labels are taken as numbers, and the model is trained to predict them.")
        return _with_head(spec, settings, ["LABEL_0"], notes)
    head = ClassLabels(spec.config)
    if not listed:
        _refuse_unknown_or_class(list(labels), head, data)
    if not data.labels and _are_classes_of_head(list(labels), head, settings):
        if head.has_names and any(head.id_of_name(label) is None for label in labels):
            notes.append(f"The labels are taken as ids of the model's classes: {_some(head.names)}.")
        return _with_head(spec, settings, head.names, notes)
    if len(labels) < 2:
        raise UserError(f"Every row of {data.path} has the label {min(labels)!r}. List all classes as data.labels.")
    if not listed and data.has_evaluation:
        _refuse_other_evaluation_labels(reader, list(labels))
    notes.append(f"The {len(labels)} classes are, from id 0: {_some(list(labels))}.")
    return _with_head(spec, settings, list(labels), notes)


def _with_head(spec: ModelSpec, settings: ModelConfig, names: list[str], notes: list[str]) -> ModelConfig:
    """The settings for these classes, or for a regression if there is only one."""
    head, given = ClassLabels(spec.config), settings.config
    problem = "regression" if len(names) == 1 else "single_label_classification"
    is_own = len(names) == len(head.names) and (
        len(names) == 1 or all(head.id_of_name(name) == at for at, name in enumerate(names))
    )
    clashes = {
        "num_labels": len(names) != len(head.names),
        "id2label": not is_own,
        "problem_type": given.get("problem_type") not in (None, problem),
    }
    if key := next((key for key, clash in clashes.items() if clash and key in given), None):
        wanted = "a regression" if len(names) == 1 else f"the classes {_some(names)}"
        if spec.adapter_folder:
            raise UserError(f"The adapter's head was trained for other labels than {wanted}. Start from its base.")
        raise ConfigError([f"model.config.{key} does not fit the data, which asks for {wanted}. Drop it."])
    if is_own and (len(names) == 1 or names == head.names):
        # Left unset, it would be guessed from the first batch, by those ranks that compute the loss.
        return settings if spec.config.problem_type == problem else _with_config(settings, {"problem_type": problem})
    changes: dict[str, Any] = {"num_labels": 1}
    if len(names) > 1:
        changes = {"id2label": dict(enumerate(names)), "label2id": {name: at for at, name in enumerate(names)}}
    others = {key: value for key, value in given.items() if key != "num_labels"}
    settings = settings.model_copy(update={"config": others | changes | {"problem_type": problem}})
    # A head of another size is new anyway. One of the same size would keep rows that stand for other classes.
    if head.has_names and len(names) == len(head.names) and not is_own:
        notes.append(f"The model's own classes are {_some(head.names)}, so its head is re-initialised.")
        settings = settings.model_copy(update={"new_head": True})
    return settings


def _with_config(settings: ModelConfig, changes: dict[str, Any]) -> ModelConfig:
    return settings.model_copy(update={"config": settings.config | changes})


def _padding(spec: ModelSpec, data: DataConfig) -> dict[str, int]:
    """A decoder's head reads the last token that is not padding, so config and tokenizer must agree on which is."""
    if not hasattr(spec.config, "pad_token_id"):
        return {}
    own = spec.config.pad_token_id
    ids = range(spec.config.get_text_config().vocab_size)
    if (tokenizer := configured_tokenizer(spec, data)) is None:
        return {} if own in ids else {"pad_token_id": pad_token_id(spec.config)}
    if own in ids and own in tokenizer.all_special_ids and "pad_token" not in data.tokenizer:
        return {}
    tokens = (tokenizer.pad_token_id, tokenizer.eos_token_id, pad_token_id(spec.config))
    return {"pad_token_id": next(token for token in tokens if token in ids)}


def _is_regression(labels: dict[str, str], config: Any) -> bool:
    """Whether the labels are real numbers, or numbers for a model that predicts one."""
    numbers = [number for label in labels if (number := _number(label)) is not None]
    others = [label for label in labels if _number(label) is None]
    if config.problem_type == "single_label_classification" and labels.keys() <= set(ClassLabels(config).names):
        return False
    is_asked_for = config.num_labels == 1 or config.problem_type == "regression"
    if len(numbers) <= len(others) or not (is_asked_for or any(number % 1 for number in numbers)):
        return False
    if others:
        raise UserError(
            f"{labels[others[0]]}: the label {others[0]!r} is not a number, though most others are. Fix or remove the "
            "row, or list the classes as data.labels."
        )
    return True


def _are_classes_of_head(labels: list[str], head: ClassLabels, settings: ModelConfig) -> bool:
    """Whether the labels mean the head's own classes."""
    if head.predicts_a_number or any(head.id_of(label) is None for label in labels):
        return False
    # The digits 0 to 9 are classes of their own, and not the first ten of ImageNet's thousand.
    are_few_ids = _count_from_zero(labels) and 2 * len(labels) <= len(head.names)
    are_other_classes = are_few_ids and head.has_names and head.id_of_name(labels[0]) is None
    return not are_other_classes or "id2label" in settings.config


def _count_from_zero(labels: list[str]) -> bool:
    return len(labels) > 1 and set(labels) == set(map(str, range(len(labels))))


def _refuse_unknown_or_class(labels: list[str], head: ClassLabels, data: DataConfig) -> None:
    """Refuse a label of -1 that is ambiguous: it may be a class, or mark a row that has none."""
    mark = next((label for label in labels if label in _UNKNOWN and head.id_of_name(label) is None), None)
    others = [label for label in labels if label not in _UNKNOWN]
    are_ids = len(others) > 1 and all(head.id_of(label) is not None for label in others)
    if mark and (are_ids or _count_from_zero(others) or None in map(_number, others) or mark == UNLABELLED):
        classes = head.names if are_ids and head.has_names else others
        raise UserError(
            f"In {data.path}, the label {mark} may be a class or may mark a row that has none. Set "
            f"data.labels=[{_some(classes, ',')}] to leave those rows out, or list {mark} there too."
        )


def _refuse_other_evaluation_labels(training: ExampleReader, names: list[str]) -> None:
    """Refuse evaluation labels that name no training class. We chose the classes' order, so ids mean nothing."""
    data = training.data
    known = {*map(_plain, names), *_UNKNOWN}
    reader = ExampleReader(Source.for_evaluation(data), data, training.medium, "class")
    for example in itertools.islice(reader.examples(), data.eval_rows):
        if _plain(str(example.label)) not in known:
            raise _not_among(example, f"among {names[:10]}")


def _not_among(example: Example, known: str) -> UserError:
    return UserError(f"{example.where}: the label {example.label!r} is not {known}. Fix the row, or set data.labels.")


def _some(names: list[str], separator: str = ", ") -> str:
    return separator.join([*names[:10], "..."] if len(names) > 10 else names)


def _plain(label: str) -> str:
    return unicodedata.normalize("NFKC", label).strip().casefold().rstrip(".")


def _number(label: str) -> float | None:
    try:
        # Python would read the class 1_0 as ten.
        return float(label) if "_" not in label and math.isfinite(float(label)) else None
    except ValueError:
        return None


def _labels_in(reader: ExampleReader) -> dict[str, str]:
    """The distinct labels, sorted, each with its first row. For a regression, reading stops at MOST_CLASSES."""
    progress.report("finding the classes")
    spellings: dict[str, str] = {}
    places: dict[str, str] = {}
    for example in reader.examples():
        label = str(example.label)
        places.setdefault(label, example.where)
        if (earlier := spellings.setdefault(_plain(label), label)) != label:
            raise UserError(f"{example.where}: the label {label!r} is spelt {earlier!r} above. Use one spelling.")
        if _DECIMAL_COMMA.fullmatch(label):
            raise UserError(f"{example.where}: write the number {label} with a point, or list it in data.labels.")
        if len(places) > MOST_CLASSES:
            if "." in label and _number(label) is not None:
                break
            raise UserError(f"{reader.source.path} has over {MOST_CLASSES:,} classes. Check data.label.")
    are_numbers = None not in map(_number, places)
    return {label: places[label] for label in sorted(places, key=float if are_numbers else str)}
