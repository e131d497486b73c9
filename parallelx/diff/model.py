"""A model that the user has named: a folder, a hub id or an adapter. Its weights are read one at a time."""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from parallelx.config.schema import AdapterConfig, Config, ModelConfig
from parallelx.diff.rounding import Weight, precision_of
from parallelx.errors import UserError, first_line
from parallelx.models import hub, lora
from parallelx.models.kernels import Target
from parallelx.models.quantised import DequantisedWeights
from parallelx.models.saved_adapter import fitted_to_adapter
from parallelx.models.spec import ModelSpec
from parallelx.models.structure import aliases, ancestors, is_adapter_layer, join, lookup, owner, relative
from parallelx.models.weights import AdaptedWeights, WeightSource, weights_of
from parallelx.utils import gpu
from parallelx.utils.memory import free_bytes
from parallelx.verdict.record.tensor_file import Reader, Readers
from parallelx.verdict.reference.budget import ReferenceBudget
from parallelx.verdict.reference.model import Precision, ReferenceModel
from parallelx.verdict.reference.reference import Reference, wider_than
from parallelx.verdict.reference.size import ReferenceSize

# A model that would need more than this runs one block at a time, even where it would fit.
_MOST_WHOLE_BYTES = 2**32
_MATRICES_FOR_PRECISION = 8


@dataclass
class NamedModel:
    """`label` is what messages call it. Its `weights` are as they are stored, an adapter's beside the base's."""

    label: str
    spec: ModelSpec
    folder: Path
    # An adapter of a kind that only peft's own wrapper runs. It is merged, in memory.
    other_adapter: Path | None = None

    @classmethod
    def open(cls, label: str, name: str, settings: ModelConfig, base: str | None, folder: Path) -> "NamedModel":
        """`name` may end in @revision. `base` takes the place of the one that an adapter names."""
        config = Config(model=_found(name, settings))
        if not hub.is_adapter(config.model):
            return cls(label, _with_weights(ModelSpec(config.model)), folder)
        adapter = hub.adapter_folder(str(config.model.name_or_path), config.model.revision)
        described, stored = lora.described_base(adapter), lora.stored_config(adapter)
        config = config.model_copy(update={"seed": described.get("seed", config.seed)})
        if base or described.get("weights") != "random":
            try:
                own = _found(base or stored.base_model_name_or_path or "", settings)
            except UserError as error:
                raise UserError(f"The base of the adapter {name} is not found. {error} Or give --base.") from error
        if lora.why_not_followed(adapter, stored) or getattr(stored, "target_parameters", None):
            return cls(label, _with_weights(ModelSpec(own)), folder, adapter)
        if base:
            config = config.model_copy(update={"model": own, "adapter": AdapterConfig(name="lora", path=str(adapter))})
        config = lora.as_base_and_adapter(config)
        spec = ModelSpec(config.model, config.seed, adapter=config.adapter)
        return cls(label, fitted_to_adapter(_with_weights(spec)), folder)

    @property
    def has_adapter(self) -> bool:
        return bool(self.spec.adapter or self.other_adapter)

    @property
    def quantisation(self) -> str | None:
        return self.spec.quantisation

    @functools.cached_property
    def base(self) -> "NamedModel":
        """The model without its adapter."""
        return NamedModel(self.label, self.spec.base, self.folder) if self.has_adapter else self

    @functools.cached_property
    def tokenizer(self) -> Any | None:
        return self.spec.tokenizer()

    @functools.cached_property
    def meta(self) -> Any:
        """With its parameters on the meta device, and its stored buffers as its constructor leaves them."""
        return self.spec.meta_model(torch.float32)

    @functools.cached_property
    def weights(self) -> dict[str, Reader]:
        """Each parameter and stored buffer, under each of its names."""
        if self.other_adapter:
            return self._merged_in_memory(self.other_adapter)
        first = {alias: names[0] for names in aliases(self.meta).values() for alias in names}
        names = {name: first.get(name, name) for name in [*self.meta.state_dict(), *first]}
        return {name: functools.partial(self._source.read, own) for name, own in names.items() if own in self._source}

    def is_packed(self, name: str) -> bool:
        """Whether the checkpoint has this weight of the base model in a quantised format."""
        source = self.base._source
        return isinstance(source, DequantisedWeights) and source.is_packed(name)

    @property
    def missing(self) -> list[str]:
        """The parameters that no file has, and that transformers would draw at random."""
        lacking = getattr(self.base._source, "missing", [])
        saved = {lora.base_name(key.removeprefix(lora.PEFT_PREFIX)) for key in self.spec.adapter_weights.shapes}
        return [name for name in lacking if name not in saved and name not in self.spec.resized_embeddings(self.meta)]

    @functools.cached_property
    def merged(self) -> dict[str, Callable[[], Weight]]:
        """The weights under the base model's names, with any adapter merged into them in float32."""
        names = (name for name in self.base.weights if not name.endswith("num_batches_tracked"))
        return {name: functools.partial(self._merged, name) for name in names}

    @functools.cached_property
    def precision(self) -> torch.dtype:
        """The coarsest dtype that the values of its matrices have been rounded to."""
        names = [name for name, each in self.base.meta.named_parameters() if each.ndim > 1]
        matrices = (self.base.weights[name]() for name in names[:: len(names) // _MATRICES_FOR_PRECISION + 1])
        return max((precision_of(each) for each in matrices), key=lambda dtype: torch.finfo(dtype).eps)

    def budget(self, example: Mapping[str, Any], widest: torch.dtype) -> ReferenceBudget:
        """On a GPU if there is one that has room for a block."""
        size = ReferenceSize(self.meta, example, trains=False)
        for device in filter(None, [gpu.gpu_type(), "cpu"]):
            free = {device: free_bytes(device)}
            whole, streamed = (size.budget(device, widest, streamed=each) for each in (False, True))
            # The truth and the noise are held together.
            if 1.5 * whole.needed_bytes <= min(_MOST_WHOLE_BYTES, free[device]):
                return whole
            if streamed.fits(free):
                return streamed
        raise UserError(f"One block of {self.label} and its embeddings do not fit in memory. Use a larger machine.")

    def build(
        self,
        budget: ReferenceBudget,
        precision: Precision | None = None,
        dtype: torch.dtype = torch.float32,
        merged: Readers | None = None,
    ) -> ReferenceModel:
        """The model as its user loads it; or else its base, with these `merged` weights."""
        precision = precision or Precision()
        dtype, spec = precision.dtype or dtype, self.spec if merged is None else self.spec.base
        model = spec.on(Target(budget.device, trains=False)).meta_model(dtype).eval().requires_grad_(False)
        weights = self.weights if merged is None else merged
        if merged is not None or self.other_adapter:
            # An adapter on one of two tied weights parts them.
            for name, parameter in list(model.named_parameters(remove_duplicate=False)):
                setattr(*owner(model, name), nn.Parameter(torch.empty_like(parameter), requires_grad=False))
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            if name in weights:
                setattr(*owner(model, name), weights[name]().to(buffer.dtype, copy=True))
        return ReferenceModel(model, weights, dtype, precision, budget, self.folder, trains=False)

    def reference(self, example: Mapping[str, Any], dtype: torch.dtype, merged: Readers | None = None) -> Reference:
        """The truth and the noise, against which results that were computed in `dtype` are judged."""
        budget = self.budget(example, wider_than(dtype))
        build = functools.partial(self.build, budget, dtype=dtype, merged=merged)
        return Reference(build, dtype, dtype, budget, self.folder, trains=False, keeps_both=True)

    @functools.cached_property
    def _source(self) -> WeightSource:
        if self.spec.adapter:
            return AdaptedWeights(self.spec, self.meta, self.base._source)
        if self.quantisation and self.spec.pretrained:
            return DequantisedWeights(self.spec, self.meta)
        return weights_of(self.spec, self.meta, self.folder)

    def _merged(self, name: str) -> Weight:
        base = self.base.weights[name]()
        if self.other_adapter:
            return Weight(self.weights[name](), base)
        holders = list(ancestors(name))[:0:-1] if self.spec.adapter else []
        path = next((each for each in holders if is_adapter_layer(self.meta.get_submodule(each))), None)
        if path is None:
            return Weight(self.weights[name]())
        layer, dtypes = copy.deepcopy(self.meta.get_submodule(path)), []
        for own, parameter in list(layer.named_parameters(remove_duplicate=False)):
            values = self.weights[join(path, own)]()
            if "lora_" in own:
                dtypes.append(values.dtype)
            setattr(*owner(layer, own), nn.Parameter(values.to(parameter.dtype, copy=True), requires_grad=False))
        if hasattr(layer, "unload_and_optionally_merge_module"):
            layer = layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        else:
            layer.merge()
            layer = layer.get_base_layer()
        values = lookup(layer, relative(name, path)).detach()
        # A layer that was trained whole owes the base nothing.
        return Weight(values, base, dtypes[0]) if dtypes else Weight(values)

    def _merged_in_memory(self, adapter: Path) -> dict[str, Reader]:
        model, _ = self.spec.from_pretrained(torch.float32)
        try:
            adapted = lora.import_peft().PeftModel.from_pretrained(model, adapter, torch_device="cpu")
            return {name: each.detach for name, each in adapted.merge_and_unload().state_dict().items()}
        except (AttributeError, NotImplementedError, ValueError, RuntimeError) as error:
            raise UserError(
                f"peft cannot merge {adapter} into its base ({first_line(error)}), so it has no weights to compare."
            ) from error


def _found(name: str, settings: ModelConfig) -> ModelConfig:
    """The settings for this model, once its config is known to be at hand."""
    folder = hub.as_path(name)
    if name and folder.is_dir():
        if not any((folder / file).exists() for file in ("config.json", hub.ADAPTER_CONFIG)):
            raise UserError(f"{name} has no config.json or {hub.ADAPTER_CONFIG}. Give a folder from save_pretrained.")
        return settings.model_copy(update={"name_or_path": name})
    name, _, revision = name.partition("@")
    settings = settings.model_copy(update={"name_or_path": name, "revision": revision or None})
    if not name or folder.exists() or not hub.may_be_model_id(name):
        raise UserError(f"There is no folder {name}. Give a model's folder or its hub id.")
    try:
        hub.is_adapter(settings)
    except UserError as error:
        why = f"it cannot be downloaded ({first_line(error.__cause__ or error)})"
        raise UserError(f"There is no folder {name}, and {why}. Check the name and your access to it.") from error
    return settings


def _with_weights(spec: ModelSpec) -> ModelSpec:
    if spec.pretrained and hub.as_path(str(spec.settings.name_or_path)).is_dir() and not hub.has_weights(spec.settings):
        raise UserError(
            f"{spec.settings.name_or_path} has no safetensors weights. If it has pickled ones, which can run code, "
            "and you trust them, add model.allow_pickle=true."
        )
    return spec
