"""Runs a job's trials from the parent, and puts what they find into the result."""

import dataclasses

from parallelx.jobs.handoff import Judged, Referenced, Trial
from parallelx.jobs.launching import Phases
from parallelx.jobs.ranks.failures import WorkerOutOfMemory
from parallelx.result import Check, Result


def run_trials(phases: Phases, trials: list[Trial], result: Result, *, verifies: bool) -> None:
    """Run the trials until rounding can hide nothing, and give the result its verdict."""
    # The checks that must have decided.
    final: list[Check] = []
    for trial in trials:
        referenced = phases.reference(trial, result.notes) if verifies else None
        judged = _run_trial(phases, trial, referenced, result.notes)
        start = len(result.checks)
        _add_trial(result, trial, judged.result)
        if judged.untraced_step:
            traced = _run_trial(phases, trial, referenced, result.notes, judged.untraced_step)
            _take_traced(result, start, trial, traced.result)
        if referenced and any(check.where_kind == "output" for check in result.checks[start:]):
            _name_first_module(phases, trial, referenced, result)
        # What flipped ReLUs leave open, the next trial decides.
        if not judged.has_relu_flips or trial is trials[-1]:
            final += result.checks[start:]
        if referenced is None or not (trial.is_coarse or judged.has_relu_flips):
            break
    else:
        result.notes.append("Even in the widest dtype, rounding could flip a ReLU, so gradient tolerances are loose.")
    result.succeed(verified=verifies)
    result.refuse_undecided(final)


def _run_trial(
    phases: Phases, trial: Trial, referenced: Referenced | None, notes: list[str], traced_step: int | None = None
) -> Judged:
    """Run the ranks, the baseline and the judge. The checks of a later trial get its label after their names."""
    suffix = "" if trial.is_measured else f" ({trial.label})"
    if traced_step:
        trial = dataclasses.replace(trial, is_measured=False, has_baseline=False, traced_step=traced_step)
    with phases.recordings(trial) as trial.recordings:
        reports = phases.run_ranks("phases.rank:run_rank", trial, referenced)
        baseline = None
        if trial.has_baseline:
            try:
                baseline = phases.call("baseline", trial, referenced and referenced.reference_values, reports[0])
            except WorkerOutOfMemory:
                # The batch was sized for all ranks together.
                notes.append("The unsplit model ran out of memory on one device, so there is no speed-up to report.")
        judged: Judged = trial.with_fallbacks(lambda: phases.call("judge", trial, referenced, reports, baseline), notes)
    for check in judged.result.checks:
        check.name += suffix
    return judged


def add_part(result: Result, part: Result) -> None:
    """Add all but the verdict of what a phase has found."""
    result.checks += part.checks
    result.output |= part.output
    result.metrics |= part.metrics
    result.notes += [note for note in dict.fromkeys(part.notes) if note not in result.notes]
    for name in ("layers", "ranks", "steps", "profile", "kernels"):
        setattr(result, name, getattr(part, name) or getattr(result, name))


def _add_trial(result: Result, trial: Trial, judged: Result) -> None:
    """The measured trial fills the result. A later one adds its checks."""
    if trial.replaces_model:
        judged.notes.append(
            "The model does not fit in a wider dtype, so the checks marked "
            f"({trial.label}) ran on a tiny model of the same architecture."
        )
    if trial.is_measured:
        result.coverage = judged.coverage
    else:
        # Its only metrics are what its checks cost.
        judged.metrics = {name: max(cost, result.metrics.get(name, 0)) for name, cost in judged.metrics.items()}
    add_part(result, judged)


def _take_traced(result: Result, start: int, trial: Trial, traced: Result) -> None:
    """Replace the trial's checks, from `start` on, by those of its run with modules, unless the fault hid in that."""
    had_failed = not all(check.passed for check in result.checks[start:])
    if had_failed and all(check.passed for check in traced.checks):
        return
    if trial.is_measured:
        result.coverage = traced.coverage
    names = {check.name for check in traced.checks}
    result.checks[start:] = traced.checks + [check for check in result.checks[start:] if check.name not in names]
    result.layers = traced.layers or result.layers
    if first := next((check for check in traced.checks if check.where_kind == "module"), None):
        _move_failures(result.checks[:start], str(first.where), str(first.detail))


def _name_first_module(phases: Phases, trial: Trial, referenced: Referenced, result: Result) -> None:
    phases.on_progress("looking for the first module that differs")
    traces = phases.run_ranks("phases.rank:trace_rank", trial, referenced.reference_values)
    if located := phases.call("locate", trial, referenced, traces):
        module, detail, result.layers = located
        _move_failures(result.checks, module, detail)


def _move_failures(checks: list[Check], module: str, detail: str) -> None:
    """A wider trial sees a small fault sooner, so the module that it finds replaces what a narrower one did."""
    for check in checks:
        if check.where_kind and check.where != module:
            check.where, check.where_kind, check.detail = module, "module", detail
