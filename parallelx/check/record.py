"""What the ranks record of each optimizer step, and the replay reads."""

import functools
import pickle
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy
import torch

from parallelx.check.folder import RecordFolder
from parallelx.check.pickled_optimizer import PickledOptimizer
from parallelx.result import RankUsage
from parallelx.utils.trees import map_leaves
from parallelx.verdict.record.micro_batches import MicroBatchTrace, Reader, join_recordings
from parallelx.verdict.record.recorder import OutputPath, OutputSample, Recording
from parallelx.verdict.record.step import ParameterState
from parallelx.verdict.record.tensor_file import StoredTensor

WRAPPER_ATTRIBUTES = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
_WRAPPER = re.compile(rf"\b({'|'.join(WRAPPER_ATTRIBUTES)})(\.|$)")


def plain_name(name: str) -> str:
    """A module's or a parameter's name as it is without the wrappers of FSDP, checkpointing and `torch.compile`."""
    return _WRAPPER.sub("", name).rstrip(".")


@dataclass
class Setup:
    """How an engine runs a model."""

    engine: str
    # Keys of a Layout, apart from `data`.
    layout: dict[str, int]
    # Ranks with the same group make up one data rank, and run the same rows. None for a rank that is one by itself.
    group: int | None = None
    tensor_rank: int = 0
    stage: int = 0
    # What the sum of the data ranks' gradients is divided by, if that is not their number.
    divisor: float | None = None
    # Whether no engine synchronises the gradients, so that the script must do it.
    is_manual: bool = False
    reduce_dtype: torch.dtype | None = None


@dataclass
class Model:
    """A model that trains. `recipe`, from the first rank, is a pickled function that builds it anew, unsplit."""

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
    """One step on one rank."""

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
    gpu_uuid: str | None = None
    usage: RankUsage | None = None

    def gradient(self, name: str, *, clipped: bool) -> torch.Tensor:
        """A parameter's recorded gradient without the loss scale, either after or before any clipping by norm."""
        parameter = self.parameters[name]
        assert parameter.gradient is not None
        factor = 1 / parameter.scale
        for clip in (each for each in self.clips if name in each.names and not each.is_early):
            if clip.is_pending == clipped and clip.factor > 0:
                factor *= clip.factor if clipped else 1 / clip.factor
        values = parameter.gradient()
        return values if factor == 1 else values.to(torch.promote_types(values.dtype, torch.float32)).mul_(factor)

    def gradients(self, names: Mapping[str, str], *, clipped: bool) -> dict[str, Reader]:
        """A reader of each recorded gradient. `names` maps the model's name for a parameter to the step's."""
        read = functools.partial(self.gradient, clipped=clipped)
        return {own: functools.partial(read, name) for own, name in names.items() if self.parameters[name].gradient}


@dataclass(eq=False)
class RecordedMicroBatch:
    """One call of a model by one data rank, which may be several tensor and pipeline ranks."""

    call: WatchedCall
    data_rank: int
    # Its place among that data rank's calls of the model.
    number: int
    # The modules' outputs and the routing, as far as they were recorded.
    trace: MicroBatchTrace | None


@dataclass
class RecordedStep:
    """One step on all ranks."""

    number: int
    ranks: list[Step]

    @classmethod
    def load(cls, folder: RecordFolder, number: int, world_size: int) -> "RecordedStep":
        loaded = [pickle.loads(folder.step_file(rank, number).read_bytes()) for rank in range(world_size)]
        # The script's own classes are found where it found them.
        sys.path += [entry for entry in loaded[0][0] if entry not in sys.path]
        return cls(number, [step for _, step in loaded])

    @property
    def first(self) -> Step:
        """Rank 0's record, the only one that stores the weights and gradients."""
        return self.ranks[0]

    @property
    def updates(self) -> dict[str, ParameterUpdate]:
        return {name: each.update for name, each in self.first.parameters.items() if each.update}

    def parameters_of(self, model: int) -> dict[str, Parameter]:
        """One model's parameters, under every name that it has for them."""
        return {alias: each for each in self.first.parameters.values() for alias in each.aliases.get(model, [])}

    def updated_names(self, model: int) -> dict[str, str]:
        """From the model's name for each of its parameters that an optimizer updated, to the step's name for it."""
        parameters = self.first.parameters.items()
        return {each.aliases[model][0]: name for name, each in parameters if model in each.aliases and each.update}

    def groups(self, model: int) -> list[list[int]]:
        """For each data rank, the ranks that it consists of."""
        members: dict[int, list[int]] = {}
        for rank, step in enumerate(self.ranks):
            group = step.models[model].setup.group
            members.setdefault(rank if group is None else group, []).append(rank)
        return list(members.values())

    def calls_of(self, rank: int, model: int) -> list[WatchedCall]:
        return [call for call in self.ranks[rank].calls if call.model == model]

    def micro_batches(self, model: int) -> list[RecordedMicroBatch]:
        found = []
        for data_rank, group in enumerate(self.groups(model)):
            traces = join_recordings([self.ranks[rank].models[model].recording for rank in group])
            # Of a pipeline's stages, only the last has the model's outputs.
            ended = ([call for call in self.calls_of(rank, model) if call.outputs or call.scalars] for rank in group)
            for number, call in enumerate(next(filter(None, ended), [])):
                trace = next(iter(traces.get(call.section, [])), None)
                found.append(RecordedMicroBatch(call, data_rank, number, trace))
                if trace:
                    # A later call on the same inputs chooses the same experts, but has a backward of its own.
                    traces[call.section] = [replace(trace, modules={})]
        return found

    @functools.cached_property
    def rounding(self) -> torch.dtype:
        """The dtype whose rounding the limits allow for. TF32 has the digits of float16."""
        return torch.float16 if self.first.uses_tf32 and self.dtype == torch.float32 else self.dtype

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """The narrowest dtype that the script asks for, in the forward or in summing gradients."""
        calls = (call for step in self.ranks for call in step.calls if call.model in step.models)
        dtypes = [
            *(each.dtype for each in self.first.parameters.values() if each.aliases),
            *(call.autocast for call in calls),
            *(model.setup.reduce_dtype for model in self.first.models.values()),
        ]
        return max((each for each in dtypes if each and each.is_floating_point), key=lambda each: torch.finfo(each).eps)
