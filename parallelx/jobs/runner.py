"""One job, from a valid config to a saved result. This process does no tensor work."""

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from parallelx.config.schema import Config
from parallelx.errors import Unsupported, UserError
from parallelx.jobs.comparing import run_trials
from parallelx.jobs.finetune.folder import Checkpoints, refuse_other_jobs, resumes_run
from parallelx.jobs.finetune.run import FinetuneRun
from parallelx.jobs.folder import UNFINISHED, JobFolder, claiming, save_unfinished
from parallelx.jobs.handoff import Prepared
from parallelx.jobs.launching import Phases
from parallelx.jobs.perf.estimating.search import choose_layout
from parallelx.jobs.ranks.failures import WorkerFailed
from parallelx.jobs.ranks.watcher import OnProgress
from parallelx.result import Result
from parallelx.utils.ownership import FolderInUse
from parallelx.utils.redaction import redact, redact_files, remember_secrets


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
        with JobFolder(folder, config, hydra_record, resumes=resumes_run(config, folder)) as own:
            yield own


def run_job(
    config: Config, folder: Path, on_progress: OnProgress | None = None, hydra_record: Mapping[str, str] | None = None
) -> Result:
    """Whatever happens to the job is a verdict, and the caller saves the result. Raises FolderInUse and Interrupted.

    `on_progress` gets texts, the unfinished Result once the folder's record is the job's, and then each `Stepped`.
    """
    unfinished = Result("error", UNFINISHED, config=config.model_dump(mode="json"))
    remember_secrets(unfinished.config)

    def announce() -> None:
        save_unfinished(unfinished, folder)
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
    start = time.perf_counter()
    is_interrupted = False
    result = Result("error", config=config.model_dump(mode="json"))
    try:
        with Phases(config, folder, on_progress) as phases:
            if config.parallel.auto:
                result = _search(phases, config, result, own, on_progress)
            else:
                prepared = phases.prepare(functools.partial(own.keep_plan, folder))
                result = prepared.result
                if not config.dry_run:
                    _run(phases, config, prepared, own, on_progress)
    except Unsupported as refusal:
        result.verdict, result.reason = "unsupported", str(refusal)
    except (UserError, OSError) as error:
        result.verdict, result.reason = "error", str(error)
    except WorkerFailed as failure:
        result.verdict, result.reason, result.traceback = "error", failure.reason, failure.traceback
    except KeyboardInterrupt as interruption:
        is_interrupted = True
        if isinstance(interruption, Interrupted):
            result = interruption.result
        if result.succeeded or not result.reason:
            result.verdict, result.reason = "error", "The job was interrupted."
    result.conclude()
    result = redact(result)
    redact_files(own.logs())
    result.metrics["job_seconds"] = time.perf_counter() - start
    if is_interrupted:
        raise Interrupted(result)
    return result


def _search(phases: Phases, config: Config, result: Result, own: JobFolder, on_progress: OnProgress | None) -> Result:
    """Run the job under `parallel=auto`. `result` is filled in for the case that no layout can be tried."""
    surveyed = phases.survey()
    result.config, result.environment = surveyed.config.model_dump(mode="json"), surveyed.environment
    result.candidates = surveyed.candidates

    def run(chosen: Config, place: Path) -> Result:
        def label_progress(news: object) -> None:
            if on_progress:
                on_progress(f"{chosen.parallel.name}: {news}" if isinstance(news, str) else news)

        return _run_in(place, chosen, own, label_progress)

    return choose_layout(config, surveyed, own.path, run)


def _run(phases: Phases, config: Config, prepared: Prepared, own: JobFolder, on_progress: OnProgress | None) -> None:
    result, resolved = prepared.result, prepared.config
    if config.task.traits.keeps_checkpoints:
        FinetuneRun(phases, config, prepared, own, on_progress).run()
    else:
        if phases.folder == own.path:
            own.begin()
        run_trials(phases, prepared.trials, result, verifies=config.verify)
    is_merged = resolved.has_adapter and resolved.adapter.merge and resolved.saves_model
    if is_merged and result.succeeded and all(check.passed for check in result.checks):
        result.checks.append(phases.call("jobs.phases.merge:merge_adapter", prepared.trials[0]))
