"""What the ranks record of each optimizer step, and the replay reads."""

import collections
import functools
import pickle
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from parallelx.check.draws import Draws
from parallelx.check.folder import RecordFolder
from parallelx.check.loss_terms import Term
from parallelx.check.pickled_module import WRAPPER_ATTRIBUTES, PickledModule, State
from parallelx.check.pickled_optimizer import PickledOptimizer
from parallelx.check.pickling import unpickled
from parallelx.check.values import tensors_in
from parallelx.result import RankUsage
from parallelx.verdict.record.micro_batches import MicroBatchTrace, Reader, join_recordings
from parallelx.verdict.record.recorder import OutputSample, Recording
from parallelx.verdict.record.step import ParameterState
from parallelx.verdict.record.tensor_file import Fingerprint, StoredTensor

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
    # What a communication hook rounds the gradients to; and the name of one that approximates them by design.
    hook_dtype: torch.dtype | None = None
    lossy_hook: str | None = None


@dataclass
class Model:
    """A module that trains, with all that it holds. Only the first rank has `module`."""

    name: str
    source: str
    setup: Setup
    module: PickledModule | None
    # Two parameters that were one before the model was moved or sharded.
    untied: tuple[str, str] | None
    # By which TRL's fused head divides the logits.
    temperature: float
    is_encoder_decoder: bool
    is_compiled: bool
    # By module, what would be on if the script were not watched: rates of dropout, and batch norms.
    dropout: dict[str, float]
    batch_norms: dict[str, str]
    recording: Recording


@dataclass
class Arguments:
    """A call's arguments by name, pickled, with their tensors apart."""

    contents: bytes = pickle.dumps({})
    tensors: list[StoredTensor] = field(default_factory=list)
    # The names of those that were given by position.
    positional: list[str] = field(default_factory=list)

    def __call__(self) -> dict[str, Any]:
        return unpickled(self.contents, functools.cache(lambda at: self.tensors[at]()))


@dataclass(eq=False)
class WatchedCall:
    """One forward with gradients on one rank: of a model, or of one of its modules by itself."""

    model: int
    # The module's name in the model. None stands for the parameters that the script reads outside any call, which are
    # then the outputs.
    path: str | None
    inputs: Arguments = field(default_factory=Arguments)
    # Equal for calls with equal inputs. It names the call's modules and routing in the model's `recording`.
    section: str = ""
    # Equal for calls from the same place in the script.
    site: int = 0
    # Where the modules' attributes differ from those that were pickled; and the buffers that the call then changed.
    state: State = field(default_factory=dict)
    buffers: dict[str, StoredTensor] = field(default_factory=dict)
    # By module and attribute, the tensors that an earlier call has left for it, as an RNN's state.
    carried: dict[tuple[str, str], Any] = field(default_factory=dict)
    draws: Draws = field(default_factory=Draws)
    autocast: torch.dtype | None = None
    # Each output by its name: where it was sampled, and what it was there.
    samples: dict[str, OutputSample] = field(default_factory=dict)
    outputs: dict[str, StoredTensor] = field(default_factory=dict)
    scalars: dict[str, torch.Tensor] = field(default_factory=dict)
    # The gradients other than zero that reached each output; then the number of the last backward that brought any.
    seeds: dict[str, list[StoredTensor]] = field(default_factory=dict)
    backward: int | None = None
    # Whether `zero_grad` was called between that backward and the step.
    was_cleared: bool = False
    # An argument that could not be recorded, such as a cache.
    missing: str | None = None
    # The outputs that the script's loss is no linear function of; and whether another call's are among the inputs.
    nonlinear: set[str] = field(default_factory=set)
    is_fed: bool = False
    # The usual losses that the script has computed from the outputs.
    terms: list[Term] = field(default_factory=list)

    def seed(self, name: str) -> torch.Tensor:
        first, *others = (read() for read in self.seeds[name])
        return sum(others, first)

    def tensors(self) -> dict[str, torch.Tensor]:
        """The tensors among its arguments, by their dotted paths."""
        return tensors_in(self.inputs())

    @property
    def loss_name(self) -> str | None:
        """The output that is the module's own loss, if it returns one."""
        return next((name for name in ("loss", *self.scalars) if name in self.scalars and "aux" not in name), None)


@dataclass
class Backward:
    """What the loss of one backward has beside the usual terms."""

    has_other_terms: bool = False
    has_other_likelihood: bool = False
    # The gradient at the sum of all terms, if there are several.
    joint_weight: float | None = None
    # Whether each of its terms comes from one call alone.
    is_separable: bool = True


@dataclass
class Slope:
    """How far a hand-written backward is from the slope of its own forward."""

    function: str
    # Such as "model.norm (LlamaRMSNorm)".
    place: str
    is_in_a_model: bool
    # One that is `meant` to differ has a forward that is the identity or a staircase.
    outcome: Literal["measured", "meant", "untried"]
    error: float = 0.0
    limit: float = 0.0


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

    fingerprint: Fingerprint
    shape: tuple[int, ...]
    dtype: torch.dtype
    stored: StoredTensor | None = None

    def __call__(self) -> torch.Tensor:
        assert self.stored is not None
        return self.stored()

    def equals(self, other: "WholeTensor") -> bool:
        return (self.shape, self.dtype, self.fingerprint) == (other.shape, other.dtype, other.fingerprint)


@dataclass
class ParameterUpdate:
    """What an optimizer did to one parameter. The states are None where the engine has none for it alone."""

    # Only the first rank has it. Parameters of one optimizer share it.
    optimizer: PickledOptimizer | None
    settings: dict[str, Any]
    state_before: ParameterState | None
    # Whether the optimizer had any state for it before the update, and after.
    has_state: bool
    keeps_state: bool = False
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
    looks_uninitialised: bool = False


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
    backwards: dict[int, Backward] = field(default_factory=dict)
    slopes: list[Slope] = field(default_factory=list)
    # For each model, the parameters that the loss reaches other than through a call's outputs; and whether the
    # gradient that they got in that way is missing from the record.
    read_directly: dict[int, set[str]] = field(default_factory=dict)
    lacks_direct_reads: bool = False
    # The number of values in each parameter that has a gradient, and that no optimizer updated.
    without_optimizer: dict[str, int] = field(default_factory=dict)
    # The classes of models that ran and do not train; and how many steps before this one overflowed.
    untrained: set[str] = field(default_factory=set)
    skipped: int = 0
    is_finite: bool = True
    # What calls the backward, such as Trainer.
    framework: str | None = None
    has_process_group: bool = True
    has_model_averager: bool = False
    functional_dropout: set[float] = field(default_factory=set)
    default_dtype: torch.dtype = torch.float32
    uses_tf32: bool = False
    gpu_uuid: str | None = None
    usage: RankUsage | None = None
    # A checksum of torch's generator at the step's first call; and in the first step, see `Skipping.rows`.
    random_state: int = 0
    skipped_rows: dict[int, list[str]] = field(default_factory=dict)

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
class MicroBatch:
    """The calls that one backward of one data rank went through. That may be several tensor and pipeline ranks."""

    calls: list[WatchedCall]
    data_rank: int
    # Its place among that data rank's.
    number: int
    backward: Backward = field(default_factory=Backward)

    @property
    def label(self) -> str:
        return f"data rank {self.data_rank}'s micro-batch {self.number + 1}"


@dataclass
class RecordedStep:
    """One step on all ranks."""

    number: int
    ranks: list[Step]

    @classmethod
    def load(cls, folder: RecordFolder, number: int, world_size: int) -> "RecordedStep":
        return cls(number, [pickle.loads(folder.step_file(rank, number).read_bytes()) for rank in range(world_size)])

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

    @functools.cached_property
    def groups(self) -> list[list[int]]:
        """For each data rank, the ranks that it consists of. A head that is not split follows the model that is."""
        members: dict[int, list[int]] = {}
        for rank, step in enumerate(self.ranks):
            group = next((each.setup.group for each in step.models.values() if each.setup.group is not None), rank)
            members.setdefault(group, []).append(rank)
        return list(members.values())

    def rank_with_outputs(self, group: list[int]) -> Step:
        """The record of the first of these ranks that has outputs. Of a pipeline's stages, only the last does."""
        steps = [self.ranks[rank] for rank in group]
        return next((step for step in steps if any(call.outputs or call.scalars for call in step.calls)), steps[0])

    @functools.cached_property
    def traces(self) -> dict[WatchedCall, MicroBatchTrace]:
        """The modules' outputs and the routing, for the calls of which they were recorded."""
        found = {}
        for group in self.groups:
            for model in self.first.models:
                traces = join_recordings([self.ranks[rank].models[model].recording for rank in group])
                for call in self.rank_with_outputs(group).calls:
                    if call.model == model and (call.outputs or call.scalars) and traces.get(call.section):
                        found[call] = traces[call.section][0]
                        # A later call on the same inputs chooses the same experts, but has a backward of its own.
                        traces[call.section] = [replace(found[call], modules={})]
        return found

    @property
    def factor(self) -> float:
        """What the gradients at the outputs are multiplied by on their way into the parameters' gradients."""
        divisors = (model.setup.divisor for model in self.first.models.values())
        return 1 / next(filter(None, divisors), len(self.groups)) / self.first.loss_scale

    @property
    def replay_scale(self) -> float:
        """The replay's loss scale. float16 needs the script's, or its gradients underflow."""
        return self.first.loss_scale if self.dtype == torch.float16 else 1.0

    def micro_batches(self, *, with_cleared: bool = True, with_idle: bool = False) -> list[MicroBatch]:
        """Those that brought a gradient. An idle one, such as a rank's filler, has its loss multiplied by 0."""
        found = []
        for data_rank, group in enumerate(self.groups):
            step, by_backward = self.rank_with_outputs(group), collections.defaultdict(list)
            for call in step.calls:
                counts = call.seeds or any(term.targets for term in call.terms)
                if (counts or (with_idle and call.backward is not None)) and (with_cleared or not call.was_cleared):
                    by_backward[call.backward or 0].append(call)
            for number, (key, calls) in enumerate(by_backward.items()):
                found.append(MicroBatch(calls, data_rank, number, step.backwards.get(key, Backward())))
        return found

    @property
    def has_finite_outputs(self) -> bool:
        """Whether rank 0's are free of NaN."""
        return not any(read().isnan().any() for call in self.first.calls for read in call.outputs.values())

    @functools.cached_property
    def rounding(self) -> torch.dtype:
        """The dtype whose rounding the limits allow for. TF32 has the digits of float16."""
        dtypes = [self.dtype, *(model.setup.hook_dtype for model in self.first.models.values())]
        if self.first.uses_tf32 and self.dtype == torch.float32:
            dtypes.append(torch.float16)
        return coarsest(dtypes)

    @functools.cached_property
    def dtype(self) -> torch.dtype:
        """The narrowest dtype that the script asks for, in the forward or in summing gradients."""
        calls = (call for step in self.ranks for call in step.calls if call.model in step.models)
        dtypes = [
            *(each.dtype for each in self.first.parameters.values() if each.aliases),
            *(call.autocast for call in calls),
            *(model.setup.reduce_dtype for model in self.first.models.values()),
        ]
        return coarsest(dtypes)


def coarsest(dtypes: Iterable[torch.dtype | None]) -> torch.dtype:
    return max((each for each in dtypes if each and each.is_floating_point), key=lambda each: torch.finfo(each).eps)
