"""What a backend provides."""

from abc import ABC, abstractmethod
from typing import Any, Protocol

import torch

from parallelx.config.schema import Config
from parallelx.data.batch import ModelInputs
from parallelx.errors import Unsupported
from parallelx.jobs.job import Job, Runner
from parallelx.parallel.mesh import Mesh
from parallelx.planning.plan import Plan


class Engine(Runner, Protocol):
    """One rank of a split model. It may also have `checks`, a list of Checks of its own that count in the verdict."""

    # Sentences for the result, on what the engine did that the user might not expect.
    notes: list[str]

    def held_parameters(self) -> list[torch.Tensor]:
        """The weights that this rank stores, as plain tensors."""

    def held_moments(self) -> list[torch.Tensor]:
        """The Adam moments (both kinds) that this rank stores, as plain tensors."""

    def computes(self, module: str) -> bool:
        """Whether the named module's output is real on this rank, and not a stand-in for another stage's."""


class Backend(ABC):
    """Plans a job and builds each rank's `Engine`.

    Built from the `backend` config by `hydra.utils.instantiate`, in every process that needs it.
    """

    # Without it, training that a ReLU's rounding leaves in doubt is checked again in float32, on smaller inputs.
    has_float64 = True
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
