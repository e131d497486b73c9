"""The reference: the script's model class, built anew from its config, with the weights that the ranks had."""

import contextlib
import copy
import dataclasses
import functools
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from parallelx.check.record import Call, Model, Parameter, Recipe, Value
from parallelx.data.batch import IGNORED_LABEL, Batch
from parallelx.errors import Unsupported, first_line
from parallelx.measure.memory import free_bytes
from parallelx.models.kernels import Target, replace_kernels
from parallelx.models.meta import build_meta_model
from parallelx.models.randomness import Randomness, set_training
from parallelx.models.structure import aliases, ancestors, assign, block_names, lookup, owner, set_adapter_state
from parallelx.planning.sketch import without_cache
from parallelx.verify.models import placed, take_gradients
from parallelx.verify.pieces import Reader
from parallelx.verify.row_parts import RowParts
from parallelx.verify.streaming import Streamer

# Two models, one of them wider, with their gradients; and as much again for activations.
_BYTES_A_PARAMETER = 48
# TRL's forward takes these, and then returns the labels' log-probabilities in place of the logits.
_FUSED_HEAD = ("fused_lm_head", "router_aux_loss_coef")


def meta_model(model: Model, seed: int = 0) -> Any:
    """The model as its class builds it, without weights."""
    assert model.recipe is not None
    try:
        recipe: Recipe = pickle.loads(model.recipe)
        built = build_meta_model(functools.partial(_construct, recipe), torch.float32, seed)
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise Unsupported(f"No plain {model.name} can be built from the script's config ({cause}).") from error
    Randomness(built).switch(on=False)
    return built


def _construct(recipe: Recipe) -> Any:
    model = recipe.kind(recipe.config, *recipe.arguments, **recipe.keywords)
    vars(model).update({name: each for name, each in recipe.attributes.items() if name != "training"})
    for name, config in recipe.adapters.items():
        import peft

        if isinstance(getattr(config, "init_lora_weights", None), str):
            # Such an initialisation reads weights. Its outcome is in those that were recorded.
            config.init_lora_weights = True
        if recipe.peft_kind is None:
            peft.inject_adapter_in_model(config, model, name)
        elif isinstance(model, recipe.peft_kind):
            model.add_adapter(name, config)
        else:
            model = recipe.peft_kind(model, config, name)
    for name, module in model.named_modules():
        if name in recipe.padding_indices:
            module.padding_idx = recipe.padding_indices[name]
    return model


def check_structure(meta: nn.Module, model: Model, parameters: Mapping[str, Parameter], index: int) -> None:
    """Refuse a model that is not the one that its config describes. A head may have been given another size."""
    own = {alias: each for each in parameters.values() for alias in each.aliases[index]}
    plain, blocks = dict(meta.named_parameters(remove_duplicate=False)), set(block_names(meta))
    if odd := sorted(own.keys() ^ plain.keys()):
        side = "lacks" if odd[0] in plain else "has the added"
        raise Unsupported(
            f"The script's {model.name} {side} parameter {odd[0]}, so no plain model can be built from its config. "
            "Layers that are added, swapped or removed, as in another engine's pipeline, cannot be watched."
        )
    for name, each in own.items():
        if each.weight.shape != plain[name].shape and not blocks.isdisjoint(ancestors(name)):
            raise Unsupported(
                f"{name} has the shape {each.weight.shape}, and by the config {tuple(plain[name].shape)}. Weights "
                "that are cut by hand, or packed, cannot be watched."
            )


def untied(meta: nn.Module, model: Model, parameters: Mapping[str, Parameter], index: int) -> list[str] | None:
    """Names that the config ties, and that are separate parameters of one shape.

    transformers itself leaves apart those that a checkpoint has with different values.
    """
    own = {alias: each for each in parameters.values() for alias in each.aliases[index]}
    for first, *others in aliases(meta).values():
        for other in (name for name in others if own[name] is not own[first]):
            if own[first].trains and own[other].trains and own[other].weight.shape == own[first].weight.shape:
                is_listed = any(name.endswith(tuple(model.tied_keys)) for name in (first, other))
                if is_listed or own[other].weight.equals(own[first].weight):
                    return [first, other]
    return None


def take_shapes(meta: nn.Module, parameters: Mapping[str, Parameter], index: int) -> None:
    """Give `meta` the script's shapes and ties."""
    for each in parameters.values():
        assign(meta, each.aliases[index], torch.empty(each.weight.shape, device="meta"))


def changed_buffer(meta: nn.Module, model: Model, buffers: Mapping[str, Value]) -> tuple[str, bool] | None:
    """A buffer that is computed from the config, such as the rotary frequencies, and has other values on the ranks.

    Also returns whether those are so far off that they look like uninitialised memory.
    """
    stored = meta.state_dict(keep_vars=True)
    for name, expected in meta.named_buffers():
        if name not in stored and name in buffers and buffers[name].shape == expected.shape:
            found = buffers[name]().double()
            is_same = torch.allclose(found, expected.double(), 2**-7, 2**-24, equal_nan=True)
            if not is_same and lookup(meta_model(model, seed=1), name).equal(expected):
                ratios = (found / expected)[expected != 0]
                return name, not ((ratios > 1e-3) & (ratios < 1e3)).all()
    return None


@dataclasses.dataclass
class PlainModel:
    """The plain model with one step's recorded weights.

    In the dtype `wider` it gives the truth. If that is None it has the ranks' dtypes and autocast, and gives the noise.
    """

    meta: Any
    index: int
    parameters: Mapping[str, Parameter]
    buffers: Mapping[str, Value]
    wider: torch.dtype | None
    device: torch.device
    folder: Path
    parts: RowParts = dataclasses.field(default_factory=RowParts)

    def __post_init__(self) -> None:
        self.model, self._autocast = copy.deepcopy(self.meta), None
        self._readers: dict[str, Reader] = {name: each.weight for name, each in self.parameters.items()}
        for each in self.parameters.values():
            names = each.aliases[self.index]
            self.model.get_parameter(names[0]).requires_grad_(each.trains)
            assign(self.model, names, torch.empty(each.weight.shape, dtype=self._widened(each.dtype), device="meta"))
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            values = self.buffers[name]() if name in self.buffers else buffer
            setattr(*owner(self.model, name), values.to(self.device, self._widened(values.dtype)))
        dtypes = [each.dtype for each in self.model.parameters() if each.is_floating_point()]
        self._dtype = max(set(dtypes), key=dtypes.count)
        self._streamer = None
        if _BYTES_A_PARAMETER * sum(each.numel() for each in self.model.parameters()) > free_bytes(self.device.type):
            self._streamer = Streamer(self.model, self._read, self.device, self.folder)
        else:
            for name, names in aliases(self.model).items():
                assign(self.model, names, self._read(name).to(self.device, self.model.get_parameter(name).dtype))

    def follow(self, call: Call) -> None:
        """Take the mode, the adapters and the autocast that the ranks had in this call."""
        self._autocast = None if self.wider else call.autocast  # type: ignore[assignment]
        replace_kernels(self.model, Target(self.device.type, self._autocast or self._dtype))
        set_adapter_state(self.model, call.adapter_state)
        self.set_training(call.is_training)

    def set_training(self, training: bool) -> None:
        set_training(self.model, training)

    def load(self, weights: Mapping[str, Reader]) -> None:
        self._readers = dict(weights)
        if self._streamer:
            return self._streamer.read_from(self._read)
        for name, parameter in self.model.named_parameters():
            parameter.data.copy_(self._read(name))

    def first_weights(self, dtype: torch.dtype) -> dict[str, Reader]:
        return {name: functools.partial(_rounded, each, dtype) for name, each in self.parameters.items()}

    def take_gradients(self, scale: float) -> Mapping[str, torch.Tensor]:
        return self._streamer.take_gradients(scale) if self._streamer else take_gradients(self.model, scale)

    def call(self, inputs: dict[str, Any]) -> Any:
        given = placed(model_inputs(inputs), self.device, self._dtype) | without_cache(self.model)
        with self._running():
            output = self.model(**given)
        if not inputs.get("fused_lm_head"):
            return output
        log_probs = _log_probs(output["logits"], given)
        if output.get("aux_loss") is not None:
            return {**output, "log_probs": log_probs}
        count = inputs.get("num_items_in_batch") or max(1, Batch(inputs).count("shifted labels"))
        return {"loss": -log_probs.sum() / float(count), "log_probs": log_probs}

    def loss(self, batch: dict[str, Any]) -> torch.Tensor:
        return self.call(batch)["loss"]

    def _read(self, name: str) -> torch.Tensor:
        return self._readers[name]()

    def _widened(self, dtype: torch.dtype) -> torch.dtype:
        return self.wider if self.wider and dtype.is_floating_point else dtype

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with (
            torch.autocast(self.device.type, self._autocast, self._autocast is not None, cache_enabled=False),
            self._streamer.running() if self._streamer else contextlib.nullcontext(),
        ):
            yield


def model_inputs(inputs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in _FUSED_HEAD}


def shifted_labels(inputs: Mapping[str, Any]) -> torch.Tensor:
    """The label that each position of a causal model predicts."""
    return inputs["labels"][:, 1:] if inputs.get("shift_labels") is None else inputs["shift_labels"]


def _log_probs(logits: torch.Tensor, inputs: dict[str, Any]) -> torch.Tensor:
    """Each label's log-probability, or 0. Like TRL it subtracts the log-sum-exp, which rounds more than a softmax."""
    labels = shifted_labels(inputs)
    wide = logits[:, : labels.shape[1]].to(torch.promote_types(logits.dtype, torch.float32))
    own = wide.gather(-1, labels.clamp(min=0)[..., None])[..., 0] - wide.logsumexp(-1)
    return own.masked_fill(labels == IGNORED_LABEL, 0)


def _rounded(parameter: Parameter, dtype: torch.dtype) -> torch.Tensor:
    return parameter.weight().to(parameter.dtype).to(dtype)
