"""Runs a job's trials from the parent, and puts what they find into the result."""

import functools

from parallelx.jobs.handoff import Located, Referenced, Trial
from parallelx.jobs.launching import Phases
from parallelx.ranks.failures import WorkerOutOfMemory
from parallelx.result import LOCATED, Check, Result


def run_trials(phases: Phases, trials: list[Trial], result: Result, *, verifies: bool) -> None:
    """Run the trials until rounding can hide nothing, and give the result its verdict."""
    # The checks that must have decided.
    final: list[Check] = []
    for trial in trials:
        referenced = phases.reference(trial, result.notes) if verifies else None
        judged, has_flips = _run_trial(phases, trial, referenced, result.notes)
        _add_trial(result, trial, judged)
        if referenced and any(check.where_kind == "output" for check in judged.checks):
            _name_first_module(result, phases.locate(trial, referenced))
        # What flipped ReLUs leave open, the next trial decides.
        if not has_flips or trial is trials[-1]:
            final += judged.checks
        if referenced is None or not (trial.is_coarse or has_flips):
            break
    else:
        result.notes.append("Rounding could flip a ReLU even in the widest run, so the limits on gradients are loose.")
    result.succeed(verified=verifies)
    result.refuse_undecided(final)


def _run_trial(phases: Phases, trial: Trial, referenced: Referenced | None, notes: list[str]) -> tuple[Result, bool]:
    """Run the ranks, the baseline and the judge. Returns what the judge does.

    The plain model takes a batch that was sized for all ranks together, so it may run out of memory where they do not.
    That must not end the job.
    """
    reports = phases.run_ranks(trial, referenced)
    baseline = None
    if trial.has_baseline:
        try:
            baseline = phases.call("jobs.phases.baseline:time_plain", trial, referenced and referenced.reference_values)
        except WorkerOutOfMemory:
            notes.append("The plain model ran out of memory on one device, so there is no speed-up to report.")
    judge = functools.partial(phases.call, "jobs.phases.judge:judge", trial, referenced, reports, baseline)
    return trial.with_fallbacks(judge, notes)


def add_part(result: Result, part: Result) -> None:
    """Add all but the verdict of what a phase has found."""
    result.checks += part.checks
    result.output |= part.output
    result.metrics |= part.metrics
    result.notes += [note for note in dict.fromkeys(part.notes) if note not in result.notes]
    for name in ("layers", "ranks", "steps", "profile", "kernels"):
        setattr(result, name, getattr(part, name) or getattr(result, name))


def _add_trial(result: Result, trial: Trial, judged: Result) -> None:
    """The measured trial fills the result. A later one adds its checks, with its label after their names."""
    if trial.replaces_model:
        judged.notes.append(f"The model does not fit in a wider dtype, so its logic was checked on its {trial.label}.")
    if trial.is_measured:
        result.coverage = judged.coverage
    else:
        for check in judged.checks:
            check.name = f"{check.name} ({trial.label})"
        # Its only metrics are what its checks cost.
        judged.metrics = {name: max(cost, result.metrics.get(name, 0)) for name, cost in judged.metrics.items()}
    add_part(result, judged)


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
