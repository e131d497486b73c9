"""Linear layers whose frozen weights are held in bitsandbytes' 4 bits, as in QLoRA (arxiv.org/abs/2305.14314).

The model keeps its own layers. Such a weight is a `Deferred` tensor of the usual shape and dtype, which is dequantised
for each matmul, forward and backward. So plans, checkpoints and the verdict see an ordinary frozen weight.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from parallelx.config.layout import Layout
from parallelx.errors import Unsupported, import_extra
from parallelx.models.deferred import Deferred
from parallelx.models.stored import StoredWeights
from parallelx.models.structure import ancestors, block_names

FOUR_BIT_TYPES = ("nf4", "fp4")
# Half a byte, and a float32 scale for each 64 values.
_BYTES_PER_VALUE = 0.5 + 4 / 64
# Beside an adapter's base config: the arguments of the `BitsAndBytesConfig` that its base was loaded with.
SETTINGS_FILE = "quantization_config.json"


def import_bitsandbytes() -> Any:
    return import_extra("bitsandbytes", "quantization", "A model in 4 or 8 bits")


def stored_settings(config: Any) -> dict[str, Any]:
    """How the checkpoint with this config is quantised. Empty if it is not."""
    settings: Any = getattr(config, "quantization_config", None) or {}
    return settings if isinstance(settings, dict) else settings.to_dict()


def quantisation_of(config: Any) -> str | None:
    """Such as "nf4", "int8" or "gptq". None if the checkpoint is not quantised."""
    settings = stored_settings(config)
    if settings.get("load_in_4bit"):
        return settings.get("bnb_4bit_quant_type", "fp4")
    return "int8" if settings.get("load_in_8bit") else settings.get("quant_method")


def nf4_settings(model: Any) -> dict[str, Any]:
    """The `BitsAndBytesConfig` of `model.quantization=nf4`, for a model without an adapter.

    Layers outside the blocks are left out, since heads train whole. The scales are not quantised a second time: that
    takes their mean, whose last bits vary with the number of threads, and so would the weights.
    """
    blocks = set(block_names(model))
    outside = [name for name in _linear_layers(model) if blocks.isdisjoint(ancestors(name))]
    skipped = HfQuantizer.get_modules_to_not_convert(model, outside, add_default_skips=True)
    return {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "llm_int8_skip_modules": sorted(skipped)}


def mark_layers(model: Any, settings: dict[str, Any]) -> None:
    """Mark the layers that transformers would hold in 4 bits under these settings."""
    skipped = HfQuantizer.get_modules_to_not_convert(
        model, settings.get("llm_int8_skip_modules"), model._keep_in_fp32_modules
    )
    for name, layer in _linear_layers(model).items():
        if should_convert_module(name, skipped):
            vars(layer)["is_4_bit"] = True


def four_bit_weights(model: nn.Module) -> set[str]:
    """The names of the marked layers' weights."""
    return {f"{name}.weight" for name, layer in model.named_modules() if vars(layer).get("is_4_bit")}


def bytes_per_value(meta_model: nn.Module) -> dict[str, float]:
    """What a rank takes for each value of each parameter."""
    packed = four_bit_weights(meta_model)
    return {name: _BYTES_PER_VALUE if name in packed else each.itemsize for name, each in meta_model.named_parameters()}


def model_bytes(meta_model: nn.Module) -> int:
    sizes = bytes_per_value(meta_model)
    return round(sum(each.numel() * sizes[name] for name, each in meta_model.named_parameters()))


def refuse_sharding(model: nn.Module, layout: Layout) -> None:
    """Refuse a layout that would cut a 4-bit weight, whose scales each span 64 values of the whole matrix."""
    if (layout.tensor > 1 or layout.shards_weights) and four_bit_weights(model):
        ranks = layout.world_size
        raise Unsupported(
            f"{layout.name} cuts matrices, and 4-bit ones must stay whole; choose parallel.data={ranks}, or "
            f"parallel.pipeline={ranks} to divide the weights, with parallel.tensor=1 and parallel.zero at most 1."
        )


@dataclass(eq=False)
class PackedWeight:
    """A matrix as bitsandbytes holds it: two values in a byte, and the `QuantState` with their scales."""

    codes: torch.Tensor
    state: Any
    # bitsandbytes has a row for each output, and Conv1D a column.
    is_transposed: bool
    # That of the dequantised values.
    dtype: torch.dtype = torch.float32

    @classmethod
    def quantise(cls, weight: torch.Tensor, *, is_transposed: bool) -> "PackedWeight":
        """Quantise on the CPU and from float32, so that every device and dtype gets the same codes."""
        rows = (weight.T if is_transposed else weight).to("cpu", torch.float32).contiguous()
        codes, state = import_bitsandbytes().functional.quantize_4bit(rows, quant_type="nf4", compress_statistics=False)
        return cls(codes, state, is_transposed)

    @classmethod
    def read(cls, stored: StoredWeights, key: str, *, is_transposed: bool) -> "PackedWeight":
        parts = {name: stored.read(name).clone() for name in stored.places if name.startswith(f"{key}.")}
        state = import_bitsandbytes().functional.QuantState.from_dict(parts, torch.device("cpu"))
        return cls(stored.read(key).clone(), state, is_transposed)

    def __call__(self) -> torch.Tensor:
        weight = dequantise(self.codes, self.state, torch.float32).to(self.dtype)
        return weight.T if self.is_transposed else weight

    def as_tensor(self, dtype: torch.dtype, device: torch.device) -> Deferred:
        """Move it to `device`, and return the tensor that stands for its values in `dtype`."""
        self.codes, self.dtype = self.codes.to(device), dtype
        self.state.to(device)
        like = torch.empty(self.state.shape, dtype=dtype, device="meta")
        return Deferred(like.T if self.is_transposed else like, self, device=device)

    @property
    def shape(self) -> torch.Size:
        return self.state.shape[::-1] if self.is_transposed else self.state.shape

    @property
    def nbytes(self) -> int:
        nested = self.state.state2.absmax.nbytes if self.state.nested else 0
        return self.codes.nbytes + self.state.absmax.nbytes + nested


def dequantise(codes: torch.Tensor, state: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The values in `dtype`, or else in the one that they were quantised from."""
    state = copy.copy(state)
    state.dtype = dtype or state.dtype
    return import_bitsandbytes().functional.dequantize_4bit(codes, state)


def packed_form(tensor: torch.Tensor) -> PackedWeight | None:
    """What a rank holds in place of the tensor's values, if it does."""
    if isinstance(tensor, Deferred) and tensor.origin.kept is None and isinstance(tensor.origin.compute, PackedWeight):
        return tensor.origin.compute
    return None


def held_bytes(tensor: torch.Tensor) -> int:
    return (packed_form(tensor) or tensor).nbytes


def _linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: each for name, each in model.named_modules() if type(each) is nn.Linear or isinstance(each, Conv1D)}
