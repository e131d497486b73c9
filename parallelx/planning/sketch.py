"""A model's sketch: its real modules, sizes and `forward` in float64, with almost no memory for weights."""

import contextlib
import copy
import functools
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch
from torch import nn
from transformers import GenerationMixin

from parallelx.data.batch import Batch, ModelInputs, batch_rows, place
from parallelx.errors import Unsupported, cause_of
from parallelx.models.calls import without_cache
from parallelx.models.kernels import Target, replace_kernels
from parallelx.models.randomness import Randomness, set_training
from parallelx.models.structure import ExpertStack, block_names, is_plain_linear, output_dim
from parallelx.planning.handed_weights import handed_weights
from parallelx.utils.trees import tensors

_RANK = 12
# Planning runs on the job's own inputs, cropped to about this many activations.
_ACTIVATIONS = 2**19
_TARGETS = ("labels", "start_positions", "end_positions")
# Many models compute norms and softmax in float32 whatever their dtype. A wrong split is off by about one.
_TOLERANCE = 1e-4
# Models rule tokens and positions out with -inf, or with the lowest number of a dtype.
_MASKED = 1e30


class LowRank:
    """Stands in for a linear layer's matmul. A split that holds for random factors holds for any weight."""

    def __init__(self, down: torch.Tensor, up: torch.Tensor) -> None:
        self.down, self.up = down, up

    def reduce(self, inputs: torch.Tensor, features: torch.Tensor | None = None) -> torch.Tensor:
        """The first half of the matmul, for inputs that hold only the given features."""
        down = self.down if features is None else self.down[features]
        return inputs.double() @ down / len(self.down) ** 0.5

    def expand(self, reduced: torch.Tensor) -> torch.Tensor:
        return (reduced @ self.up[1:]).add_(self.up[0]).mul_(0.5 / _RANK**0.5)

    def __call__(self, input: torch.Tensor) -> torch.Tensor:
        return self.expand(self.reduce(input)).to(input.dtype)


class Sketch:
    """A cheap copy of a model for the planner to run, with cropped inputs.

    Linear layers become low-rank random matmuls, and other weights are views of a few random values.
    """

    def __init__(self, model: nn.Module, example: ModelInputs, dtype: torch.dtype = torch.float64) -> None:
        self._offsets = random.Random(0)
        self._dtype = dtype
        longest = max(sum(parameter.shape) for parameter in model.parameters())
        self._pool = _pool(1 << (longest * (_RANK + 2)).bit_length())
        stacks = {name: ExpertStack.of(module) for name, module in model.named_modules()}
        self.experts = {name: stack for name, stack in stacks.items() if stack}
        shapes = {id(parameter): parameter.shape for parameter in model.parameters()}
        for name, stack in self.experts.items():
            for key, parameter in model.get_submodule(name).named_parameters(recurse=False):
                shapes[id(parameter)] = stack.narrowed(key, parameter.shape)
        stand_ins = {key: nn.Parameter(self.tensor(shape), requires_grad=False) for key, shape in shapes.items()}
        self.model: Any = _copy_model(model, stand_ins).eval()
        replace_kernels(self.model, Target(dtype=torch.float64))
        self._original = model
        self.blocks = block_names(self.model)
        self.linears: dict[str, LowRank] = {}
        for name, module in self.model.named_modules():
            for key, buffer in module.named_buffers(recurse=False):
                setattr(module, key, buffer.to("cpu", dtype if buffer.is_floating_point() else None))
            if hasattr(getattr(module, "config", None), "_experts_implementation"):
                # Stages send these when they are asked for. Here they would look like values that layers share.
                for flag in ("output_router_logits", "output_hidden_states"):
                    if getattr(module.config, flag, False):
                        setattr(module.config, flag, False)
            if hasattr(type(module), "get_base_layer") and (adapters := module._all_available_adapter_names()):
                # Any of PEFT's adapters may be switched on later, so the plan must hold for them all.
                module._active_adapter, module._disable_adapters = adapters, False
            if is_plain_linear(module):
                dim = output_dim(module) or 0
                outputs, inputs = module.weight.shape[dim], module.weight.shape[1 - dim]
                down, up = self._values(inputs * _RANK), self._values(outputs * (_RANK + 1))
                module.forward = self.linears[name] = LowRank(down.view(inputs, -1), up.view(-1, outputs))
        self.inputs = place(self._crop(example), torch.device("cpu"), dtype)

    @classmethod
    def of(cls, model: nn.Module, example: ModelInputs) -> "Sketch":
        """Build a sketch in the first dtype and mode in which it runs: float64 before float32.

        For training it takes the training path, where BigBird, for one, gives each head its own random blocks; but
        some models train only at lengths that the cropped inputs do not have. A few cannot run in float64.
        """
        trains = model.training or any(name in example for name in _TARGETS)
        for dtype in (torch.float64, torch.float32):
            sketch = cls(model, example, dtype)
            Randomness(sketch.model).switch(on=False)
            for training in dict.fromkeys([trains, False]):
                set_training(sketch.model, training)
                # If none runs, the planner says why.
                with contextlib.suppress(Exception):
                    if not tensors(sketch.run())[0].isnan().any():
                        return sketch
        return sketch

    @property
    def continues_tokens(self) -> bool:
        return isinstance(self.model, GenerationMixin) and "input_ids" in self.inputs

    @functools.cached_property
    def handed_weights(self) -> set[str]:
        """The parameters that the model may hand to a kernel which the sketch does not run."""
        return handed_weights(self._original)

    def tensor(self, shape: torch.Size) -> torch.Tensor:
        """Random values of any shape, as overlapping windows on one short vector."""
        values = self._values(sum(shape) + 1).to(self._dtype)
        if sum(size > 1 for size in shape) <= 1:
            return (1 + 0.2 * values[: shape.numel()]).view(shape)
        return (values / max(shape[1:]) ** 0.5).as_strided(shape, [1] * len(shape))

    def run(self, inputs: ModelInputs | None = None) -> Any:
        given = self.inputs if inputs is None else place(inputs, torch.device("cpu"), self._dtype)
        return repeatably(self.model, given | without_cache(self.model))

    def hooks(
        self, names: Iterable[str], *, before: Callable | None = None, after: Callable | None = None
    ) -> contextlib.ExitStack:
        """Hook the named modules until the returned stack is closed. A hook gets the name, and then torch's values."""
        stack = contextlib.ExitStack()
        for name in names:
            module = self.model.get_submodule(name)
            if before:
                stack.enter_context(module.register_forward_pre_hook(functools.partial(before, name), with_kwargs=True))
            if after:
                stack.enter_context(module.register_forward_hook(functools.partial(after, name), with_kwargs=True))
        return stack

    def _values(self, count: int) -> torch.Tensor:
        start = self._offsets.randrange(len(self._pool) - count)
        return torch.from_numpy(self._pool[start : start + count])

    def _crop(self, example: ModelInputs) -> ModelInputs:
        # Only flash attention reads the bounds of packed documents, and the others find them by their positions.
        names = [name for name in example if name not in _TARGETS and not name.startswith("cu_seq")]
        whole = Batch({name: example[name] for name in names}, self.model.config)
        # Rows with images cannot be shortened, and the first ones may have none.
        is_kept = whole.media_names or whole.indivisible
        batch = dict(whole if is_kept else whole.take(0, min(2, whole.rows)))
        rows = batch_rows(batch)
        if self.model.config.is_encoder_decoder and "decoder_input_ids" not in batch:
            tokens = example.get("labels", example.get("input_ids"))
            if tokens is None:
                tokens = torch.ones(len(next(iter(batch.values()))), 4)
            batch["decoder_input_ids"] = tokens[:rows].long().clamp(min=0)
        if "input_ids" not in batch or is_kept:
            return batch
        width = getattr(self.model.config.get_text_config(), "hidden_size", 1024)
        length = max(8, _ACTIVATIONS // (width * max(1, len(self.blocks))))
        if any((value.ndim > 2 and "mask" in name) or name == "cache_position" for name, value in batch.items()):
            return batch
        batch = {name: value[:, :length] if value.ndim == 2 else value for name, value in batch.items()}
        if batch["input_ids"].shape[1] == 1:
            # With one token, attention would not depend on its queries and keys.
            batch = {name: value.repeat(1, 4) if value.shape[1:] == (1,) else value for name, value in batch.items()}
        if "attention_mask" in batch and batch["attention_mask"].ndim == 2:
            batch["attention_mask"] = batch["attention_mask"].sort(descending=True).values.clone()
            batch["attention_mask"][:, :4] = 1
        return batch


@functools.cache
def _pool(size: int) -> numpy.ndarray:
    return numpy.random.default_rng(0).standard_normal(size)


def repeatably(module: Callable, arguments: dict[str, Any]) -> Any:
    """Call a module with a fixed seed: some draw random numbers even in evaluation."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return module(**arguments)


@contextlib.contextmanager
def unsupported_if_it_fails() -> Iterator[None]:
    """Around a run of the sketch that the planner cannot do without."""
    try:
        yield
    except Exception as error:
        raise Unsupported(f"The model's forward fails on the planner's inputs ({cause_of(error)}).") from error


def close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether the tensors have one shape and agree in relative norm, within the proof's tolerance."""
    if actual.shape != expected.shape:
        return False
    # Masked entries would swamp the norm, so they need only be masked on both sides. A NaN proves nothing, and fails.
    kept = ~(expected.abs() >= _MASKED)
    if not (actual[~kept].abs() >= _MASKED).all():
        return False
    return bool((actual - expected)[kept].norm() <= _TOLERANCE * expected[kept].norm())


def _copy_model(model: nn.Module, replacements: dict[int, Any]) -> Any:
    """A deep copy, with `replacements` in place of the objects that have those ids.

    `deepcopy` leaves functions alone, so one that calls the layer's former `forward` would still run the original.
    """
    copies = dict(replacements)
    copied = copy.deepcopy(model, copies)
    for module in copied.modules():
        if "forward" in vars(module):
            module.forward = _rebound(module.forward, copies)
    return copied


def _rebound(value: Any, copies: dict[int, Any], depth: int = 4) -> Any:
    """`value`, with every part of the model that it refers to exchanged for that part's copy."""
    if id(value) in copies or not depth:
        return copies.get(id(value), value)

    def rebound(inner: Any) -> Any:
        return _rebound(inner, copies, depth - 1)

    if isinstance(value, types.MethodType):
        return types.MethodType(rebound(value.__func__), rebound(value.__self__))
    if not isinstance(value, types.FunctionType) or value.__module__.startswith(("torch.", "transformers.")):
        return value
    names = value.__globals__.keys() & set(value.__code__.co_names)
    used = {name: rebound(value.__globals__[name]) for name in names}
    cells = tuple(types.CellType(rebound(cell.cell_contents)) for cell in value.__closure__ or ())
    defaults = tuple(map(rebound, value.__defaults__ or ()))
    function = types.FunctionType(value.__code__, value.__globals__ | used, value.__name__, defaults, cells)
    function.__kwdefaults__ = {name: rebound(default) for name, default in (value.__kwdefaults__ or {}).items()}
    return function
