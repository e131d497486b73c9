"""One job, from a valid config to a saved result. This process does no tensor work."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from parallelx.config.schema import Config
from parallelx.errors import NoReference, Unsupported, UserError
from parallelx.estimating.search import choose_layout
from parallelx.jobs.finetune.folder import Checkpoints, goes_on, refuse_other_jobs
from parallelx.jobs.finetune.run import FinetuneRun
from parallelx.jobs.folder import JobFolder, claiming
from parallelx.jobs.handoff import Judged, Located, Prepared, Referenced, Trial
from parallelx.jobs.launching import Phases
from parallelx.jobs.verdict.budget import FLOAT64_OVERFLOWS
from parallelx.ownership import FolderInUse
from parallelx.ranks.failures import WorkerFailed, WorkerOutOfMemory
from parallelx.ranks.watcher import OnProgress
from parallelx.result import LOCATED, Check, Result, Stepped
from parallelx.utils.redaction import redact, redact_files, remember_secrets

T = TypeVar("T")

_UNFINISHED = "The job has not ended: it is still running, or it was killed."
_SECONDS_BETWEEN_SAVES = 30.0


class Interrupted(KeyboardInterrupt):
    """SIGTERM or Ctrl-C ended the job. `result` is what it had done by then."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


class Unrecorded(FolderInUse):
    """The job ended before it added to the run in its folder, whose record stays. `result` is not to be saved there."""

    def __init__(self, result: Result) -> None:
        super().__init__(result.reason)
        self.result = result


@contextlib.contextmanager
def opening(config: Config, folder: Path, hydra_record: Mapping[str, str]) -> Iterator[JobFolder]:
    """Hold the folder for a job. Raises FolderInUse, with nothing written, if the job would cost anyone a file."""
    with claiming(folder):
        refuse_other_jobs(config, folder)
        with JobFolder(folder, config, hydra_record, resumes=goes_on(config, folder)) as own:
            yield own


def run_job(
    config: Config, folder: Path, on_progress: OnProgress | None = None, hydra_record: Mapping[str, str] | None = None
) -> Result:
    """Whatever happens to the job is a verdict, and the caller saves the result. Raises FolderInUse and Interrupted.

    `on_progress` gets texts, the unfinished Result once the folder's record is the job's, and then each `Stepped`.
    """
    unfinished = Result("error", _UNFINISHED, config=config.model_dump(mode="json"))
    remember_secrets(unfinished.config)

    def announce() -> None:
        _save_unfinished(unfinished, folder)
        if on_progress:
            on_progress(redact(unfinished))

    with opening(config, folder, hydra_record or {}) as own:
        own.on_begin.append(announce)
        if not own.holds_a_run:
            own.begin()
        try:
            result = _run_in(folder, config, own, on_progress)
        except Interrupted:
            if own.has_begun:
                raise
            raise KeyboardInterrupt from None
        if not (own.has_begun or result.succeeded or own.has_changed_the_model()):
            result.notes.append(f"The record of the run in {folder} is as it was, so this result is not saved.")
            raise Unrecorded(result)
        own.begin()
        if result.succeeded:
            own.finish(len(result.steps))
            if config.task.traits.keeps_checkpoints and not config.dry_run:
                Checkpoints(folder).finish()
        return result


def _run_in(folder: Path, config: Config, own: JobFolder, on_progress: OnProgress | None) -> Result:
    """Run the job in its own folder or, to time a layout, in one below it."""
    start, is_interrupted = time.perf_counter(), False
    result = Result("error", config=config.model_dump(mode="json"))
    try:
        with Phases(config, folder, on_progress) as phases:
            if config.parallel.auto:
                result = _search(phases, config, result, own, on_progress)
            elif prepared := _prepare(phases, result, functools.partial(own.keep_plan, folder)):
                if config.task.traits.keeps_checkpoints:
                    _finetune(phases, config, prepared, result, own, on_progress)
                else:
                    if folder == own.path:
                        own.begin()
                    _run(phases, prepared, result)
                if result.succeeded and all(check.passed for check in result.checks):
                    _merge(phases, prepared, result)
    except Unsupported as refusal:
        result.verdict, result.reason = "unsupported", str(refusal)
    except (UserError, OSError) as error:
        result.verdict, result.reason = "error", str(error)
    except WorkerFailed as failure:
        result.verdict, result.reason, result.traceback = "error", failure.reason, failure.traceback
    except KeyboardInterrupt as interruption:
        result, is_interrupted = getattr(interruption, "result", result), True
        if result.succeeded or not result.reason:
            result.verdict, result.reason = "error", "The job was interrupted."
    result.conclude()
    result = redact(result)
    redact_files(own.logs())
    result.metrics["job_seconds"] = time.perf_counter() - start
    if is_interrupted:
        raise Interrupted(result)
    return result


def _save_unfinished(result: Result, folder: Path) -> None:
    """Save the result as an error for now, which is what stays if this process is killed."""
    with contextlib.suppress(OSError):
        redact(dataclasses.replace(result, verdict="error", reason=_UNFINISHED)).save(folder)


def _search(phases: Phases, config: Config, result: Result, own: JobFolder, on_progress: OnProgress | None) -> Result:
    """Run the job under `parallel=auto`. `result` is filled in for the case that no layout can be tried."""
    surveyed = phases.survey()
    result.config, result.environment = surveyed.config.model_dump(mode="json"), surveyed.environment
    result.candidates = surveyed.candidates

    def run(chosen: Config, place: Path) -> Result:
        def tell(news: object) -> None:
            if on_progress:
                on_progress(f"{chosen.parallel.name}: {news}" if isinstance(news, str) else news)

        return _run_in(place, chosen, own, tell)

    return choose_layout(config, surveyed, own.path, run)


def _prepare(phases: Phases, result: Result, keep_plan: Callable[[str | None], None]) -> Prepared | None:
    """Prepare the job, and note its plan in `result`. Returns None after a dry run, which ends here."""
    prepared = phases.prepare(keep_plan)
    result.config, result.environment = prepared.config.model_dump(mode="json"), prepared.environment
    result.metrics, result.notes, result.prediction = prepared.metrics, prepared.notes, prepared.prediction
    if prepared.config.dry_run:
        result.verdict, result.reason = "unverified", "This was a dry run: no weights were loaded and nothing was run."
        result.output = {"plan": prepared.outline}
        return None
    result.work = prepared.trials[0].work
    return prepared


def _run(phases: Phases, prepared: Prepared, result: Result) -> None:
    final = _run_trials(phases, prepared, prepared.trials, result)
    _pass_unless_undecided(prepared.config, result, final)


def _finetune(
    phases: Phases, config: Config, prepared: Prepared, result: Result, own: JobFolder, on_progress: OnProgress | None
) -> None:
    """Run a fine-tuning job. Where rounding could hide a fault, a few steps in wider dtypes come first."""
    (trial, *wider), folder = prepared.trials, own.path
    run = FinetuneRun(config, folder, phases.find_start(trial), prepared.total_steps, result)
    if prepared.total_steps < (own.finished_steps or 0):
        raise UserError(
            f"The model in {folder} has taken {own.finished_steps} steps, and one with fewer would replace it. "
            "Raise task.steps, or choose another hydra.run.dir."
        )

    @functools.cache
    def begin() -> None:
        own.begin()
        Checkpoints(folder).begin(config)

    # A finished run's record stays until there is a step to add to it.
    if own.finished_steps is None:
        begin()
    began = time.monotonic()
    referenced = _with_fallbacks(trial, result.notes, lambda: phases.reference(trial)) if config.verify else None
    if referenced:
        result.notes += referenced.notes
        if wider and (trial.is_coarse or referenced.is_coarse):
            _pass_unless_undecided(config, result, _run_trials(phases, prepared, wider, result))
            if not all(check.passed for check in result.checks):
                run.fail_early()
                return
            if result.verdict != "pass":
                return
            result.verdict = "error"
        run.journal.reference_seconds += time.monotonic() - began
    saved_at = time.monotonic()

    def on_news(news: object) -> None:
        nonlocal saved_at
        if isinstance(news, Stepped):
            begin()
            run.journal.add(news)
        if own.has_begun and time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
            run.journal.write_into(result)
            _save_unfinished(result, folder)
            saved_at = time.monotonic()
        if on_progress:
            on_progress(news)

    with run.running() as start:
        run.conclude(phases.finetune(trial, referenced, start, on_news))


def _merge(phases: Phases, prepared: Prepared, result: Result) -> None:
    config = prepared.config
    if config.has_adapter and config.adapter.merge and config.saves_model:
        result.checks.append(phases.merge(prepared.trials[0]))


def _run_trials(phases: Phases, prepared: Prepared, trials: list[Trial], result: Result) -> list[Check]:
    """Run the trials until rounding can hide nothing. Returns the checks that must have decided."""
    final: list[Check] = []
    for trial in trials:
        try:
            referenced, judged = _run_trial(phases, trial, result.notes, verifies=prepared.config.verify)
        except NoReference:
            if trial.is_coarse or trial.budget.widest != "float64" or prepared.config.dtype == "float64":
                raise
            trial.budget, trial.fallbacks = dataclasses.replace(trial.budget, widest="float32"), []
            result.notes.append(FLOAT64_OVERFLOWS)
            referenced, judged = _run_trial(phases, trial, result.notes, verifies=True)
        _add_trial(result, trial, judged, referenced)
        if referenced and judged.unlocated:
            _name_first_module(result, judged, phases.locate(trial, referenced))
        has_flips = referenced is not None and (referenced.is_coarse or judged.is_coarse)
        # What flipped ReLUs leave open, the next trial decides.
        if not has_flips or trial is prepared.trials[-1]:
            final += judged.checks
        if referenced is None or not (trial.is_coarse or has_flips):
            break
    else:
        result.notes.append("Rounding could flip a ReLU even in the widest run, so the limits on gradients are loose.")
    return final


def _pass_unless_undecided(config: Config, result: Result, final: list[Check]) -> None:
    result.succeed(verified=config.verify)
    result.refuse_undecided(final)


def _run_trial(phases: Phases, trial: Trial, notes: list[str], *, verifies: bool) -> tuple[Referenced | None, Judged]:
    """Run one trial's phases.

    The plain model takes a batch that was sized for all ranks together, so it may run out of memory where they do not.
    That must not end the job.
    """
    referenced = _with_fallbacks(trial, notes, lambda: phases.reference(trial)) if verifies else None
    reports, baseline = phases.run_ranks(trial, referenced), None
    try:
        baseline = phases.time_baseline(trial, referenced) if trial.has_baseline else None
    except WorkerOutOfMemory:
        notes.append("The plain model ran out of memory on one device, so there is no speed-up to report.")
    # A replay must be in the dtypes that the reference ran in.
    trial.fallbacks = [budget for budget in trial.fallbacks if budget.widest == trial.budget.widest]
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
    result.notes += [
        note for note in [*(referenced.notes if referenced else []), *judged.notes] if note not in result.notes
    ]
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
    judged.unlocated = [f"{name} ({trial.label})" for name in judged.unlocated]
    for check in judged.checks:
        check.name = f"{check.name} ({trial.label})"
    result.checks += judged.checks


def _name_first_module(result: Result, judged: Judged, located: Located) -> None:
    first = located.first
    if first is None:
        return
    # A wider trial sees a small fault sooner, so what it finds replaces what a narrower one did.
    for check in result.checks:
        if (check.name in judged.unlocated or LOCATED in (check.detail or "")) and check.where != first.name:
            check.where = first.name
            check.detail = f"{LOCATED}, by {first.error:.2g} (limit {first.limit:.2g})"
            check.detail += f"; {located.likeness}" if located.likeness else ""
    result.layers = located.layers
