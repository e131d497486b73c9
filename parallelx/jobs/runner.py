"""One job, from a valid config to a saved result. This process does no tensor work."""

import contextlib
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from parallelx.config.schema import Config
from parallelx.errors import Unsupported, UserError
from parallelx.jobs.comparing import run_trials
from parallelx.jobs.finetune.folder import Checkpoints, refuse_other_jobs, resumes_run
from parallelx.jobs.finetune.run import FinetuneRun
from parallelx.jobs.folder import UNFINISHED, JobFolder, claiming, save_unfinished
from parallelx.jobs.handoff import Prepared, Surveyed
from parallelx.jobs.launching import Phases
from parallelx.jobs.perf.estimating.search import choose_layout
from parallelx.jobs.ranks.failures import WorkerFailed
from parallelx.jobs.ranks.launcher import get_launcher
from parallelx.jobs.ranks.watcher import OnProgress
from parallelx.result import Result
from parallelx.utils.redaction import redact, redact_files, remember_secrets


class Interrupted(KeyboardInterrupt):
    """SIGTERM or Ctrl-C ended the job. `result` is what it had done by then."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


@dataclass(eq=False)
class Unrecorded(Exception):
    """The job ended before it added to the run in its folder, whose record stays. `result` is not to be saved there."""

    result: Result


@contextlib.contextmanager
def opening(config: Config, folder: Path, hydra_record: Mapping[str, str]) -> Iterator[JobFolder]:
    """Hold the folder for a job. Raises FolderInUse, with nothing written, if the job would cost anyone a file."""
    with claiming(folder):
        refuse_other_jobs(config, folder)
        with JobFolder(folder, config, hydra_record, resumes=resumes_run(config, folder)) as own:
            yield own


def run_job(config: Config, folder: Path, on_progress: OnProgress, hydra_record: Mapping[str, str]) -> Result:
    """Whatever happens to the job is a verdict, and the caller saves the result.

    `on_progress` gets texts, the unfinished Result once the folder's record is the job's, and then each `Stepped`.
    Raises FolderInUse, Unrecorded and Interrupted.
    """
    unfinished = Result("error", UNFINISHED, config=config.model_dump(mode="json"))
    remember_secrets(unfinished.config)

    def announce() -> None:
        save_unfinished(unfinished, folder)
        on_progress(redact(unfinished))

    with opening(config, folder, hydra_record) as own:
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
            result.notes.append(f"This result is not saved, so that the run in {folder} keeps its own.")
            raise Unrecorded(result)
        own.begin()
        if result.succeeded:
            own.finish(len(result.steps))
            if config.task.traits.keeps_checkpoints and not config.dry_run:
                Checkpoints(folder).finish()
        return result


def _run_in(
    folder: Path, config: Config, own: JobFolder, on_progress: OnProgress, *, is_candidate: bool = False
) -> Result:
    """Run the job in its own folder or, to time a layout, in one below it. `parallel=auto` runs candidates."""
    start = time.perf_counter()
    is_interrupted = False
    result = Result("error", config=config.model_dump(mode="json"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=get_launcher().scratch, ignore_cleanup_errors=True) as scratch:
            phases = Phases(config, folder, Path(scratch), on_progress)
            if config.parallel.auto:
                result = _search(phases, result, own)
            else:
                prepared = _prepare(phases, own, advises=not is_candidate)
                result = prepared.result
                if not config.dry_run:
                    _run(phases, prepared, own)
    except (Unsupported, UserError, OSError, WorkerFailed) as error:
        result.end_with(error)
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


def _search(phases: Phases, result: Result, own: JobFolder) -> Result:
    """Run the job under `parallel=auto`. `result` is filled in for the case that no layout can be tried."""
    surveyed: Surveyed = phases.open_model("survey")
    result.config, result.environment = surveyed.config.model_dump(mode="json"), surveyed.environment
    result.candidates = surveyed.candidates

    def run(chosen: Config, place: Path) -> Result:
        def label_progress(news: object) -> None:
            phases.on_progress(f"{chosen.parallel.name}: {news}" if isinstance(news, str) else news)

        return _run_in(place, chosen, own, label_progress, is_candidate=True)

    return choose_layout(phases.config, surveyed, own.path, run)


def _prepare(phases: Phases, own: JobFolder, *, advises: bool) -> Prepared:
    """The plan is kept even if the job is then refused."""
    plan = phases.scratch / "plan.yaml"
    try:
        return phases.open_model("prepare", advises)
    finally:
        own.keep_plan(phases.folder, plan.read_text() if plan.exists() else None)


def _run(phases: Phases, prepared: Prepared, own: JobFolder) -> None:
    result, resolved = prepared.result, prepared.config
    if phases.config.task.traits.keeps_checkpoints:
        FinetuneRun(phases, prepared, own).run()
    else:
        if phases.folder == own.path:
            own.begin()
        run_trials(phases, prepared.trials, result, verifies=resolved.verify)
    is_merged = resolved.has_adapter and resolved.adapter.merge and resolved.saves_model
    if is_merged and result.succeeded and all(check.passed for check in result.checks):
        result.checks.append(phases.call("merge", prepared.trials[0]))
