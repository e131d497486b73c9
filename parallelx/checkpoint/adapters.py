"""A PEFT model's checkpoint, which holds its adapters as PEFT itself writes them."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from parallelx.checkpoint.files import TRAINING, write_file, write_tensors
from parallelx.errors import UserError
from parallelx.models.lora import PEFT_PREFIX, stored_name
from parallelx.models.stored import StoredWeights
from parallelx.models.structure import ancestors, block_names, relative, transformers_model
from parallelx.parallel.model import ParallelModel

_TRAINED = "trained"


def has_adapters(model: Any) -> bool:
    """Whether `save_pretrained` writes adapters: those of a PEFT model, or those from transformers' `add_adapter`."""
    return transformers_model(model) is not model or bool(getattr(model, "_hf_peft_config_loaded", False))


def is_adapter(model: Any, name: str) -> bool:
    return not set(model.peft_config).isdisjoint(name.split("."))


def trained_names(model: ParallelModel, stepped: Collection[str]) -> set[str]:
    """The parameters that an optimizer has stepped, or that are not frozen on some rank."""
    thawed = [name for name, parameter in model.module.named_parameters() if parameter.requires_grad]
    return set(stepped).union(*model.mesh.world.gather_objects(thawed))


def keeping_test(
    model: ParallelModel, trained: Collection[str], *, in_shards: bool = False
) -> Callable[[str, int], bool]:
    """A test, by name and number of dims, for the tensors that a checkpoint may need.

    PEFT never saves the base model's matrices in the blocks, which are most of the weights.
    """
    peft, blocks = model.module, set(block_names(model.module))
    needed = {*trained, *_frozen_in_adapter(peft)}
    if in_shards and "frozen_in_adapter" in vars(peft):
        # Only the job resumes from these, and it reads its base again, perhaps in a wider dtype.
        return lambda name, _: is_adapter(peft, name) or name in needed
    return lambda name, ndim: is_adapter(peft, name) or name in needed or ndim < 2 or blocks.isdisjoint(ancestors(name))


def _frozen_in_adapter(model: Any) -> Collection[str]:
    """What `lora.keep_with_adapter` has marked in a job's model. A script's model has nothing of the kind."""
    return vars(model).get("frozen_in_adapter", ())


def writer(
    model: ParallelModel, weights: Iterable[tuple[str, torch.Tensor]], stepped: Collection[str] | None
) -> Callable[[Path], None]:
    """Gather, on all ranks, what PEFT may save. Returns the function with which one rank writes it.

    `stepped` are the parameters that an optimizer has state for. Given that, all trained ones are kept for resuming,
    since PEFT leaves out those of the base model, and keeps only the output of a prompt's encoder.
    """
    peft = model.module
    trained = set() if stepped is None else trained_names(model, stepped)
    is_kept = keeping_test(model, trained)
    offered = {name: value.to("cpu", copy=True) for name, value in weights if is_kept(name, value.ndim)}
    # PEFT looks a tied tensor up under each of its names.
    places = model.placement.places
    whole = offered | {alias: offered[name] for name in offered if name in places for alias in places[name].names}
    learned = [name for name, config in peft.peft_config.items() if config.is_prompt_learning]
    with model.data_axis.root_unsharded():
        prompts = {
            name: peft.get_prompt_embedding_to_save(name).clone() for name in learned if not model.mesh.world.rank
        }

    def state_dict(path: str, *_: Any, **__: Any) -> dict[str, torch.Tensor]:
        return {relative(name, path): value for name, value in whole.items() if not path or path in ancestors(name)}

    def write(folder: Path) -> None:
        with contextlib.ExitStack() as undo:
            # PEFT calls it on the modules that it trains in full, where a rank would refuse or lack the tensors.
            for path, module in peft.named_modules():
                vars(module)["state_dict"] = functools.partial(state_dict, path)
                undo.callback(vars(module).pop, "state_dict")
            if transformers_model(peft) is peft:
                _write_added_adapter(peft, whole, folder)
            else:
                _write_peft_model(peft, whole, prompts, folder)
        if trained:
            write_tensors(folder / TRAINING, _TRAINED, (item for item in offered.items() if item[0] in trained))

    return write


def write_configs(model: Any, folder: Path) -> None:
    """Say which adapters a folder of shards has, so that no loader takes it for the base model that may lie there."""
    for adapter, place in _folders(model, folder).items():
        model.peft_config[adapter].save_pretrained(place)


def _folders(model: Any, folder: Path) -> dict[str, Path]:
    """The adapters that are saved, and where."""
    if transformers_model(model) is model:
        return dict.fromkeys(model.active_adapters(), folder)
    return {adapter: folder if adapter == "default" else folder / adapter for adapter in model.peft_config}


def _write_peft_model(model: Any, whole: dict[str, torch.Tensor], prompts: dict[str, Any], folder: Path) -> None:
    model.get_prompt_embedding_to_save = prompts.get
    try:
        type(model).save_pretrained(model, folder, state_dict=whole)
    finally:
        del model.get_prompt_embedding_to_save
    # Write PEFT's files again, with a checksum.
    for path in folder.rglob("adapter_model.safetensors"):
        write_file(path, {name: tensor.clone() for name, tensor in load_file(path).items()})


def _write_added_adapter(model: Any, whole: dict[str, torch.Tensor], folder: Path) -> None:
    """The active adapter, under the names that a PEFT model around this one would give it."""
    adapter, *others = model.active_adapters()
    if others:
        raise UserError("Only one active adapter can be saved at a time. Choose it with set_adapter.")
    tensors = model.get_adapter_state_dict(adapter, state_dict=whole)
    # With resized embeddings PEFT adds a second copy of those that it trains, which its own loader warns of.
    tensors = {name: value for name, value in tensors.items() if ".modules_to_save." not in name}
    tensors |= {name: whole[name] for name in sorted(_frozen_in_adapter(model))}
    write_tensors(folder, "adapter_model", ((PEFT_PREFIX + name, value) for name, value in tensors.items()))
    model.peft_config[adapter].save_pretrained(folder)


def read(folder: Path, model: Any, names: list[str]) -> tuple[StoredWeights, list[str]]:
    """The adapters' tensors under the model's own names, and which of the parameters `names` must be among them.

    A tensor that the model has no place for keeps its stored name.
    """
    weights, wanted = StoredWeights([]), set()
    prefix = PEFT_PREFIX if transformers_model(model) is model else ""
    tied = (name for name, _ in model.named_parameters(remove_duplicate=False))
    known = [*names, *tied, *(name for name, _ in model.named_buffers())]
    for adapter, place in _folders(model, folder).items():
        stored = StoredWeights.in_folder(place, "adapter_model")
        if not stored.places:
            raise UserError(f"{folder} has no PEFT adapter named {adapter!r}. It was saved from another model.")
        keys = {name: prefix + stored_name(name, adapter) for name in known}
        keys |= {key: key for key in stored.shapes.keys() - keys.values()}
        for name, key in keys.items():
            if key in stored:
                weights.places[name], weights.shapes[name] = stored.places[key], stored.shapes[key]
            if name in weights or adapter in name.split("."):
                wanted.add(name)
    trained = StoredWeights.in_folder(folder / TRAINING, _TRAINED)
    weights.places |= trained.places
    weights.shapes |= trained.shapes
    return weights, [name for name in names if name in trained or name in wanted]
