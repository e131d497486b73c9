"""What a backend provides."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Protocol

import torch

from parallelx.backends.compiling.compiler import Compiler
from parallelx.checkpoint.background import PendingSave
from parallelx.checkpoint.optimizer_state import SavedOptimizer
from parallelx.config.schema import Config
from parallelx.data.batch import ModelInputs
from parallelx.errors import Unsupported
from parallelx.jobs.job import Job, NamedTensors, Runner
from parallelx.parallel.mesh import Mesh
from parallelx.planning.plan import Plan
from parallelx.result import Check
from parallelx.utils.hooks import Watched, as_it_is


class Engine(Runner, Protocol):
    """One rank of a split model. A subclass gets the defaults."""

    # Sentences for the result, on what the engine did that the user might not expect.
    notes: list[str]
    # Checks of the engine's own, which count in the verdict.
    checks: list[Check]

    def save(self, folder: Path, progress: dict[str, Any] | None = None) -> None:
        """Write a Hugging Face folder from rank 0; given `progress`, with that and the optimizer's state."""

    def resume(self, folder: Path) -> None:
        """Load what `save` wrote."""

    def held_parameters(self) -> list[torch.Tensor]:
        """The weights that this rank stores, as plain tensors."""

    def held_moments(self) -> list[torch.Tensor]:
        """The optimizer state that this rank stores, as plain tensors."""

    def computes(self, module: str) -> bool:
        """Whether the named module's output is real on this rank, and not a stand-in for another stage's."""
        return True

    def watch(self, module: str, output: torch.Tensor) -> Watched:
        """A module's output as one device would have it, for the record."""
        return as_it_is(module, output)

    def buffers(self) -> NamedTensors:
        """Each buffer that a save holds, on every rank. Without them, a save is compared with the plain model's."""
        return ()

    def saved_optimizer(self) -> SavedOptimizer | None:
        """The optimizer's state, if the engine can show it. Without it, a fault in it shows only in later updates."""
        return None

    def prepare_decoding(self, batch: ModelInputs, options: dict[str, Any], compiler: Compiler | None) -> None:
        """Called before the first `generate` with these arguments, and while no module is watched."""
        return

    def expert_load(self) -> dict[str, list[int]]:
        """How many tokens each expert has had, for each layer whose experts are spread over the ranks."""
        return {}

    def transport(self, mesh: Mesh) -> str | None:
        """What carries the rank's traffic. torch's process groups never use our shared memory."""
        return mesh.transport if mesh.world.uses_nccl or mesh.world.size == 1 else "gloo"


class ResumableEngine(Engine, Protocol):
    """What a run that resumes needs of an engine. A backend with `can_resume` builds one."""

    # Whether a step whose loss or gradient is not finite leaves the weights as they were, so that it can be replayed.
    skips_non_finite_steps: bool

    @property
    def loss_scale(self) -> float: ...

    @property
    def has_dropout(self) -> bool: ...

    def trained_weights(self) -> NamedTensors:
        """`weights` without the frozen ones, which need not be gathered."""

    def switch_dropout(self, *, on: bool) -> None: ...

    def begin_step(self, step: int, learning_rate: float) -> None:
        """Set the rate, and make dropout's masks depend on the step alone, however many calls there have been."""

    def loss(self, batch: ModelInputs) -> tuple[float, float]:
        """The batch's loss without gradients, and how many terms that is the mean of."""

    def scores(self) -> torch.Tensor:
        """Under DPO, each row's summed log-probabilities in the last step or `loss`."""

    def start_save(self, folder: Path, progress: dict[str, Any]) -> PendingSave:
        """Save the training state in the background."""


class Backend(ABC):
    """Plans a job and builds each rank's `Engine`.

    Built from the `backend` config by `hydra.utils.instantiate`, in every process that needs it.
    """

    # Without it, training that a ReLU's rounding leaves in doubt is checked again in float32, on smaller inputs.
    has_float64 = True
    # Its engines are `ResumableEngine`s, and save adapters.
    can_resume = False
    # Its engines follow `Job.is_padding_free`.
    joins_rows = False
    # Which of `context`, `expert` and `sequence` it has. A layout with another of these is refused before `plan`.
    axes: frozenset[str] = frozenset()

    def plan(self, config: Config, meta_model: Any, example: ModelInputs) -> Plan:
        """Plan the split, once, before any weights load. Raises Unsupported for a job that this backend cannot do."""
        return Plan()

    def refuse_missing_axes(self, config: Config) -> None:
        layout = config.parallel
        used = {"context": layout.context > 1, "expert": layout.expert > 1, "sequence": layout.sequence}
        if missing := [name for name, is_used in used.items() if is_used and name not in self.axes]:
            raise Unsupported(f"backend={config.backend.name} has no parallel.{missing[0]} here; use backend=torch.")

    def check(self, job: Job) -> None:  # noqa: B027 (optional)
        """Validate the settings that can only be judged against the whole job. Runs once, after `plan`."""

    def modules(self) -> list[str]:
        """Slow modules for the fork server to import.

        All later jobs inherit them, so they must not patch torch. One that starts the GPU is left out.
        """
        return []

    @abstractmethod
    def build(self, job: Job, mesh: Mesh) -> Engine:
        """Build this rank's engine. Runs on every rank, once the process group exists."""
