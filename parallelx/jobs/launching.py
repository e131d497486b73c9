"""Starts each phase of a job in processes of its own."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from parallelx.config.paths import is_input
from parallelx.config.schema import Config
from parallelx.jobs.finetune.journal import Outcome, Start
from parallelx.jobs.handoff import Judged, Located, Prepared, Referenced, Sealed, Surveyed, Trial
from parallelx.jobs.verdict.reference_cache import References
from parallelx.ranks.launcher import get_launcher
from parallelx.ranks.watcher import OnProgress
from parallelx.result import TIMELINE_NAME, Check

_REFERENCES = References()


class Phases:
    """A context that owns the job's scratch folder."""

    def __init__(self, config: Config, folder: Path, on_progress: OnProgress | None) -> None:
        self._config, self._folder, self._launcher = config, folder, get_launcher()
        self._watch: dict[str, Any] = {"logs": folder / "logs", "timeout": config.timeout, "on_progress": on_progress}

    def __enter__(self) -> "Phases":
        self._folder.mkdir(parents=True, exist_ok=True)
        # An earlier job's files must not be taken for this one's.
        for name in ("plan.yaml", "ds_config.json", "tensors.safetensors", TIMELINE_NAME):
            if not is_input(self._folder / name, self._config):
                (self._folder / name).unlink(missing_ok=True)
        self._scratch = Path(tempfile.mkdtemp(dir=self._launcher.scratch))
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def survey(self) -> Surveyed:
        return self._open_model("estimating.survey:survey")

    def prepare(self) -> Prepared:
        try:
            return self._open_model("jobs.phases.prepare:prepare")
        finally:
            plan = self._scratch / "plan.yaml"
            if plan.exists() and not is_input(self._folder / plan.name, self._config):
                shutil.copyfile(plan, self._folder / plan.name)

    def _open_model(self, function: str) -> Any:
        on_cluster = self._launcher.world_size is not None
        found = self._call(function, self._config, self._folder, self._scratch, on_cluster)
        self._launcher.preload(found.modules)
        return found

    def reference(self, trial: Trial) -> Referenced:
        folder = self._launcher.scratch / "references" / f"{trial.work}-{trial.budget}"
        return _REFERENCES.get(folder, lambda: self._call("jobs.phases.reference:observe_reference", trial, folder))

    def run_ranks(self, trial: Trial, referenced: Referenced | None) -> list[Sealed]:
        # What an earlier attempt at the trial has recorded.
        shutil.rmtree(self._scratch / "ours" / trial.label, ignore_errors=True)
        return self._ranks("jobs.phases.rank:run_rank", trial, referenced)

    def finetune(self, trial: Trial, referenced: Referenced | None, start: Start, on_news: OnProgress) -> Outcome:
        watch = {"on_progress": on_news, "stops_itself": True}
        return self._ranks("jobs.finetune.loop:run_rank", trial, referenced, start, **watch)[0]

    def merge(self, trial: Trial) -> Check:
        return self._call("jobs.phases.merge:merge_adapter", trial)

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

    def _ranks(self, function: str, *args: Any, **watch: Any) -> list[Any]:
        size = self._config.parallel.world_size
        return self._launcher.run_ranks(f"parallelx.{function}", *args, world_size=size, **self._watch | watch)
