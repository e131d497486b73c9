"""What the ranks did in one training step, in the form that the judge takes from every caller."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import torch

from parallelx.utils.trees import map_tensors
from parallelx.verdict.record.micro_batches import MicroBatchTrace
from parallelx.verdict.record.recorder import OutputPath, OutputSample
from parallelx.verdict.record.sampling import LogitSketch
from parallelx.verdict.record.tensor_file import Reader, Readers, StoredTensor
from parallelx.verdict.reference.model import Mode
from parallelx.verdict.reference.reference import StepWeights

LOSS, NORM = "loss", "gradient norm"
# The sections of a recording, beside those of the steps: a forward without gradients, and the two evaluations that
# follow the last step. Each of those two is recorded, and checked, under its section's name.
FORWARD, TRAINED, EVALUATION_LOSS = "forward pass", "logits of the trained model", "evaluation loss"


def section_of(step: int) -> str:
    return f"training step {step}"


@dataclass
class Call:
    """One call of the model. A job has one for its whole batch, and `check` one for each micro-batch."""

    # A copy from before the model saw them, since it may write into what it is given.
    inputs: dict[str, Any]
    mode: Mode
    outputs: dict[str, StoredTensor] = field(default_factory=dict)
    loss: float | None = None
    # What each module returned and which experts were chosen, in the micro-batches that the ranks made of the call.
    traces: list[MicroBatchTrace] = field(default_factory=list)
    # If set, one check of this name covers `outputs`. Otherwise each of the plain model's outputs has its own.
    check_name: str | None = None
    # Set for a call that is only a part of its step.
    part: "StepPart | None" = None
    # Set if only a sketch of the logits is in `outputs`.
    logit_sketch: LogitSketch | None = None
    # The truth's outputs and the noise's, if the plain model has made this call already, with its own routing.
    expected: tuple[dict[str, StoredTensor], dict[str, StoredTensor]] | None = None
    # The positions at which those mean something, if not all do.
    mask: torch.Tensor | None = None

    @property
    def has_routing(self) -> bool:
        return any(trace.choices for trace in self.traces)

    @property
    def has_modules(self) -> bool:
        return any(trace.modules for trace in self.traces)


@dataclass
class StepPart:
    """How to replay a call that is one of several in its step, and that cannot be divided further."""

    # Such as "data rank 0's micro-batch 2".
    label: str
    # The gradients at the call's outputs that give its part of one device's gradients.
    seeds: Mapping[OutputPath, Reader]
    loss_path: OutputPath | None
    # Which of the model's outputs each of the call's is, and at which positions it was kept.
    samples: Mapping[str, OutputSample]


@dataclass
class StepRecord:
    """One step up to its update. Large tensors are readers, so that the judge holds only those that it compares."""

    number: int
    calls: list[Call]
    # Without the loss scale and before clipping. None if they are not known, and then only the forward is judged.
    gradients: Readers | None
    # The weights that the step started from. None for those that the reference starts with.
    weights: StepWeights | None = None
    # The norm of the gradients, as the ranks reported it.
    norm: float | None = None
    loss_scale: float = 1.0
    # The gradients overflowed in float16, so the loss scaler made no update.
    is_skipped: bool = False
    # A forward without gradients on the same batch, for a step that may never hold its logits.
    forward: Call | None = None
    # False unless the step's loss is the model's own mean, to which the micro-batches' losses add up.
    is_models_loss: bool = True
    # False if the gradients are not simply what the traces' backward leads to, times one factor.
    replays_backward: bool = True
    # The parameters whose gradients were recorded, if those are not all that train.
    trained: Set[str] | None = None
    # Clipping that cannot be undone in `gradients`: of each parameter's values, and perhaps of their norm to this.
    clip_values: Mapping[str, float] = field(default_factory=dict)
    clip_norm: float | None = None

    @property
    def traces(self) -> list[MicroBatchTrace]:
        return [trace for call in self.calls for trace in call.traces]

    @property
    def is_finite(self) -> bool:
        numbers = [self.norm, *(call.loss for call in self.calls)]
        return all(math.isfinite(number) for number in numbers if number is not None)


def copy_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return map_tensors(lambda value: value.detach().to("cpu", copy=True), dict(inputs))


@dataclass
class ParameterState:
    """What an optimizer on the ranks keeps for one parameter, by key and in its own dtypes."""

    # Single numbers, such as the step count.
    counters: dict[str, Any]
    # Whole, or sampled as the parameter is. None if only the counters were recorded.
    tensors: Readers | None = None
    # Whether the step count is not the number of updates that the parameter was seen to get.
    is_miscounted: bool = False
    is_from_cpu: bool = True
