"""What a task provides. The same code runs on the ranks and on the reference."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, cast

from parallelx.backends.base import Engine
from parallelx.backends.compiling.compiler import Compiler
from parallelx.config.schema import DEFAULT_BATCH_SIZE, Config
from parallelx.data.batch import ModelInputs, batch_rows, batch_tokens
from parallelx.data.inputs import Inputs
from parallelx.jobs.job import Job, Runner, Workload
from parallelx.result import Check
from parallelx.verdict.evidence import Evidence
from parallelx.verdict.record.observation import Observation
from parallelx.verdict.record.recorder import Recorder


@dataclass
class Run:
    """One run of a task on one runner."""

    job: Job
    runner: Runner
    observation: Observation
    is_reference: bool
    # The values that the plain model observed; None for the plain model itself, and when nothing is verified.
    reference_values: dict[str, Any] | None = None
    # For the truth, what the plain model has observed in the job's narrower dtype.
    narrow: Observation | None = None
    # On the ranks of a job that is verified.
    recorder: Recorder | None = None
    compiler: Compiler | None = None
    # The training steps whose modules the recorder is to watch. The default is the first.
    traced_steps: Collection[int] = ()

    def watching(
        self, section: str, *, modules: bool = False, gradients: bool = False, inputs: ModelInputs | None = None
    ) -> contextlib.AbstractContextManager:
        """A context in which the model's routing, and with `modules` their outputs, are recorded for a replay."""
        if self.recorder is None:
            return contextlib.nullcontext()
        self.recorder.sampler.refill()
        return self.recorder.watching(section, modules=modules, gradients=gradients, inputs=inputs)

    def save_model(self, progress: dict[str, Any] | None = None) -> None:
        """Write the job's model/ folder, with the tokenizer if there is one."""
        folder, engine = self.job.saved_folder, cast(Engine, self.runner)
        if self.observation.folder is None:
            return engine.save(folder, progress)
        earlier = _weight_files(folder)
        engine.save(folder, progress)
        self.observation.values["files not rewritten"] = sorted(name for name, *_ in earlier & _weight_files(folder))
        self.job.save_companions(folder)


def _weight_files(folder: Path) -> set[tuple[str, int, int]]:
    return {(path.name, (stat := path.stat()).st_ino, stat.st_mtime_ns) for path in folder.glob("*model*.safetensors")}


@dataclass
class Timed:
    """Work to time, and the tokens and examples in it."""

    call: Callable[[], object]
    tokens: int = 0
    examples: int = 0
    # Where less than a whole `call` warms up all that it uses.
    warm_up: Callable[[], object] | None = None


class Task(ABC):
    trains: ClassVar[bool] = False
    generates: ClassVar[bool] = False
    # Its checks are bit for bit, so there is no question of rounding.
    exact: ClassVar[bool] = False

    def __init__(self, config: Config) -> None:
        self.config, self.settings = config, config.task

    @abstractmethod
    def workload(self, inputs: Inputs) -> Workload: ...

    @abstractmethod
    def observe(self, run: Run) -> None:
        """Do the task once, and record what `check` needs."""

    @abstractmethod
    def check(self, job: Job, evidence: Evidence) -> list[Check]: ...

    def check_settings(self, job: Job, meta_model: Any) -> None:  # noqa: B027 (optional)
        """Refuse settings that do not suit this model or layout. Runs once, before any weights load."""

    def modules(self) -> list[str]:
        """Slow modules for the fork server to import."""
        return []

    def finish(self, run: Run) -> None:  # noqa: B027 (optional)
        """What follows the comparison and comes before timing, on the ranks and on the timed plain model."""

    def timed(self, run: Run) -> dict[str, Timed]:
        """What to time after `observe`: "step", and perhaps "first_token"."""
        return {}

    def observe_again(self, run: Run) -> None:  # noqa: B027 (optional)
        """Record the task once more after timing: a stale buffer or a replayed graph is right the first time only."""

    def retrace(self, run: Run) -> None:
        """Run the model as `observe` did, so that the first module that differs can be found."""
        if run.job.workload.batches:
            run.runner.set_training(self.trains)
            run.runner.forward(run.job.workload.batches[0], gather=False)

    def output(self, job: Job, observation: Observation) -> dict[str, Any]:
        """The `output` of result.json."""
        return {}

    def can_stream(self) -> bool:
        """Whether a reference that holds one block at a time will do. It has no optimizer."""
        return not self.trains and not self.exact

    def temporary_bytes(self, job: Job) -> int:
        """About how much the checks write to the temporary folder: here, the ranks' logits and the reference's."""
        workload = job.workload
        positions = batch_tokens(workload.batches[0]) if workload.batches else 0
        if workload.prompts:
            positions += batch_rows(workload.prompts) * workload.new_tokens
        return positions * getattr(job.model.config.get_text_config(), "vocab_size", 0) * 4 * job.dtype.itemsize

    def shape(self, inputs: Inputs | None = None) -> tuple[int, int]:
        """Rows and length: as set, or small enough to be quick."""
        length = self.config.sequence_length(inputs.most_positions if inputs else None)
        return self.settings.batch_size or DEFAULT_BATCH_SIZE, length
