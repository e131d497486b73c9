"""Starts each phase of a job in processes of its own."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from parallelx.config.schema import Config
from parallelx.jobs.finetune.journal import Outcome, Start
from parallelx.jobs.handoff import Located, Prepared, Referenced, Sealed, Surveyed, Trial
from parallelx.jobs.ranks.launcher import get_launcher
from parallelx.jobs.ranks.watcher import OnProgress

T = TypeVar("T")

_MOST_ENTRIES = 64
_MOST_BYTES = 8 * 2**30


class References:
    def __init__(self) -> None:
        # Least recently used first.
        self._entries: dict[Path, tuple[Any, int]] = {}

    def get(self, folder: Path, make: Callable[[], T]) -> T:
        """What `make` returned when it last filled `folder`."""
        entry = self._entries.pop(folder, None)
        if entry is None or not folder.exists():
            self._make_room()
            folder.mkdir(parents=True, exist_ok=True)
            try:
                entry = make(), sum(file.stat().st_size for file in folder.rglob("*"))
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        self._entries[folder] = entry
        return entry[0]

    def _make_room(self) -> None:
        while len(self._entries) >= _MOST_ENTRIES or sum(size for _, size in self._entries.values()) > _MOST_BYTES:
            oldest = next(iter(self._entries))
            del self._entries[oldest]
            shutil.rmtree(oldest, ignore_errors=True)


_REFERENCES = References()


class Phases:
    """A context that owns the job's scratch folder."""

    def __init__(self, config: Config, folder: Path, on_progress: OnProgress | None) -> None:
        self._config, self.folder, self._launcher = config, folder, get_launcher()
        self._watch: dict[str, Any] = {"logs": folder / "logs", "timeout": config.timeout, "on_progress": on_progress}

    def __enter__(self) -> "Phases":
        self.folder.mkdir(parents=True, exist_ok=True)
        self._scratch = Path(tempfile.mkdtemp(dir=self._launcher.scratch))
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)

    def survey(self) -> Surveyed:
        return self._open_model("jobs.perf.estimating.forecast:survey")

    def prepare(self, keep_plan: Callable[[str | None], None]) -> Prepared:
        """`keep_plan` gets the text of plan.yaml, also of a job that is then refused."""
        plan = self._scratch / "plan.yaml"
        try:
            return self._open_model("jobs.phases.prepare:prepare")
        finally:
            keep_plan(plan.read_text() if plan.exists() else None)

    def _open_model(self, function: str) -> Any:
        on_cluster = self._launcher.world_size is not None
        found = self.call(function, self._config, self.folder, self._scratch, on_cluster)
        self._launcher.preload(found.modules)
        return found

    def reference(self, trial: Trial, notes: list[str]) -> Referenced:
        return trial.with_fallbacks(lambda: self._cached_reference(trial), notes)

    def _cached_reference(self, trial: Trial) -> Referenced:
        folder = self._launcher.scratch / "references" / f"{trial.work}-{trial.budget}"
        return _REFERENCES.get(folder, lambda: self.call("jobs.phases.reference:observe_reference", trial, folder))

    def run_ranks(self, trial: Trial, referenced: Referenced | None) -> list[Sealed]:
        # What an earlier attempt at the trial has recorded.
        shutil.rmtree(self._scratch / "ours" / trial.label, ignore_errors=True)
        return self._ranks("jobs.phases.rank:run_rank", trial, referenced)

    def finetune(self, trial: Trial, referenced: Referenced | None, start: Start, on_news: OnProgress) -> Outcome:
        watch = {"on_progress": on_news, "stops_itself": True}
        return self._ranks("jobs.finetune.loop:run_rank", trial, referenced, start, **watch)[0]

    def locate(self, trial: Trial, referenced: Referenced) -> Located:
        if self._watch["on_progress"]:
            self._watch["on_progress"]("looking for the first module that differs")
        return self.call(
            "jobs.phases.judge:locate",
            trial,
            referenced,
            self._ranks("jobs.phases.rank:trace_rank", trial, referenced.reference_values),
        )

    def call(self, function: str, *args: Any) -> Any:
        """Run a phase in one fresh process. Its log is named after the function's module."""
        return self._launcher.call(
            f"parallelx.{function}", *args, name=function.partition(":")[0].rpartition(".")[2], **self._watch
        )

    def _ranks(self, function: str, *args: Any, **watch: Any) -> list[Any]:
        size = self._config.parallel.world_size
        return self._launcher.run_ranks(f"parallelx.{function}", *args, world_size=size, **self._watch | watch)
