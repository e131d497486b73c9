"""Runs a job's trials from the parent, and puts what they find into the result."""

from collections.abc import Callable
from typing import TypeVar

from parallelx.jobs.handoff import Judged, Located, Referenced, Trial
from parallelx.jobs.launching import Phases
from parallelx.ranks.failures import WorkerOutOfMemory
from parallelx.result import LOCATED, Check, Result

T = TypeVar("T")


def run_trials(phases: Phases, trials: list[Trial], result: Result, *, verifies: bool) -> None:
    """Run the trials until rounding can hide nothing, and give the result its verdict."""
    # The checks that must have decided.
    final: list[Check] = []
    for trial in trials:
        referenced, judged = _run_trial(phases, trial, result.notes, verifies=verifies)
        _add_trial(result, trial, judged, referenced)
        if referenced and any(check.where_kind == "output" for check in judged.checks):
            _name_first_module(result, phases.locate(trial, referenced))
        has_flips = referenced is not None and (referenced.is_coarse or judged.is_coarse)
        # What flipped ReLUs leave open, the next trial decides.
        if not has_flips or trial is trials[-1]:
            final += judged.checks
        if referenced is None or not (trial.is_coarse or has_flips):
            break
    else:
        result.notes.append("Rounding could flip a ReLU even in the widest run, so the limits on gradients are loose.")
    result.succeed(verified=verifies)
    result.refuse_undecided(final)


def observe_reference(phases: Phases, trial: Trial, notes: list[str]) -> Referenced:
    return _with_fallbacks(trial, notes, lambda: phases.reference(trial))


def _run_trial(phases: Phases, trial: Trial, notes: list[str], *, verifies: bool) -> tuple[Referenced | None, Judged]:
    """Run one trial's phases.

    The plain model takes a batch that was sized for all ranks together, so it may run out of memory where they do not.
    That must not end the job.
    """
    referenced = observe_reference(phases, trial, notes) if verifies else None
    reports = phases.run_ranks(trial, referenced)
    baseline = None
    try:
        baseline = phases.time_baseline(trial, referenced) if trial.has_baseline else None
    except WorkerOutOfMemory:
        notes.append("The plain model ran out of memory on one device, so there is no speed-up to report.")
    trial.keep_dtype()
    return referenced, _with_fallbacks(trial, notes, lambda: phases.judge(trial, referenced, reports, baseline))


def _with_fallbacks(trial: Trial, notes: list[str], phase: Callable[[], T]) -> T:
    """Run `phase`, and again under the trial's next budget whenever it runs out of memory."""
    while True:
        try:
            return phase()
        except WorkerOutOfMemory:
            if not trial.fallbacks:
                raise
        trial.budget = trial.fallbacks.pop(0)
        notes.append(f"The reference ran out of memory, so it ran again {trial.budget.describe()}.")


def _add_trial(result: Result, trial: Trial, judged: Judged, referenced: Referenced | None) -> None:
    """The measured trial fills the result. A later one adds its checks, with its label after their names."""
    notes = referenced.notes + judged.notes if referenced else judged.notes
    result.notes += [note for note in dict.fromkeys(notes) if note not in result.notes]
    result.layers = judged.layers or result.layers
    costs = {"verdict_peak_memory_bytes": judged.peak_bytes, "verdict_temporary_bytes": judged.temporary_bytes}
    result.metrics |= {name: max(cost, result.metrics.get(name, 0)) for name, cost in costs.items() if cost}
    if trial.is_measured:
        result.metrics |= judged.metrics
        result.ranks, result.output, result.steps = judged.ranks, judged.output, judged.steps
        result.profile, result.kernels = judged.profile, judged.kernels
        result.checks, result.coverage = list(judged.checks), judged.coverage
        return
    if trial.replaces_model:
        result.notes.append(f"The model does not fit in a wider dtype, so its logic was checked on its {trial.label}.")
    for check in judged.checks:
        check.name = f"{check.name} ({trial.label})"
    result.checks += judged.checks


def _name_first_module(result: Result, located: Located) -> None:
    first = located.first
    if first is None:
        return
    # A wider trial sees a small fault sooner, so what it finds replaces what a narrower one did.
    for check in result.checks:
        if check.where_kind and check.where != first.name:
            check.where, check.where_kind = first.name, "module"
            check.detail = f"{LOCATED}, by {first.error:.2g} (limit {first.limit:.2g})"
            if located.likeness:
                check.detail += f"; {located.likeness}"
    result.layers = located.layers
