"""The last phase of a job with `adapter.merge`: peft merges the saved adapter into the model, a block at a time."""

import collections
import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.core_model_loading import revert_weight_conversion

from parallelx.checkpoint.files import write_description, write_tensors
from parallelx.checkpoint.replacing import complete_draft, replacing
from parallelx.jobs.components import open_for_checking
from parallelx.jobs.handoff import Trial
from parallelx.models.deferred import Deferred, values_of
from parallelx.models.lora import import_peft
from parallelx.models.structure import aliases, ancestors, assign, block_names, is_adapter_layer, owner, stored_buffers
from parallelx.models.whole import deferred_model
from parallelx.result import Check
from parallelx.tasks import saved
from parallelx.utils import progress


class _WrongMergeError(Exception):
    """Discards the draft of a merged model that has failed its check."""


def merge_adapter(trial: Trial) -> Check:
    """Write the merged model, and make it model/ if it computes what the base and its checked adapter do.

    It is in float32, since 16 bits would round most of a small update away.
    """
    job = open_for_checking(trial)
    progress.report("merging the adapter")
    folder, export = job.folder / "model", job.export
    base = deferred_model(saved.spec_for_users(job).base, torch.float32)
    adapted = import_peft().PeftModel.from_pretrained(base, job.saved_folder)
    logits = saved.logits_of(job, base)
    _defer_merges(base)
    merged = adapted.merge_and_unload()
    if job.model.is_4_bit:
        # The adapter is merged into the dequantised weights, which it was trained on.
        vars(merged.config).pop("quantization_config", None)
    expected = saved.ExpectedModel(export, saved.settings_of(export, merged), {}, lambda _: logits)
    expected.settings.pop("adapter_config", None)
    try:
        with replacing(folder) as draft:
            write_tensors(draft, "model", _stored_tensors(merged, expected.checksums))
            write_description(draft, merged, torch.float32)
            export.write(draft)
            complete_draft(folder, draft)
            del base, adapted, merged
            check = saved.check_folder("merged model", job, draft, expected)
            if not check.passed:
                raise _WrongMergeError
    except _WrongMergeError:
        progress.report("discarding the merged model")
    return check


def _defer_merges(model: nn.Module) -> None:
    """Put in the place of each of the blocks' LoRA layers a plain one, whose weights are merged when they are read.

    What is left for `merge_and_unload` are the embeddings, the head, and layers that have layers of their own.
    """
    blocks = set(block_names(model))
    layers: dict[str, Any] = {name: each for name, each in model.named_modules() if is_adapter_layer(each)}
    for path, layer in layers.items():
        if blocks.isdisjoint(ancestors(path)) or not layers.keys().isdisjoint(ancestors(path.rpartition(".")[0])):
            continue
        if not isinstance(layer, import_peft().tuners.lora.LoraLayer) or list(layer.get_base_layer().children()):
            for name, names in aliases(layer).items():
                assign(layer, names, values_of(layer.get_parameter(name)))
            continue
        plain = copy.copy(layer.get_base_layer())
        plain._parameters = dict(plain._parameters)
        for name, like in list(plain.named_parameters()):
            assign(plain, [name], Deferred(like, functools.partial(_merged_parameter, layer, name)))
        setattr(*owner(model, path), plain)


def _merged_parameter(layer: Any, name: str) -> torch.Tensor:
    """Have peft merge a copy of the layer. Adapters on several parameters of one module are nested."""
    merged = copy.deepcopy(layer)
    for each in list(filter(is_adapter_layer, merged.modules())):
        each.merge()
    return merged.get_base_layer().get_parameter(name).detach()


def _stored_tensors(model: Any, checksums: saved.Checksums) -> Iterator[tuple[str, torch.Tensor]]:
    """The model's tensors as `save_pretrained` names and lays them out. Adds each one's checksum on the way."""
    blocks, state = set(block_names(model)), model.state_dict()
    tied = aliases(model) | {name: [name] for name in stored_buffers(model)}
    by_block = collections.defaultdict(list)
    for name in tied:
        by_block[next((each for each in ancestors(name) if each in blocks), None)].append(name)
    for names in by_block.values():
        tensors = {}
        for name in names:
            # Other loaders look for a tied weight under the name that the others are tied to.
            key = min(tied[name], key=lambda alias: alias in model.all_tied_weights_keys)
            tensors[key] = values_of(state[name])
            checksums |= saved.checksums_of([(name, tensors[key])])
        yield from revert_weight_conversion(model, tensors).items()
