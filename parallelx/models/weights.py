"""Sources of weights. Each hands out one tensor's shard at a time, so no rank holds the whole model."""

import copy
import functools
import itertools
import math
import re
import zlib
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
from filelock import FileLock
from safetensors.torch import save_file
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from parallelx.errors import UserError, first_line
from parallelx.models import lora
from parallelx.models.contents import open_checkpoint
from parallelx.models.cut import Chunk, Shard, box
from parallelx.models.four_bit import PackedWeight, four_bit_weights
from parallelx.models.new_adapter import NewAdapterWeights
from parallelx.models.spec import ModelSpec
from parallelx.models.stored import StoredWeights
from parallelx.models.structure import aliases, assign, lookup, output_dim, owner


class WeightSource(Protocol):
    """A source of tensors by name."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str) -> torch.Tensor:
        """The whole tensor `name`. It may be a view of the source: copy it to keep it."""

    def fill(self, name: str, shard: Shard) -> None:
        """Copy into `shard` its part of the tensor `name`. Sources on disk read no more than that."""
        shard.copy_from(self.read(name))


@runtime_checkable
class PackedSource(Protocol):
    """A source that may have some of its weights in 4 bits."""

    def packed(self, name: str) -> PackedWeight | None: ...


def packed_in(source: WeightSource, name: str) -> PackedWeight | None:
    """The weight in 4 bits, if a rank is to hold it so."""
    return source.packed(name) if isinstance(source, PackedSource) else None


class HeldWeights(WeightSource):
    """The weights of a model that is already in memory. Each is released once it has been read."""

    def __init__(self, model: nn.Module) -> None:
        self._tensors = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def read(self, name: str) -> torch.Tensor:
        return self._tensors.pop(name)


class RandomWeights(WeightSource):
    """Random weights, each seeded by its name, so that every process draws the same values.

    No bias is zero and no norm is one: those hide bugs.
    """

    _CHUNK = 2**22

    def __init__(self, meta_model: nn.Module, seed: int) -> None:
        self._seed = seed
        self._shapes = {name: parameter.shape for name, parameter in meta_model.named_parameters()}
        self._mean_and_std = {name: _mean_and_std(*owner(meta_model, name)) for name in self._shapes}

    def __contains__(self, name: str) -> bool:
        return name in self._shapes

    def read(self, name: str) -> torch.Tensor:
        shape = self._shapes[name]
        return self._rows(name, 0, shape[0] if shape else 1).view(shape)

    def fill(self, name: str, shard: Shard) -> None:
        match shard.chunks():
            case [Chunk((first, *others), values)]:
                values.copy_(box(self._rows(name, first, first + len(values)), (0, *others), values.shape))
            case _:
                super().fill(name, shard)

    def _rows(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Draw the rows [start, stop) of a weight.

        Rows come in chunks with a seed each, so a rank can draw its shard of a large embedding alone.
        """
        shape = self._shapes[name] or (1,)
        step = max(1, self._CHUNK // max(1, math.prod(shape[1:])))
        first = start - start % step
        rows = torch.empty(min(shape[0], math.ceil(stop / step) * step) - first, *shape[1:], dtype=torch.float32)

        def draw(number: int, chunk: torch.Tensor) -> None:
            seed = zlib.crc32(f"{self._seed} {name} {number}".encode())
            with torch.inference_mode(chunk.is_inference()):
                chunk.normal_(*self._mean_and_std[name], generator=torch.Generator().manual_seed(seed))

        # One generator draws on one core.
        chunks = rows.split(step)
        if len(chunks) == 1:
            draw(first // step, chunks[0])
        else:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                list(pool.map(draw, itertools.count(first // step), chunks))
        return rows[start - first : stop - first]


def _mean_and_std(module: nn.Module, attribute: str) -> tuple[float, float]:
    """A mean and deviation that keep activations near one, whatever the model's width."""
    shape = getattr(module, attribute).shape
    is_norm = "norm" in type(module).__name__.lower()
    if "bias" in attribute or is_norm or sum(size > 1 for size in shape) <= 1:
        is_scale = "bias" not in attribute and (is_norm or len(shape) <= 1)
        return (1.0 if is_scale else 0.0), 0.1
    if isinstance(module, nn.modules.conv._ConvNd):
        return 0.0, math.prod(shape[1:]) ** -0.5
    fan_in = shape[0] if output_dim(module) == 1 else shape[-1]
    return 0.0, 0.6 * max(fan_in, 16) ** -0.5


class FusedWeights:
    """Tensors that transformers makes from several stored ones as it loads, such as a layer's stack of experts.

    Its own converter runs for one tensor at a time, so that no more than that is ever whole.
    """

    def __init__(self, spec: ModelSpec, stored: StoredWeights, dtype: torch.dtype) -> None:
        self._spec, self._stored, self._dtype = spec, stored, dtype

    def read(self, name: str) -> torch.Tensor:
        model = self._model
        first, sources = self._spec.contents(model).fused[name]
        converter = copy.deepcopy(self._converters[sources[0].pattern])
        for key, pattern in sources:
            converter.add_tensor(first, key, pattern, self._stored.read(key).to(lookup(model, first).dtype))
        try:
            made = converter.convert(first, model=model, config=model.config)[name]
        except (RuntimeError, ValueError) as error:
            raise UserError(f"The checkpoint's tensors do not make up {name} ({first_line(error)}).") from error
        whole = made[0] if isinstance(made, list) else made
        if whole.shape != lookup(model, name).shape:
            raise self._spec.shape_mismatch(name)
        return whole

    def fill(self, name: str, shard: Shard) -> None:
        shard.copy_from(self.read(name))

    @functools.cached_property
    def _model(self) -> Any:
        """A meta model that is not split, from which the converters read shapes and head counts."""
        return self._spec.meta_model(self._dtype)

    @functools.cached_property
    def _converters(self) -> dict[str, Any]:
        converters = [each for each in get_model_conversion_mapping(self._model) if isinstance(each, WeightConverter)]
        return {pattern: each for each in converters for pattern in each.source_patterns}


class PretrainedWeights(WeightSource):
    """A checkpoint as `from_pretrained` reads it, under the names of a model from `spec.meta_model`.

    What the checkpoint lacks, such as a new head, is listed in `missing` and comes from the model's own initialiser.
    """

    def __init__(self, spec: ModelSpec, meta_model: Any, scratch: Path) -> None:
        stored = StoredWeights.in_folder(spec.folder(weights=True))
        contents = spec.contents(meta_model)
        parameters, state = aliases(meta_model), meta_model.state_dict()
        order = {name: at for at, name in enumerate(contents.keys)}
        in_place = bool(stored.places) and _is_plain(spec)
        self._sources: dict[str, tuple[StoredWeights | FusedWeights, str]] = {}
        fused = FusedWeights(spec, stored, meta_model.config.dtype)
        to_convert = []
        for names in [*parameters.values(), *buffer_aliases(meta_model)]:
            # Of several keys for one tensor, the last that transformers loads wins.
            name = max((name for name in names if name in order), key=order.__getitem__, default=None)
            if names[0] not in state:
                continue
            if not in_place or name in contents.converted or (name is None and _is_computed(meta_model, names[0])):
                to_convert.append(names[0])
            elif name in contents.fused:
                self._sources[names[0]] = (fused, name)
            elif name is not None:
                self._sources[names[0]] = (stored, contents.keys[name])
        if to_convert:
            converted = StoredWeights([_convert(spec, to_convert, meta_model.config.dtype, scratch)])
            self._sources |= {name: (converted, name) for name in converted.places}
        self._spec, self._stored, self._model = spec, stored, meta_model
        self._packed = four_bit_weights(meta_model) if spec.stored_quantisation else set()
        for name, (source, key) in list(self._sources.items()):
            if name in self._packed:
                if source is not stored or f"{key}.absmax" not in stored:
                    raise spec.shape_mismatch(name)
            elif isinstance(source, StoredWeights) and source.shapes[key] != tuple(state[name].shape):
                if name not in spec.resized_head(meta_model) + spec.resized_embeddings(meta_model):
                    raise spec.shape_mismatch(name)
                del self._sources[name]
        if spec.settings.new_head:
            for name in spec.resized_head(meta_model):
                self._sources.pop(name, None)
        self.missing = [name for name in parameters if name not in self._sources]
        if lacking := four_bit_weights(meta_model).intersection(self.missing):
            raise UserError(
                f"{spec.settings.name_or_path} has no {min(lacking)}, which would stay random and in 4 bits. Use the "
                "model.architecture that it was saved with, or the model without quantisation."
            )

    def __contains__(self, name: str) -> bool:
        return name in self._sources or name in self.missing

    def read(self, name: str) -> torch.Tensor:
        if name not in self._sources:
            return self._initial[name]
        source, key = self._sources[name]
        return source.read(key)

    def fill(self, name: str, shard: Shard) -> None:
        if name not in self._sources:
            return super().fill(name, shard)
        source, key = self._sources[name]
        return source.fill(key, shard)

    def packed(self, name: str) -> PackedWeight | None:
        if name not in self._packed:
            return None
        is_transposed = output_dim(owner(self._model, name)[0]) == 1
        packed = PackedWeight.read(self._stored, self._sources[name][1], is_transposed=is_transposed)
        if packed.shape != lookup(self._model, name).shape:
            raise self._spec.shape_mismatch(name)
        return packed

    @functools.cached_property
    def _initial(self) -> dict[str, torch.Tensor]:
        return initial_weights(self._spec, self.missing)


class FourBitWeights(WeightSource):
    """The weights of `source`, with the marked layers' in 4 bits: as they are stored, or quantised one at a time.

    `read` gives the values that those stand for.
    """

    def __init__(self, source: WeightSource, meta_model: nn.Module) -> None:
        self.source = source
        names = four_bit_weights(meta_model)
        self._is_transposed = {name: output_dim(owner(meta_model, name)[0]) == 1 for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self.source

    def read(self, name: str) -> torch.Tensor:
        return packed() if (packed := self.packed(name)) else self.source.read(name)

    def fill(self, name: str, shard: Shard) -> None:
        if name in self._is_transposed:
            return super().fill(name, shard)
        return self.source.fill(name, shard)

    def packed(self, name: str) -> PackedWeight | None:
        if name not in self._is_transposed:
            return None
        stored = packed_in(self.source, name)
        return stored or PackedWeight.quantise(self.source.read(name), is_transposed=self._is_transposed[name])


class AdaptedWeights(WeightSource):
    """The weights of a model with LoRA: the base model's, and the adapter's from its folder or else new."""

    def __init__(self, spec: ModelSpec, meta_model: Any, base: WeightSource) -> None:
        base_model = spec.base.meta_model(meta_model.config.dtype)
        self._base = base
        self._model = meta_model
        self._first_weights = NewAdapterWeights(meta_model, spec.seed, self.read)
        first = {alias: names[0] for names in aliases(base_model).values() for alias in names}
        names = [*aliases(meta_model), *(names[0] for names in buffer_aliases(meta_model))]
        self._sources: dict[str, tuple[Any, str]] = {
            name: (self._base, key)
            for name in names
            if (key := first.get(lora.base_name(name), lora.base_name(name))) in self._base
        }
        self._new = {name for name, _ in meta_model.named_parameters() if name not in self._sources}
        # A layer that trains whole starts as a copy of the base's, so it is rounded as that is before it is widened.
        self._rounded = {
            name: dtype
            for name, each in meta_model.named_parameters()
            if name in self._sources and (dtype := lookup(base_model, self._sources[name][1]).dtype) != each.dtype
        }
        if spec.adapter_folder:
            self._use_saved(spec, names)
            checkpoint = base.source if isinstance(base, FourBitWeights) else base
            if isinstance(checkpoint, PretrainedWeights):
                self._refuse_random_head(spec, base_model, checkpoint.missing)

    def __contains__(self, name: str) -> bool:
        return name in self._sources or name in self._new

    def read(self, name: str) -> torch.Tensor:
        if name in self._sources:
            source, key = self._sources[name]
            values = source.read(key)
            return values.to(self._rounded.get(name, values.dtype))
        return self._first_weights.read(name)

    def fill(self, name: str, shard: Shard) -> None:
        if name not in self._sources or name in self._rounded:
            return super().fill(name, shard)
        source, key = self._sources[name]
        return source.fill(key, shard)

    def packed(self, name: str) -> PackedWeight | None:
        source, key = self._sources.get(name, (None, name))
        is_frozen_base = source is self._base and not lookup(self._model, name).requires_grad
        return packed_in(self._base, key) if is_frozen_base else None

    def _use_saved(self, spec: ModelSpec, names: list[str]) -> None:
        stored, every = spec.adapter_weights, aliases(self._model)
        # With the embeddings, peft saves a second copy of those that it trains, which its loader passes over too.
        unread = {key for key in stored.shapes if ".modules_to_save." not in key}
        for name in names:
            for key in (lora.PEFT_PREFIX + lora.stored_name(alias) for alias in every.get(name, [name])):
                if key in stored and stored.shapes[key] == lookup(self._model, name).shape:
                    self._sources[name] = stored, key
                    self._rounded.pop(name, None)
                    unread.discard(key)
        if odd := sorted(unread) or sorted(self._new - self._sources.keys()):
            raise UserError(
                f"The adapter in {spec.adapter_folder} does not fit this model, as {odd[0]} shows. Use the base model "
                "that it was trained on, with the same model.architecture and number of labels."
            )

    def _refuse_random_head(self, spec: ModelSpec, base_model: Any, missing: list[str]) -> None:
        """Refuse a head that neither the checkpoint nor the saved adapter has."""
        body = {id(parameter) for parameter in base_model.base_model.parameters()}
        head = {name for name in missing if id(base_model.get_parameter(name)) not in body}
        head.difference_update(spec.resized_embeddings(base_model))
        for source, key in map(self._sources.__getitem__, lora.used_parameters(self._model)):
            if source is self._base and key in head:
                raise UserError(
                    f"Neither the adapter in {spec.adapter_folder} nor its base has the {key} of this "
                    f"{type(base_model).__name__}, so it would stay random. Merge the adapter with task=checkpoint "
                    "adapter.merge=true, and start from that model."
                )


def initial_weights(spec: ModelSpec, names: Collection[str]) -> dict[str, torch.Tensor]:
    """The named parameters as the model's own initialiser makes them, which is how `from_pretrained` fills a gap.

    They are seeded and drawn in float32, so that every process has the same values in whatever dtype it runs.
    """
    model = spec.meta_model(torch.float32)
    wanted = [group for group in aliases(model).values() if any(name in names for name in group)]
    for module in model.modules():
        module._is_hf_initialized = False
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    for group in wanted:
        assign(model, group, torch.zeros_like(lookup(model, group[0]), device="cpu"))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(spec.seed)
        model.initialize_weights()
    for group in wanted:
        if group[0] in spec.resized_embeddings(model):
            _keep_stored_rows(spec, model, group)
    return {name: lookup(model, name).detach() for group in wanted for name in group}


def _keep_stored_rows(spec: ModelSpec, model: Any, names: list[str]) -> None:
    """Fill resized embeddings as `resize_token_embeddings` does, less its noise: a new token starts at the mean."""
    keys, resized = spec.contents(model).keys, lookup(model, names[0]).detach()
    if key := next((keys[name] for name in names if name in keys), None):
        _, read = open_checkpoint(spec.folder(weights=True), pickles=spec.settings.allow_pickle)
        stored = read(key)[: len(resized)]
        if stored.shape[1:] != resized.shape[1:]:
            raise spec.shape_mismatch(names[0])
        resized[: len(stored)] = stored
        resized[len(stored) :] = stored.mean(0, dtype=torch.float64)


def buffer_aliases(model: nn.Module) -> list[list[str]]:
    """For each buffer of each module, all its names: a module that the model holds twice gives it two."""
    names: dict[tuple[int, str], list[str]] = {}
    for name, _ in model.named_buffers(remove_duplicate=False):
        module, attribute = owner(model, name)
        names.setdefault((id(module), attribute), []).append(name)
    return list(names.values())


def _is_plain(spec: ModelSpec) -> bool:
    """Whether the weights are unquantised or in 4 bits, and all in the usual files."""
    if getattr(spec.config, "quantization_config", None) and not spec.is_4_bit:
        return False
    return not any(getattr(spec.config, key, None) for key in ("transformers_weights", "extra_files"))


def _is_computed(model: Any, name: str) -> bool:
    """Whether the model expects checkpoints to lack the tensor, as they do a table of sinusoids."""
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_missing or ())


def _convert(spec: ModelSpec, names: list[str], dtype: torch.dtype, scratch: Path) -> Path:
    """Have transformers load the whole model, once per machine, for the tensors that it computes or unpickles."""
    path = scratch / f"converted-{zlib.crc32(f'{spec!r} {dtype}'.encode()):x}.safetensors"
    scratch.mkdir(0o700, parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            model, missing = spec.from_pretrained(dtype)
            state = model.state_dict()
            tensors, storages = {}, set()
            for name in (name for name in names if name not in missing):
                if name not in state:
                    raise spec.shape_mismatch(name)
                # safetensors refuses tensors that share memory, as the parts of a split one do.
                storage = state[name].untyped_storage().data_ptr()
                tensors[name] = (state[name].clone() if storage in storages else state[name]).contiguous()
                storages.add(storage)
            partial = path.with_suffix(".partial")
            save_file(tensors, partial)
            partial.replace(path)
    return path


def weights_of(spec: ModelSpec, meta_model: Any, scratch: Path) -> WeightSource:
    """The source of the spec's weights: its checkpoint, or seeded random values."""
    if spec.adapter:
        base = weights_of(spec.base, spec.base.meta_model(meta_model.config.dtype), scratch)
        return AdaptedWeights(spec, meta_model, base)
    if spec.is_4_bit:
        # A weight that is rounded to 16 bits on its way would be quantised to other codes.
        meta_model = spec.meta_model(torch.float32)
    source = PretrainedWeights(spec, meta_model, scratch) if spec.pretrained else RandomWeights(meta_model, spec.seed)
    return FourBitWeights(source, meta_model) if spec.is_4_bit else source
