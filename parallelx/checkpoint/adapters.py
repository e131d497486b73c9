"""A PEFT model's checkpoint, which holds its adapters as PEFT itself writes them."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from parallelx.errors import UserError
from parallelx.models.structure import ancestors, block_names
from parallelx.models.weights import StoredWeights
from parallelx.parallel.model import ParallelModel


def writer(model: ParallelModel, weights: Iterable[tuple[str, torch.Tensor]]) -> Callable[[Path], None]:
    """Gather, on all ranks, what PEFT may save. Returns the function with which one rank writes it."""
    peft, blocks = model.module, set(block_names(model.module))
    # It never saves the base model's matrices in the blocks, which are most of the weights.
    offered = {
        name: value.to("cpu", copy=True)
        for name, value in weights
        if value.ndim < 2 or blocks.isdisjoint(ancestors(name)) or not set(peft.peft_config).isdisjoint(name.split("."))
    }
    learned = [name for name, config in peft.peft_config.items() if config.is_prompt_learning]
    with model.data_axis.root_unsharded():
        prompts = {
            name: peft.get_prompt_embedding_to_save(name).clone() for name in learned if not model.mesh.world.rank
        }

    def write(folder: Path) -> None:
        # It asks some modules for their `state_dict`, only for the names in it, which a share would refuse.
        hooks = {module: module._state_dict_pre_hooks for module in peft.modules()}
        try:
            peft.get_prompt_embedding_to_save = prompts.get
            for module in hooks:
                module._state_dict_pre_hooks = {}
            type(peft).save_pretrained(peft, folder, state_dict=offered)
        finally:
            del peft.get_prompt_embedding_to_save
            for module, own in hooks.items():
                module._state_dict_pre_hooks = own

    return write


def read(folder: Path, model: Any, names: list[str]) -> tuple[StoredWeights, list[str]]:
    """The adapters' tensors under the model's own names, and which of the parameters `names` must be among them."""
    weights, wanted = StoredWeights([]), []
    for adapter in model.peft_config:
        stored = StoredWeights.in_folder(folder if adapter == "default" else folder / adapter, "adapter_model")
        if not stored.places:
            raise UserError(f"{folder} has no PEFT adapter named {adapter!r}. It was saved from another model.")
        for name in names:
            if (key := _stored_name(name, adapter)) in stored:
                weights.places[name], weights.shapes[name] = stored.places[key], stored.shapes[key]
            if name in weights or adapter in name.split("."):
                wanted.append(name)
    return weights, wanted


def _stored_name(name: str, adapter: str) -> str:
    """PEFT drops the adapter's name when it saves, and calls a learned prompt by a name of its own."""
    if name == f"prompt_encoder.{adapter}.embedding.weight":
        return "prompt_embeddings"
    name = f"{name}.".replace(f".modules_to_save.{adapter}.", ".").replace(f".{adapter}.", ".")[:-1]
    return name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
