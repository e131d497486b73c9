"""Compares each micro-batch's outputs and loss with the plain model's, and finds the first module that differs."""

import dataclasses
import math

from parallelx.check.record import Model
from parallelx.check.replay.findings import Findings
from parallelx.check.replay.passes import Passes, PlainRun
from parallelx.check.replay.recorded import MicroBatch
from parallelx.errors import Unsupported
from parallelx.result import Check
from parallelx.verify.distance import distance_between
from parallelx.verify.explain import explain
from parallelx.verify.tolerance import Tolerance, verdict_on, worst_of

# The error of a smaller loss is taken relative to this.
_LEAST_LOSS = 1e-3


def check_outputs(
    passes: Passes, batches: list[MicroBatch], runs: tuple[PlainRun, PlainRun], model: Model, findings: Findings
) -> Check | None:
    """The worst comparison of the micro-batches' outputs, or None if the model returns only a loss."""
    compared = [(batch, _outputs(batch, at, runs, passes.tolerance, findings)) for at, batch in enumerate(batches)]
    checks = [check for _, each in compared for check in each]
    wrong = next((batch for batch, each in compared if not all(check.passed for check in each)), None)
    check = worst_of(checks) if checks else None
    # In 16 bits, a small fault in one layer drowns in the rounding of all.
    if wrong or passes.tolerance.is_coarse:
        modules = passes.modules(wrong if wrong and wrong.piece and wrong.piece.modules else batches[0])
        if modules:
            findings.coverage.replayed_modules = max(findings.coverage.replayed_modules, len(modules.layers))
            findings.note_resolution("modules", modules.resolution)
        if modules and (not modules.check.passed or not check or (check.passed and not check.decided)):
            check = dataclasses.replace(modules.check, name="outputs")
            findings.layers = findings.layers or ([] if check.passed else modules.layers)
    if check and not check.passed:
        refuse_if_altered(passes, wrong or batches[0], model, check)
    return check


def refuse_if_altered(passes: Passes, batch: MicroBatch, model: Model, check: Check) -> None:
    """Raise Unsupported if a failed `check` may come from the script's own hooks, or from randomness."""
    if model.altered:
        size = f" by {check.error:.2g}" if check.error else ""
        raise Unsupported(
            f"The script has put a hook or its own forward on {model.altered[0]}, which a plain model lacks, and the "
            f"two differ{size} in {check.name}, at {check.where}. Make the change in a subclass, which can be built."
        )
    if passes.is_random(batch):
        raise Unsupported(f"{model.name} draws random numbers even without dropout, so no replay can match it.")


def check_losses(
    batches: list[MicroBatch], runs: tuple[PlainRun, PlainRun], tolerance: Tolerance, noise: float
) -> Check | None:
    """The worst comparison of the micro-batches' losses.

    A single number's rounding error can be small by luck, so the gradients' `noise` is a floor for it.
    """
    checks = []
    for batch, truth, noisy in zip(batches, runs[0].scalars, runs[1].scalars, strict=True):
        path = batch.call.loss_path
        if path and path in truth and math.isfinite(truth[path]):
            size = max(abs(truth[path]), _LEAST_LOSS)
            limit = tolerance.limit(abs(noisy[path] - truth[path]) / size, noise, tolerance.floor / max(size, 0.01))
            checks.append(
                verdict_on("loss", abs(float(batch.call.scalars[path]) - truth[path]) / size, limit, _place(batch))
            )
    return worst_of(checks) if checks else None


def _outputs(
    batch: MicroBatch, at: int, runs: tuple[PlainRun, PlainRun], tolerance: Tolerance, findings: Findings
) -> list[Check]:
    checks = []
    for path in runs[0].outputs[at].keys() & runs[1].outputs[at].keys():
        name = str(path[0]) if path else "the output"
        if name.startswith("encoder_"):
            continue
        ours, truth, noisy = batch.call.outputs[path].values(), runs[0].outputs[at][path](), runs[1].outputs[at][path]()
        distance = distance_between(ours, truth, noisy, tolerance)
        check = verdict_on("outputs", distance.error, distance.limit, f"{name} of {_place(batch)}")
        if not check.passed:
            likeness = explain(ours, truth)
            check.detail = f"judged by {distance.measure}" + (f"; {likeness}" if likeness else "")
        check.decided = distance.resolution <= tolerance.too_noisy
        findings.note_resolution("outputs", distance.resolution)
        checks.append(check)
    return checks


def _place(batch: MicroBatch) -> str:
    return f"data rank {batch.data_rank}'s micro-batch {batch.number + 1}"
