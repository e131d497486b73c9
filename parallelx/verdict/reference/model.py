"""The plain model at one precision: unsplit, with torch's own kernels and its randomness off."""

import collections
import contextlib
import copy
import dataclasses
import functools
import zlib
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from parallelx.models.calls import without_cache
from parallelx.models.kernels import Target, replace_kernels
from parallelx.models.randomness import Randomness, set_training
from parallelx.models.structure import aliases, assign, is_causal, owner, set_adapter_state
from parallelx.utils.trees import map_tensors, tensors
from parallelx.verdict.record.tensor_file import Reader, Readers, Tensors
from parallelx.verdict.reference.budget import ReferenceBudget
from parallelx.verdict.reference.row_parts import RowParts
from parallelx.verdict.reference.spool import Spool
from parallelx.verdict.reference.streaming import Streamer


@dataclass(frozen=True)
class Mode:
    """How the ranks' model was set when it was called."""

    training: bool = False
    autocast: torch.dtype | None = None
    # What `adapter_state` returned: which PEFT adapters were on, and how strongly.
    adapters: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Precision:
    """How one run of the plain model rounds. By default, as the ranks do."""

    # The dtype of all weights and matmuls. None stands for the ranks' own dtypes and autocast.
    dtype: torch.dtype | None = None
    # Each weight is nudged by this fraction of itself, to show what rounding does where no wider dtype can.
    jitter: float = 0.0
    # The truth, against which the others are measured, computes its cross-entropy exactly.
    is_truth: bool = False

    def dtype_for(self, own: torch.dtype) -> torch.dtype:
        """The dtype of a tensor that the ranks have in `own`."""
        if self.dtype is None or not own.is_floating_point:
            return own
        return torch.promote_types(own, self.dtype) if self.is_truth else self.dtype


class ReferenceModel:
    """Takes over `model`, whose real-valued inputs are to be in `dtype`.

    Given `weights`, the model's parameters are on the meta device, and are read from those: all at once, or under a
    streamed budget one block at a time, with `folder` for what finds no room in memory.
    """

    # The inner modules that `call` runs by themselves.
    entries: Container[str] = ()

    def __init__(
        self,
        model: Any,
        weights: Readers | None,
        dtype: torch.dtype,
        precision: Precision,
        budget: ReferenceBudget,
        folder: Path,
        *,
        trains: bool = True,
    ) -> None:
        self.model, self.precision, self.mode = model, precision, Mode()
        self.device = torch.empty(0, device=budget.device).device
        self.parts = RowParts(budget.rows_at_once, is_causal(model))
        # The special kernels that could not run here.
        self.replaced_kernels: list[str] = []
        self._dtype, self._trains = dtype, trains
        self._target: Target | None = None
        self._first_readers = weights
        self._readers = dict(weights or {})
        self._defaults = without_cache(model)
        self._streamer: Streamer | None = None
        self.spool = Spool(budget, folder)
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            setattr(*owner(model, name), buffer.to(self.device))
        if budget.is_streamed:
            self._streamer = Streamer(model, self._read, self.device, self.spool)
        elif weights is not None:
            for name, names in aliases(model).items():
                assign(model, names, self._read(name).to(self.device, copy=True))
        else:
            for name, parameter in model.to(self.device).named_parameters():
                parameter.data = nudged(name, parameter.data, precision.jitter)
        self._randomness = Randomness(model)
        self._randomness.switch(on=False)

    def set_mode(self, mode: Mode) -> None:
        self.mode = mode
        set_adapter_state(self.model, copy.deepcopy(mode.adapters))
        set_training(self.model, mode.training)

    def set_training(self, training: bool) -> None:
        self.set_mode(dataclasses.replace(self.mode, training=training))

    def call(self, inputs: Mapping[str, Any]) -> Any:
        """The model's output, with gradients if they are enabled."""
        with self.running():
            return self.model(**self._defaults | self.own_copy(inputs))

    def loss(self, batch: dict[str, Any]) -> torch.Tensor:
        return self.call(batch)["loss"]

    def results(self, batch: dict[str, Any]) -> list[torch.Tensor]:
        """All that the model computes from a batch."""
        return [value for rows in self.parts.of(batch) for value in tensors(self.call(rows))]

    def own_copy(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs on this model's device and in its dtype. They are copies, since a model may write into them."""

        def copied(value: torch.Tensor) -> torch.Tensor:
            return value.to(self.device, self._dtype if value.is_floating_point() else None, copy=True)

        return map_tensors(copied, dict(inputs))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """The context of any forward of `model`, and of a loss on its output."""
        autocast = None if self.precision.dtype else self.mode.autocast
        if (target := Target(self.device.type, autocast or self._dtype, self._trains)) != self._target:
            self.replaced_kernels += replace_kernels(self.model, target)
            self._target = target
        with (
            # Autocast's cache would keep a 16-bit copy of every streamed weight.
            torch.autocast(self.device.type, autocast, autocast is not None, cache_enabled=not self._streamer),
            exact_cross_entropy() if self.precision.is_truth else contextlib.nullcontext(),
            self._streamer.running() if self._streamer else contextlib.nullcontext(),
        ):
            yield

    def load(self, weights: Readers) -> None:
        """Take these values. A weight that is missing or misshapen is skipped; the `weights` check names it."""
        if self._streamer:
            self._readers |= weights
            self._streamer.reload()
            return
        for name, parameter in self.model.named_parameters():
            if name in weights and (values := weights[name]()).shape == parameter.shape:
                parameter.data.copy_(nudged(name, values.to(parameter.dtype), self.precision.jitter))

    def first_weights(self, dtype: torch.dtype, but: Container[str] = ()) -> dict[str, Reader]:
        """The parameters that the model was built with. Ask before `load`, which does not change what these give."""
        parameters = ((name, weight) for name, weight in self.model.named_parameters() if name not in but)
        if (readers := self._first_readers) is None:
            return {name: weight.detach().to("cpu", dtype, copy=True).detach for name, weight in parameters}
        return {name: functools.partial(_rounded, readers[name], weight.dtype, dtype) for name, weight in parameters}

    def frozen_weight(self, name: str) -> torch.Tensor:
        """A parameter that `load` has left alone. It is no copy."""
        return self._read(name) if self._streamer else self.model.get_parameter(name).detach()

    def take_gradients(self, scale: float) -> Tensors:
        """The parameters' gradients over `scale`. The model is left without any."""
        if self._streamer:
            return self._streamer.take_gradients(scale)
        gradients = {
            name: parameter.grad.to_dense() if scale == 1 else parameter.grad.to_dense().div_(scale)
            for name, parameter in self.model.named_parameters()
            if parameter.grad is not None
        }
        self.model.zero_grad()
        return gradients

    def _read(self, name: str) -> torch.Tensor:
        """A weight is widened only once it is on the device, since fewer bytes travel faster."""
        weight = self._readers[name]().to(self.device).to(self.model.get_parameter(name).dtype)
        return nudged(name, weight, self.precision.jitter)


def weightless_copy(meta: Any, buffers: Readers, precision: Precision) -> Any:
    """A copy of a model whose parameters are on the meta device, with the ranks' `buffers`, in `precision`."""
    return in_precision(copy.deepcopy(meta), buffers, precision)


def in_precision(model: Any, buffers: Readers, precision: Precision) -> Any:
    for parameter in model.parameters():
        parameter.data = parameter.data.to(precision.dtype_for(parameter.dtype))
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        values = buffers[name]() if name in buffers else buffer
        setattr(*owner(model, name), values.to(precision.dtype_for(values.dtype)))
    return model


def main_dtype(model: Any) -> torch.dtype:
    """The dtype of most of the model's weights."""
    sizes: collections.Counter[torch.dtype] = collections.Counter()
    for parameter in model.parameters():
        if parameter.is_floating_point():
            sizes[parameter.dtype] += parameter.numel()
    return sizes.most_common(1)[0][0]


def nudged(seed: str, weight: torch.Tensor, size: float, one_in: int = 3) -> torch.Tensor:
    """The weight with one value in `one_in` moved up by `size` times itself, and as many moved down."""
    if not size or not weight.is_floating_point():
        return weight
    generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
    draws = torch.randint(one_in, weight.shape, generator=generator, dtype=torch.uint8)
    return weight.addcmul(weight, ((draws == 0).char() - (draws == 1).char()).to(weight), value=size)


def exact_cross_entropy() -> contextlib.AbstractContextManager:
    """While the block runs, `cross_entropy` in float32 sums pairwise, as `torch.sum` does.

    transformers computes its loss in float32 whatever the model's dtype. There torch's `log_softmax` adds one term
    after another, and loses the many that are tiny beside a confident prediction: up to 1e-4 of the gradient. If the
    truth shared that error with the plain model, it would not count as noise, and a more exact loss would fail.
    """
    own = torch.nn.functional.cross_entropy
    if getattr(own, "__globals__", None) is not vars(torch.nn.functional):
        # The user's function is a part of the model.
        return contextlib.nullcontext()
    return mock.patch.object(torch.nn.functional, "cross_entropy", functools.partial(_summed_pairwise, own))


def _summed_pairwise(own: Any, input: torch.Tensor, target: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    is_plain = input.dtype == torch.float32 and input.ndim > 1 and not target.is_floating_point()
    if not is_plain or args or options.get("label_smoothing"):
        return own(input, target, *args, **options)
    options.pop("label_smoothing", None)
    shifted = input - input.detach().amax(1, keepdim=True)
    return torch.nn.functional.nll_loss(shifted - shifted.exp().sum(1, keepdim=True).log(), target, **options)


def _rounded(read: Reader, own: torch.dtype, dtype: torch.dtype) -> torch.Tensor:
    return read().to(own).to(dtype)
