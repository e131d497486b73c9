"""Works out from a saved adapter's tensors what its config leaves unsaid: the base's class, classes and vocabulary."""

import contextlib
import dataclasses
from typing import Any

from parallelx.errors import UserError
from parallelx.models import lora
from parallelx.models.spec import ModelSpec


def fitted_to_adapter(spec: ModelSpec) -> ModelSpec:
    """The spec with the base that its saved adapter was trained on, as far as the user has left that open."""
    if not (spec.pretrained and spec.adapter_folder):
        return spec
    shapes = {key.removeprefix(lora.PEFT_PREFIX): shape for key, shape in spec.adapter_weights.shapes.items()}
    if not spec.settings.architecture:
        spec = _with_settings(spec, architecture=_architecture(spec, shapes))
    model = base_meta_model(spec)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    # The rows of the base's own parameters, for those that the adapter holds whole.
    rows = {
        id(parameters[name]): shape[0]
        for key, shape in shapes.items()
        if (name := lora.base_name(key)) in parameters and shape
    }
    body = {id(parameter) for parameter in model.base_model.parameters()}
    if model.main_input_name == "input_ids":
        layers = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
        by_token = [id(layer.weight) for layer in layers if hasattr(layer, "weight")]
        body.update(by_token)
        if tokens := next((rows[each] for each in by_token if each in rows), None) or _grown_vocabulary(spec):
            spec = with_vocabulary(spec, tokens)
    classes = getattr(model.config, "num_labels", None)
    head = [id(each) for each in parameters.values() if id(each) not in body and each.shape[:1] == (classes,)]
    # The head's last layer is the one with a row for each class.
    if head and rows.get(head[-1], classes) != classes and not spec.resized_head(model):
        spec = _with_settings(spec, config=spec.settings.config | {"num_labels": rows[head[-1]]})
    return spec


def _architecture(spec: ModelSpec, shapes: dict[str, tuple[int, ...]]) -> str | None:
    """The first class that has the adapter's layers, of those that peft would load. None is the checkpoint's own.

    A task type leaves it open: a vision-language checkpoint is adapted as its text part as often as it is whole.
    """
    saved = lora.saved_config(str(spec.adapter_folder))
    named = (saved.auto_mapping or {}).get("base_model_class")
    for_task = lora.TASK_CLASSES.get(saved.task_type, {}).get(spec.config.model_type)
    layers = {lora.base_name(key.partition(".lora_")[0] + ".")[:-1] for key in shapes if ".lora_" in key}
    for name in (name for name in (named, for_task) if isinstance(name, str)):
        with contextlib.suppress(UserError):
            model = base_meta_model(_with_settings(spec, architecture=name))
            if layers <= {path for path, _ in model.named_modules(remove_duplicate=False)}:
                return name
    return None


def _grown_vocabulary(spec: ModelSpec) -> int | None:
    """The size of the adapter's tokenizer, if that has added tokens beyond the embeddings. peft resizes them to it."""
    own, stored = (len(each.tokenizer() or ()) for each in (spec, spec.base))
    return own if own > max(stored, spec.config.get_text_config().vocab_size) else None


def with_vocabulary(spec: ModelSpec, tokens: int) -> ModelSpec:
    """The spec with embeddings for so many tokens."""
    stored, given = spec.stored_config, spec.settings.config
    text = stored.get_text_config()
    if tokens == text.vocab_size:
        return spec
    size: dict[str, Any] = {"vocab_size": tokens}
    if part := next((name for name in stored.sub_configs if getattr(stored, name, None) is text), None):
        config = given | {part: size | given.get(part, {})}
    else:
        config = size | given
    return dataclasses.replace(_with_settings(spec, config=config), has_new_vocabulary=True)


def base_meta_model(spec: ModelSpec) -> Any:
    return dataclasses.replace(spec, adapter=None, preview=True).meta_model()


def _with_settings(spec: ModelSpec, **changes: Any) -> ModelSpec:
    return dataclasses.replace(spec, settings=spec.settings.model_copy(update=changes))
