"""Finds values for a model that a user's script built on the meta device, and may have changed or put PEFT around.

Beside it stands a `fresh` one, which we built from the same class and config. That has the buffers, the ties and the
names under which weights are read.
"""

import collections
import copy
import re
from typing import Any

import torch

from parallelx.errors import UserError
from parallelx.models.cut import Shard
from parallelx.models.structure import aliases, assign, lookup, relative, transformers_model
from parallelx.models.weights import HeldWeights, WeightSource, buffer_aliases
from parallelx.utils.internals import is_stored_lora_config

# What PEFT puts into a name: around a layer that it adapts, and for a module that it trains a copy of.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.|$)")
_GIVE_VALUES = "Give it values on the CPU, which are then kept, or build the whole model there."


class MetaModelWeights(WeightSource):
    """Weights from `source` for the meta parameters of `model`. A parameter that has values keeps them.

    Making this completes the model in all else: its buffers, its ties and new LoRA adapters.
    """

    def __init__(self, model: Any, fresh: Any, source: WeightSource) -> None:
        self._model, self._fresh, self._source = model, fresh, source
        self._prefix = next(name for name, module in model.named_modules() if module is transformers_model(model))
        self._first = {alias: name for name, names in aliases(fresh).items() for alias in names}
        for name, parameter in model.named_parameters():
            if parameter.is_meta and (parameter._backward_hooks or parameter._post_accumulate_grad_hooks):
                raise UserError(f"{name} has a hook, which a meta parameter cannot keep. Add it after parallelize.")
        _start_lora(model)
        self._follow_ties()
        self._copy_constants()
        # The name in `source` of each tensor that is read from there.
        self._names = self._match_parameters() | {
            name: plain for name, *_ in buffer_aliases(model) if (plain := self._plain(name)) in source
        }
        self._held = HeldWeights(model)

    def __contains__(self, name: str) -> bool:
        return name in self._names or name in self._held

    def read(self, name: str) -> torch.Tensor:
        source = self._source if name in self._names else self._held
        return source.read(self._names.get(name, name))

    def fill(self, name: str, shard: Shard) -> None:
        source = self._source if name in self._names else self._held
        source.fill(self._names.get(name, name), shard)

    def _plain(self, name: str) -> str:
        """The name that a tensor or module has without PEFT."""
        is_inside = not self._prefix or f"{name}.".startswith(f"{self._prefix}.")
        return _WRAPPERS.sub("", relative(name, self._prefix)) if is_inside else name

    def _follow_ties(self) -> None:
        """Tie as `from_pretrained` would: not where the stored tensors differ, and also where building lost the tie."""
        inner = transformers_model(self._model)
        groups = collections.defaultdict(list)
        tied = {name for each in (inner, self._fresh) for pair in each.all_tied_weights_keys.items() for name in pair}
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            if parameter.is_meta and self._plain(name) in tied & self._first.keys() and ".modules_to_save." not in name:
                groups[self._first[self._plain(name)]].append(name)
        for names in groups.values():
            assign(self._model, names, lookup(self._model, names[0]).detach())
        inner.all_tied_weights_keys = dict(self._fresh.all_tied_weights_keys)

    def _copy_constants(self) -> None:
        """Buffers, such as rotary tables, and tensors that a module keeps as plain attributes."""
        modules = dict(self._fresh.named_modules(remove_duplicate=False))
        for path, module in self._model.named_modules():
            for key, value in (vars(module) | module._buffers).items():
                if isinstance(value, torch.Tensor) and value.is_meta:
                    built = getattr(modules.get(self._plain(path)), key, None)
                    if not isinstance(built, torch.Tensor) or built.is_meta or built.shape != value.shape:
                        raise UserError(f"{path}.{key} is not as the model's class builds it. {_GIVE_VALUES}")
                    setattr(module, key, built.to(value.dtype, copy=True))

    def _match_parameters(self) -> dict[str, str]:
        found = {}
        has_values = any(
            not each.is_meta and self._plain(name) in self._first for name, each in self._model.named_parameters()
        )
        never_meta = _never_on_meta(self._fresh) if has_values else set()
        for name, names in aliases(self._model).items():
            parameter = lookup(self._model, name)
            known = {self._first[plain] for plain in map(self._plain, names) if plain in self._first}
            if not parameter.is_meta and known.isdisjoint(never_meta):
                continue
            if len(known) != 1 or lookup(self._fresh, next(iter(known))).shape != parameter.shape:
                raise UserError(f"{name} is on the meta device, and not as the model's class builds it. {_GIVE_VALUES}")
            found[name] = known.pop()
        return found


def _never_on_meta(fresh: Any) -> set[str]:
    """The parameters that `torch.FloatTensor` puts on the CPU even so. They hold no values of the user's."""
    with torch.device("meta"):
        again = type(fresh)._from_config(copy.deepcopy(fresh.config))
    return {name for name, parameter in again.named_parameters() if not parameter.is_meta}


def _start_lora(model: Any) -> None:
    """PEFT moves new adapters to their layers' device, which loses their values. Have it draw them again."""
    for adapter, config in getattr(model, "peft_config", {}).items():
        empty = [name for name, each in model.named_parameters() if each.is_meta and f".{adapter}." in f"{name}."]
        empty = [name for name in empty if ".modules_to_save." not in name]
        if not empty:
            continue
        layers = [each for each in model.modules() if hasattr(type(each), "reset_lora_parameters")]
        is_plain = getattr(config, "init_lora_weights", None) in (True, "gaussian") and config.peft_type == "LORA"
        is_plain &= not getattr(config, "ensure_weight_tying", False) and all(".lora_" in name for name in empty)
        is_plain = is_plain and not any(adapter in layer.lora_variant for layer in layers)
        linear = [lookup(model, name) for name in empty if ".lora_A." in name or ".lora_B." in name]
        if config.inference_mode or not is_plain or _was_loaded(config, linear):
            raise UserError(
                f"The adapter {adapter!r} lost its values on the meta device, and only new, plain LoRA can be "
                "re-initialised. Pass one from a new LoraConfig and call load_checkpoint, or load the base model on "
                "the CPU."
            )
        for name in empty:
            assign(model, [name], torch.empty_like(lookup(model, name), device="cpu"))
        for layer in layers:
            layer.reset_lora_parameters(adapter, config.init_lora_weights)


def _was_loaded(config: Any, weights: list[torch.Tensor]) -> bool:
    """Whether values were put into an adapter on the meta device, which drops them without a trace but these.

    Its config may have been read from a folder. A new linear layer was written to twice if it was built on the
    meta device, by torch's initialiser and by PEFT's, and never if it was moved there.
    """
    return is_stored_lora_config(config) or any(weight._version not in (0, 2) for weight in weights)
