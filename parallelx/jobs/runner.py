"""One job, from a valid config to a saved result. This process does no tensor work."""

import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from parallelx.config.schema import Config
from parallelx.errors import Unsupported, UserError
from parallelx.estimating.search import choose_layout
from parallelx.jobs.folder import claiming
from parallelx.jobs.handoff import Judged, Located, Prepared, Referenced, Sealed, Surveyed, Trial
from parallelx.jobs.verdict.reference_cache import References
from parallelx.ranks.failures import WorkerFailed
from parallelx.ranks.launcher import get_launcher
from parallelx.result import FILE_NAME, LOCATED, Check, Result
from parallelx.utils.redaction import redact, redact_files

T = TypeVar("T")

_REFERENCES = References()


def run_job(config: Config, folder: Path, on_progress: Callable[[str], None] | None = None) -> Result:
    """Whatever happens to the job is a verdict, and the caller saves the result. Raises only FolderInUse."""
    with claiming(folder):
        return _run_in_own_folder(config, folder, on_progress)


def _run_in_own_folder(config: Config, folder: Path, on_progress: Callable[[str], None] | None) -> Result:
    start = time.perf_counter()
    result = Result("error", config=config.model_dump(mode="json"))
    try:
        with _Phases(config, folder, on_progress) as phases:
            if config.parallel.auto:
                result = _search(phases, config, result, folder, on_progress)
            else:
                _run(phases, result)
    except Unsupported as refusal:
        result.verdict, result.reason = "unsupported", str(refusal)
    except (UserError, OSError) as error:
        result.reason = str(error)
    except WorkerFailed as failure:
        result.reason, result.traceback = failure.reason, failure.traceback
    result.conclude()
    result.reason, result.traceback, result.notes = redact([result.reason, result.traceback, result.notes])
    result.config = redact(result.config)
    redact_files([*folder.glob("logs/*.log"), *folder.glob(".hydra/*.yaml")])
    result.metrics["job_seconds"] = time.perf_counter() - start
    return result


def _search(
    phases: "_Phases", config: Config, result: Result, folder: Path, on_progress: Callable[[str], None] | None
) -> Result:
    """`result` is filled in for the case that no layout can be tried."""
    surveyed = phases.survey()
    result.config, result.environment = surveyed.config.model_dump(mode="json"), surveyed.environment
    result.candidates = surveyed.candidates

    def run(chosen: Config, place: Path) -> Result:
        tell = (lambda text: on_progress(f"{chosen.parallel.name}: {text}")) if on_progress else None
        return _run_in_own_folder(chosen, place, tell)

    return choose_layout(config, surveyed, folder, run)


def _run(phases: "_Phases", result: Result) -> None:
    prepared = phases.prepare()
    result.config, result.environment = prepared.config.model_dump(mode="json"), prepared.environment
    result.metrics, result.notes, result.prediction = prepared.metrics, prepared.notes, prepared.prediction
    if prepared.config.dry_run:
        result.verdict, result.reason = "unverified", "This was a dry run: no weights were loaded and nothing was run."
        result.output = {"plan": prepared.outline}
        return
    result.work = prepared.trials[0].work

    final: list[Check] = []
    for trial in prepared.trials:
        referenced, judged = _run_trial(phases, trial, result.notes, verifies=prepared.config.verify)
        _merge(result, trial, judged, referenced)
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
    result.verdict = "pass" if prepared.config.verify else "unverified"
    result.reason = None if prepared.config.verify else "The checks were turned off with verify=false."
    result.refuse_undecided(final)


def _run_trial(
    phases: "_Phases", trial: Trial, notes: list[str], *, verifies: bool
) -> tuple[Referenced | None, Judged]:
    """The plain model has all of a batch that was sized for all ranks, so its want of memory must not end the job."""
    referenced = _with_fallbacks(trial, notes, lambda: phases.reference(trial)) if verifies else None
    reports, baseline = phases.run_ranks(trial, referenced), None
    try:
        baseline = phases.time_baseline(trial, referenced) if trial.has_baseline else None
    except WorkerFailed as failure:
        if not _is_out_of_memory(failure):
            raise
        notes.append("The plain model ran out of memory on one device, so there is no speed-up to report.")
    # A replay must be in the dtypes that the reference ran in.
    trial.fallbacks = [budget for budget in trial.fallbacks if budget.widest == trial.budget.widest]
    return referenced, _with_fallbacks(trial, notes, lambda: phases.judge(trial, referenced, reports, baseline))


def _with_fallbacks(trial: Trial, notes: list[str], phase: Callable[[], T]) -> T:
    """Run `phase`, and again under the trial's next budget whenever it runs out of memory."""
    while True:
        try:
            return phase()
        except WorkerFailed as failure:
            if not (trial.fallbacks and _is_out_of_memory(failure)):
                raise
        trial.budget = trial.fallbacks.pop(0)
        notes.append(f"The reference ran out of memory, so it ran again {trial.budget.describe()}.")


def _is_out_of_memory(failure: WorkerFailed) -> bool:
    return "out of memory" in failure.reason


def _merge(result: Result, trial: Trial, judged: Judged, referenced: Referenced | None) -> None:
    result.notes += [
        note for note in [*(referenced.notes if referenced else []), *judged.notes] if note not in result.notes
    ]
    result.layers = judged.layers or result.layers
    costs = {"verdict_peak_memory_bytes": judged.peak_bytes, "verdict_temporary_bytes": judged.temporary_bytes}
    result.metrics |= {name: max(cost, result.metrics.get(name, 0)) for name, cost in costs.items() if cost}
    if trial.is_measured:
        result.metrics |= judged.metrics
        result.ranks, result.output, result.steps = judged.ranks, judged.output, judged.steps
        result.checks, result.coverage = list(judged.checks), judged.coverage
        return
    if "twin" in trial.label:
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


class _Phases:
    """Starts each phase of one job in its own processes."""

    def __init__(self, config: Config, folder: Path, on_progress: Callable[[str], None] | None) -> None:
        self._config, self._folder, self._launcher = config, folder, get_launcher()
        self._watch: dict[str, Any] = {"logs": folder / "logs", "timeout": config.timeout, "on_progress": on_progress}

    def __enter__(self) -> "_Phases":
        self._folder.mkdir(parents=True, exist_ok=True)
        # An earlier job's verdict must not outlive a job that is killed in the same folder.
        for name in (FILE_NAME, "plan.yaml", "ds_config.json", "tensors.safetensors"):
            (self._folder / name).unlink(missing_ok=True)
        self._scratch = Path(tempfile.mkdtemp(dir=self._launcher.scratch))
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def survey(self) -> Surveyed:
        return self._open_model("estimating.survey:survey")

    def prepare(self) -> Prepared:
        return self._open_model("jobs.phases.prepare:prepare")

    def _open_model(self, function: str) -> Any:
        on_cluster = self._launcher.world_size is not None
        found = self._call(function, self._config, self._folder, self._scratch, on_cluster)
        self._launcher.preload(found.modules)
        return found

    def reference(self, trial: Trial) -> Referenced:
        folder = self._launcher.scratch / "references" / f"{trial.work}-{trial.budget}"
        return _REFERENCES.get(folder, lambda: self._call("jobs.phases.reference:observe_reference", trial, folder))

    def run_ranks(self, trial: Trial, referenced: Referenced | None) -> list[Sealed]:
        return self._ranks("jobs.phases.rank:run_rank", trial, referenced)

    def time_baseline(self, trial: Trial, referenced: Referenced | None) -> Sealed:
        return self._call("jobs.phases.baseline:time_plain", trial, referenced and referenced.reference_values)

    def judge(
        self, trial: Trial, referenced: Referenced | None, reports: list[Sealed], baseline: Sealed | None
    ) -> Judged:
        return self._call("jobs.phases.judge:judge", trial, referenced, reports, baseline)

    def locate(self, trial: Trial, referenced: Referenced) -> Located:
        if self._watch["on_progress"]:
            self._watch["on_progress"]("looking for the first module that differs")
        return self._call(
            "jobs.phases.judge:locate",
            trial,
            referenced,
            self._ranks("jobs.phases.rank:trace_rank", trial, referenced.reference_values),
        )

    def _call(self, function: str, *args: Any) -> Any:
        return self._launcher.call(
            f"parallelx.{function}", *args, name=function.partition(":")[0].rpartition(".")[2], **self._watch
        )

    def _ranks(self, function: str, *args: Any) -> list[Any]:
        size = self._config.parallel.world_size
        return self._launcher.run_ranks(f"parallelx.{function}", *args, world_size=size, **self._watch)
