"""Works out what a checkpoint holds for a model, with transformers' own key conversion and without loading it."""

import collections
import itertools
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import load_state_dict

from parallelx.models.hub import PICKLES
from parallelx.models.stored import StoredWeights, damaged
from parallelx.utils import progress

_DTYPES = frozenset({torch.float64, torch.float32, torch.bfloat16, torch.float16})
# Tensors are compared this many values at a time, so that two which differ are hardly read.
_CHUNK = 2**16


class StoredKey(NamedTuple):
    """A stored key, and the pattern by which one of transformers' converters takes it."""

    key: str
    pattern: str


@dataclass
class Contents:
    """Which stored key holds each of a model's tensors. It holds no paths, so it is valid on every machine."""

    # The stored key behind each name, in the order in which transformers loads them.
    keys: dict[str, str] = field(default_factory=dict)
    # For each tensor that a converter fuses or splits: the first name that the converter makes, and what from.
    fused: dict[str, tuple[str, list[StoredKey]]] = field(default_factory=dict)
    # The names whose tensors change in other ways as the model loads, so that only `from_pretrained` can give them.
    converted: set[str] = field(default_factory=set)
    # For two stored tensors that the model would tie, the dtypes in which their values are the same.
    equal_in: dict[frozenset[str], frozenset[torch.dtype]] = field(default_factory=dict)

    def are_equal(self, one: str, other: str, dtype: torch.dtype) -> bool:
        return one == other or dtype in self.equal_in.get(frozenset((one, other)), ())


def read_contents(folder: Path, model: PreTrainedModel, *, pickles: bool, sample: bool = False) -> Contents:
    """Read the files' headers, and any tensors that are tied yet stored twice: with `sample`, only their start."""
    keys, read = open_checkpoint(folder, pickles=pickles)
    contents = _match_keys(keys, model)
    ties = model.all_tied_weights_keys
    for source in set(ties.values()):
        group = [name for name in (source, *(key for key in ties if ties[key] == source)) if name in contents.keys]
        for pair in itertools.combinations(group, 2):
            one, other = (read(contents.keys[name]) for name in pair)
            contents.equal_in[frozenset(pair)] = _equal_in(one, other, sample=sample)
    return contents


def open_checkpoint(folder: Path, *, pickles: bool) -> tuple[Iterable[str], Callable[[str], torch.Tensor]]:
    """A checkpoint's keys, and a function that maps one of its tensors into memory."""
    stored = StoredWeights.in_folder(folder)
    if stored.places or not pickles:
        return stored.places, stored.read
    tensors: dict[str, torch.Tensor] = {}
    for path in (path for pattern in PICKLES for path in sorted(folder.glob(pattern))):
        try:
            tensors |= load_state_dict(str(path))
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise damaged(path, error) from error
    return tensors, tensors.__getitem__


def _match_keys(keys: Iterable[str], model: PreTrainedModel) -> Contents:
    transforms = get_model_conversion_mapping(model)
    state, prefix = model.state_dict(), model.base_model_prefix
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    targets = {pattern: each.target_patterns for each in converters for pattern in each.source_patterns}
    contents = Contents()
    sources: dict[str, list[StoredKey]] = collections.defaultdict(list)
    plain = set()
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = rename_source_key(key, [], [], prefix, state)
        if name not in state:
            continue
        contents.keys.setdefault(name, key)
        if pattern in targets:
            sources[name].append(StoredKey(key, pattern))
        else:
            plain.add(name)
        # A converter may make several tensors, and the renamed key is only the first of them.
        for target in targets.get(pattern, ()):
            made = name.replace(targets[pattern][0], target)
            if made in state:
                contents.keys.setdefault(made, key)
                contents.fused[made] = name, sources[name]
    contents.converted = plain & contents.fused.keys()
    return contents


def _equal_in(one: torch.Tensor, other: torch.Tensor, *, sample: bool) -> frozenset[torch.dtype]:
    if one.shape != other.shape:
        return frozenset()
    dtypes = _DTYPES
    chunks = zip(one.reshape(-1).split(_CHUNK), other.reshape(-1).split(_CHUNK), strict=True)
    for left, right in itertools.islice(chunks, 1 if sample else None):
        if left.dtype != right.dtype or not torch.equal(left, right):
            dtypes = frozenset(dtype for dtype in dtypes if torch.equal(left.to(dtype), right.to(dtype)))
        if not dtypes:
            break
    progress.report()
    return dtypes
