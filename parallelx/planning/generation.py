"""What `generate` does to a model beyond its ordinary forward, as far as a plan must know it."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin
from transformers.utils import logging

from parallelx.data.batch import ModelInputs
from parallelx.planning.plan import Split
from parallelx.planning.proof import Proof
from parallelx.planning.sketch import Sketch

_PROMPT_TOKENS = 4
# `generate` may give these to any model, and they bring no module into play.
_ORDINARY = ("input_ids", "attention_mask", "position_ids")


def generation_inputs(sketch: Sketch) -> tuple[ModelInputs, tuple[str, ...]]:
    """The inputs of a decoder's first step, and the names of those that it makes up, such as XLNet's targets."""
    model = sketch.model
    if not _continues_tokens(sketch) or model.config.is_encoder_decoder:
        return {}, ()
    if type(model).prepare_inputs_for_generation is GenerationMixin.prepare_inputs_for_generation:
        return {}, ()
    try:
        prepared = model.prepare_inputs_for_generation(sketch.inputs["input_ids"])
    except Exception:
        return {}, ()
    inputs = {name: value for name, value in prepared.items() if isinstance(value, torch.Tensor)}
    return inputs, tuple(name for name in inputs if name not in (*_ORDINARY, *sketch.inputs))


def decoding_proof(sketch: Sketch, splits: list[Split], ranks: int) -> Proof | None:
    """A proof over two steps of `generate`, or None where those can show nothing that a forward has not.

    transformers' caches take their shapes from the heads that fill them, but a model may size a state of its own by
    its config. And a number that a split divides may be one that only decoding reads.
    """
    model = sketch.model
    if not _continues_tokens(sketch):
        return None
    if model._supports_default_dynamic_cache() and not any(split.attributes for split in splits):
        return None
    prompt = sketch.inputs["input_ids"][:1, :_PROMPT_TOKENS]
    options = {"max_new_tokens": 2, "min_new_tokens": 2, "do_sample": False, "num_beams": 1, "use_cache": True}

    def decode() -> Any:
        with _evaluating(model), _without_warnings(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return torch.stack(
                model.generate(prompt, **options, return_dict_in_generate=True, output_logits=True).logits
            )

    try:
        return Proof(sketch, decode, ranks)
    except Exception:
        # It cannot generate unsplit either.
        return None


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, after which each module gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Silence warnings: what `generate` has to say about the planner's prompt is of no use to the user."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)


def _continues_tokens(sketch: Sketch) -> bool:
    return isinstance(sketch.model, GenerationMixin) and "input_ids" in sketch.inputs
