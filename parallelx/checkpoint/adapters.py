"""A PEFT model's checkpoint, which holds its adapters as PEFT itself writes them."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from parallelx.errors import UserError
from parallelx.models.structure import ancestors, block_names, relative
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
        peft.get_prompt_embedding_to_save = prompts.get
        try:
            with _state_dicts_answered(peft, offered):
                type(peft).save_pretrained(peft, folder, state_dict=offered)
        finally:
            del peft.get_prompt_embedding_to_save

    return write


@contextlib.contextmanager
def _state_dicts_answered(model: Any, whole: dict[str, torch.Tensor]) -> Iterator[None]:
    """PEFT asks the modules that it trains whole for their `state_dict`, which a share would refuse or lack."""

    def state_dict(path: str, *_: Any, **__: Any) -> dict[str, torch.Tensor]:
        return {relative(name, path): value for name, value in whole.items() if not path or path in ancestors(name)}

    for path, module in model.named_modules():
        vars(module)["state_dict"] = functools.partial(state_dict, path)
    try:
        yield
    finally:
        for module in model.modules():
            del vars(module)["state_dict"]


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
