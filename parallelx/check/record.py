"""What a rank records of each optimizer step, and the replay reads."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch

from parallelx.check.pickled_optimizer import PickledOptimizer
from parallelx.result import RankUsage
from parallelx.utils.trees import map_leaves
from parallelx.verdict.record.recorder import OutputPath, OutputSample, Recording
from parallelx.verdict.record.step import ParameterState
from parallelx.verdict.record.tensor_file import StoredTensor

WRAPPER_ATTRIBUTES = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
_WRAPPER = re.compile(rf"\b({'|'.join(WRAPPER_ATTRIBUTES)})(\.|$)")


def plain_name(name: str) -> str:
    """A module's or a parameter's name as it is without the wrappers of FSDP, checkpointing and `torch.compile`."""
    return _WRAPPER.sub("", name).rstrip(".")


@dataclass(frozen=True)
class Position:
    """A rank's place in the layout. Ranks with the same `group` make up one data rank, and run the same rows."""

    group: int
    tensor_rank: int = 0
    stage: int = 0


@dataclass
class Setup:
    """How an engine runs a model."""

    engine: str
    position: Position
    # Keys of a Layout, apart from `data`.
    layout: dict[str, int] = field(default_factory=dict)
    # What the sum of the data ranks' gradients is divided by, if that is not their number.
    divisor: float | None = None
    # Whether no engine synchronises the gradients, so that the script must do it.
    is_manual: bool = False
    reduce_dtype: torch.dtype | None = None


@dataclass
class Model:
    """A model that trains. `recipe` is a pickled `Recipe`, from the first rank."""

    name: str
    source: str
    setup: Setup
    recipe: bytes | None
    # Modules on which the script has put a hook or a `forward`, which the plain model lacks.
    altered: list[str]
    # The parameters that transformers takes to be tied to others.
    tied_keys: list[str]
    has_dropout: bool
    has_batch_norm: bool
    recording: Recording


@dataclass
class Recipe:
    """What it takes to build a model anew, unsplit and without weights."""

    kind: Any
    config: Any
    # What its constructor was given beside the config.
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    attributes: dict[str, Any]
    # By module. Scripts often set the config's pad token after the embeddings have taken theirs from it.
    padding_indices: dict[str, int | None]
    # PEFT's configs by their adapters' names, and the class that wraps the model, if one does.
    adapters: dict[str, Any]
    peft_kind: Any


@dataclass
class WatchedCall:
    """One forward with gradients: a micro-batch on one rank."""

    model: int
    stored_inputs: dict[str, Any]
    # Equal for calls with equal inputs. It names the call's modules and routing in the model's `recording`.
    section: str
    is_training: bool
    adapter_state: dict[str, dict[str, Any]]
    autocast: torch.dtype | None = None
    # Each output by its name: where it was sampled, and what it was there.
    samples: dict[str, OutputSample] = field(default_factory=dict)
    outputs: dict[str, StoredTensor] = field(default_factory=dict)
    scalars: dict[OutputPath, torch.Tensor] = field(default_factory=dict)
    # The gradients that reached each output; then the number of the last backward that brought one.
    seeds: dict[OutputPath, list[StoredTensor]] = field(default_factory=dict)
    backward: int | None = None
    # Whether `zero_grad` was called between that backward and the step.
    was_cleared: bool = False
    # An argument that could not be recorded, such as a cache.
    missing: str | None = None

    def inputs(self) -> dict[str, Any]:
        return map_leaves(lambda leaf: leaf() if isinstance(leaf, StoredTensor) else leaf, self.stored_inputs)

    def seed(self, path: OutputPath) -> torch.Tensor:
        first, *others = (read() for read in self.seeds[path])
        return sum(others, first)

    def has_gradient(self) -> bool:
        """Whether any output got a nonzero gradient. A rank's filler rows do not: their loss is multiplied by 0."""
        return any(self.seed(path).any() for path in self.seeds)

    @property
    def loss_path(self) -> OutputPath | None:
        return next((path for path in (("loss",), (0,)) if path in self.scalars), None)


@dataclass
class Clip:
    """One clipping of gradients: by their norm, or, where `norm` is None, of each value."""

    limit: float
    norm: float | None
    norm_type: float = 2.0
    names: list[str] = field(default_factory=list)
    # Whether another backward of the step followed it.
    is_early: bool = False
    # Whether the gradients were recorded before it, as DeepSpeed's are.
    is_pending: bool = False

    @property
    def factor(self) -> float:
        return 1.0 if self.norm is None else min(1.0, self.limit / (self.norm + 1e-6))


@dataclass
class WholeTensor:
    """A whole tensor. Every rank keeps its fingerprint, and the first stores it."""

    fingerprint: numpy.ndarray
    shape: tuple[int, ...]
    dtype: torch.dtype
    stored: StoredTensor | None = None

    def __call__(self) -> torch.Tensor:
        assert self.stored is not None
        return self.stored()

    def equals(self, other: "WholeTensor") -> bool:
        is_alike = (self.shape, self.dtype) == (other.shape, other.dtype)
        return is_alike and self.fingerprint.tobytes() == other.fingerprint.tobytes()


@dataclass
class ParameterUpdate:
    """What an optimizer did to one parameter. The states are None where the engine has none for it alone."""

    # Only the first rank has it. Parameters of one optimizer share it.
    optimizer: PickledOptimizer | None
    settings: dict[str, Any]
    state_before: ParameterState | None
    after: WholeTensor | None = None
    state_after: ParameterState | None = None


@dataclass
class Parameter:
    # For each model that has it, its names there. Tied weights have several.
    aliases: dict[int, list[str]]
    # The dtype in which the forward uses it, which may be narrower than the stored weight's.
    dtype: torch.dtype
    weight: WholeTensor
    trains: bool
    gradient: WholeTensor | None = None
    # A loss scale that is still in the gradient, where the optimizer removes it by itself.
    scale: float = 1.0
    update: ParameterUpdate | None = None


@dataclass
class Step:
    calls: list[WatchedCall] = field(default_factory=list)
    clips: list[Clip] = field(default_factory=list)
    parameters: dict[str, Parameter] = field(default_factory=dict)
    buffers: dict[int, dict[str, WholeTensor]] = field(default_factory=dict)
    models: dict[int, Model] = field(default_factory=dict)
    # What the gradients at the outputs are to be divided by: a float16 loss scale, mostly.
    loss_scale: float = 1.0
    # For each model, the parameters that the loss reaches other than through its outputs.
    read_directly: dict[int, set[str]] = field(default_factory=dict)
    # The classes of models that ran and do not train; and how many steps before this one overflowed.
    untrained: set[str] = field(default_factory=set)
    skipped: int = 0
    is_finite: bool = True
    uses_tf32: bool = False
    usage: RankUsage | None = None
