"""The verdict on one forward and one training step, for a caller that has no job."""

from typing import Any

import torch

from parallelx.result import Result
from parallelx.verify.compare import Evidence
from parallelx.verify.coverage import unread_parameters
from parallelx.verify.observation import Observation
from parallelx.verify.outputs import FORWARD, record_outputs, unpadded
from parallelx.verify.relu_flips import LOOSE_GRADIENTS
from parallelx.verify.replay import Replayable, Replayer
from parallelx.verify.row_parts import count_rows
from parallelx.verify.steps import replay_step_by_module
from parallelx.verify.tolerance import keeping_failures, worst_of
from parallelx.verify.training import LOSS, NORM, judge_step, stretch_of, with_backward

STEP = stretch_of(1)


def judge_one_step(
    ours: Observation,
    replayer: Replayer,
    batch: dict[str, Any],
    dtype: torch.dtype,
    loss_scale: float,
    replays_backward: bool,
) -> Result:
    """Judge one forward and one step on `batch`.

    `ours` has the outputs, the gradients under "grad", and the loss and the norm among its values.
    """
    unread: list[list[str]] = []

    def observe(plain: Replayable, observation: Observation) -> None:
        with torch.no_grad(), unread_parameters(plain.model) as names:
            record_outputs(observation, plain.call(batch), count_rows(batch))
        unread.append(names)

    evidence = Evidence(ours, ours, ours, ours, dtype, lambda: replayer.plain(False), replayer)
    evidence = evidence.replayed(observe, FORWARD, batch)
    evidence.coverage.never_ran = unread[0]
    names = sorted(evidence.truth.values["outputs"], key=lambda name: name != "logits")
    checks = [evidence.output(name, mask=unpadded(batch, replayer.plain(False).model.config)) for name in names]
    with keeping_failures(checks):
        gradients, numbers = ours.readers("grad"), {name: ours.values[name] for name in (NORM, LOSS)}
        step = judge_step(evidence, 1, batch, gradients, numbers, loss_scale=loss_scale)[0]
        modules = replay_step_by_module(replayer, STEP, gradients, None, backward=replays_backward)
        checks[0] = evidence.with_modules(checks[0], modules.forward)
        checks += [with_backward(evidence, step[0], modules), *step[1:]]
    checks += [worst_of(replayer.routing)] if replayer.routing else []
    result = Result("pass", checks=checks, layers=evidence.layers, coverage=evidence.coverage)
    result.notes = evidence.coverage.notes()
    if replayer.has_relu_flips:
        result.notes.append(LOOSE_GRADIENTS)
    result.refuse_undecided(checks)
    return result
