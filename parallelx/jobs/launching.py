"""Starts each phase of a job in processes of its own."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parallelx.config.schema import Config
from parallelx.jobs.handoff import Referenced, Trial
from parallelx.jobs.ranks.launcher import get_launcher
from parallelx.jobs.ranks.watcher import OnProgress
from parallelx.utils.machine import memory_file

# The function of each phase that runs in one process. The name is also that of its log.
PHASES = {
    "survey": "parallelx.jobs.perf.estimating.forecast:survey",
    "prepare": "parallelx.jobs.phases.prepare:prepare",
    "starting": "parallelx.jobs.finetune.starting:find_start",
    "reference": "parallelx.jobs.phases.reference:observe_reference",
    "baseline": "parallelx.jobs.phases.rank:time_plain",
    "judge": "parallelx.jobs.phases.judge:judge",
    "locate": "parallelx.jobs.phases.judge:locate",
    "merge": "parallelx.jobs.phases.merge:merge_adapter",
}
_MOST_REFERENCES = 64
_MOST_BYTES = 8 * 2**30
# The references of this process's jobs by their folders, with their sizes on disk. Least recently used first.
_references: dict[Path, tuple[Referenced, int]] = {}


@dataclass
class Phases:
    # As the user gave it.
    config: Config
    folder: Path
    scratch: Path
    on_progress: OnProgress

    def call(self, phase: str, *args: Any) -> Any:
        return get_launcher().call(PHASES[phase], *args, name=phase, **self._watch)

    def run_ranks(self, function: str, *args: Any, **options: Any) -> list[Any]:
        size = self.config.parallel.world_size
        return get_launcher().run_ranks(f"parallelx.jobs.{function}", *args, world_size=size, **self._watch | options)

    def open_model(self, phase: str, *args: Any) -> Any:
        """Run `survey` or `prepare`, and have the fork server import what the later phases need."""
        found = self.call(phase, self.config, self.folder, self.scratch, get_launcher().world_size is not None, *args)
        get_launcher().preload(found.modules)
        return found

    def reference(self, trial: Trial, notes: list[str]) -> Referenced:
        referenced = trial.with_fallbacks(lambda: self._cached_reference(trial), notes)
        if not referenced.is_divisible:
            trial.keep_batch_whole()
        if trial.is_measured and (rows := trial.budget.rows_at_once):
            notes.append(f"The reference has no room for the whole batch, so it ran micro-batches of size {rows}.")
        return referenced

    @contextlib.contextmanager
    def recordings(self, trial: Trial) -> Iterator[list[Path]]:
        """Yields a file for each rank's recording. This process holds them, since the judge outlasts the ranks."""
        folder = self.scratch / "actual" / trial.label
        paths = [folder / f"rank{rank}" for rank in range(self.config.parallel.world_size)]
        with contextlib.ExitStack() as files:
            yield paths if get_launcher().world_size else [memory_file(files, path) for path in paths]

    def _cached_reference(self, trial: Trial) -> Referenced:
        folder = get_launcher().scratch / "references" / f"{trial.work}-{trial.budget.name}"
        entry = _references.pop(folder, None)
        if entry is None or not folder.exists():
            _evict_references()
            folder.mkdir(parents=True, exist_ok=True)
            try:
                entry = self.call("reference", trial, folder), sum(file.stat().st_size for file in folder.rglob("*"))
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
        _references[folder] = entry
        return entry[0]

    @property
    def _watch(self) -> dict[str, Any]:
        return {"logs": self.folder / "logs", "timeout": self.config.timeout, "on_progress": self.on_progress}


def _evict_references() -> None:
    while len(_references) >= _MOST_REFERENCES or sum(size for _, size in _references.values()) > _MOST_BYTES:
        oldest = next(iter(_references))
        del _references[oldest]
        shutil.rmtree(oldest, ignore_errors=True)
