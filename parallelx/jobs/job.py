"""A prepared job, and what runs it: the types that tasks, backends and the verdict share."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from parallelx.config.schema import Config
from parallelx.data.batch import ModelInputs
from parallelx.jobs.export import Export
from parallelx.losses import configured_loss
from parallelx.models.hub import Downloads
from parallelx.models.kernels import Target
from parallelx.models.spec import ModelSpec
from parallelx.parallel.training.optimizer import configured_optimizer
from parallelx.planning.plan import Plan
from parallelx.utils import gpu
from parallelx.utils.trees import NamedTensors

# With Adam's usual 1e-8, rounding noise in a gradient near zero becomes a full-size step.
ADAM_EPSILON = 1e-6


@dataclass
class Workload:
    """The inputs of a job: global batches for forward and training, and prompts to generate from."""

    batches: list[ModelInputs] = field(default_factory=list)
    prompts: ModelInputs | None = None
    new_tokens: int = 0
    pad_token_id: int = 0
    # The arguments of `generate` that choose the language to write.
    language_options: dict[str, Any] = field(default_factory=dict)
    # The batches that the run being resumed has already trained on.
    steps_done: int = 0
    # The length of a fine-tuning run, of which `batches` are only the first.
    total_steps: int = 0
    # The tokens of such a run's first batch that are not padding. Packed rows have no mask that would tell.
    first_batch_tokens: int = 0
    # On what was cut, skipped or left out of the data.
    notes: list[str] = field(default_factory=list)

    @property
    def example(self) -> ModelInputs:
        return self.batches[0] if self.batches else self.prompts or {}


@dataclass
class Job:
    config: Config
    model: ModelSpec
    workload: Workload
    plan: Plan
    trains: bool
    device_type: str
    # Where the job's files go, and a folder that lasts as long as the job. Both exist on rank 0's machine only.
    folder: Path
    scratch: Path
    # How many numbers each of the whole model's parameters holds.
    sizes: dict[str, int] = field(default_factory=dict)
    # If the model has an adapter, the names of its other parameters.
    frozen: set[str] = field(default_factory=set)
    # Whether the ranks join each micro-batch's rows into one. The reference never does.
    is_padding_free: bool = False
    # It is never read: pickling it tells the next phase what has been downloaded.
    downloads: Downloads = field(default_factory=Downloads)

    def __post_init__(self) -> None:
        self.model = self.model.on(Target(self.device_type, self.dtype, self.trains))

    @property
    def parameters(self) -> int:
        return sum(self.sizes.values())

    @property
    def forwards_in_a_step(self) -> float:
        """A training step's FLOP over its forward's. A matmul's backward is two more, or one for a frozen weight."""
        return 3 - sum(self.sizes[name] for name in self.frozen) / self.parameters

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.config.dtype)

    @property
    def autocast(self) -> torch.dtype | None:
        """16-bit training is mixed precision: float32 weights, with matmuls in this dtype."""
        return self.dtype if self.trains and self.dtype.itemsize == 2 else None

    def autocasting(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, self.autocast, enabled=self.autocast is not None)

    @property
    def trained_dtype(self) -> torch.dtype:
        return torch.float32 if self.autocast else self.dtype

    @property
    def weight_dtype(self) -> torch.dtype:
        """That of the model's own weights. Beside an adapter they are frozen, and need not be wider than the job."""
        return self.dtype if self.model.adapter else self.trained_dtype

    @property
    def saved_folder(self) -> Path:
        """Where the ranks save. An adapter that is to be merged leaves model/ for the outcome."""
        return self.folder / ("adapter" if self.model.adapter and self.model.adapter.merge else "model")

    @property
    def uses_tf32(self) -> bool:
        return self.config.tf32 and gpu.is_gpu(self.device_type) and self.dtype == torch.float32

    @property
    def rounding(self) -> torch.dtype:
        """The dtype whose rounding errors the job has. TF32 keeps as many digits as float16."""
        return torch.float16 if self.uses_tf32 else self.dtype

    @property
    def is_coarse(self) -> bool:
        return self.rounding.itemsize == 2

    @property
    def adamw(self) -> dict[str, float]:
        return {"lr": self.config.task.lr, "weight_decay": self.config.task.weight_decay, "eps": ADAM_EPSILON}

    @property
    def optimizer(self) -> functools.partial:
        """The optimizer's class and its arguments, other than the parameters."""
        if self.config.task.traits.configures_optimizer:
            return configured_optimizer(self.config)
        return functools.partial(torch.optim.AdamW, **self.adamw)  # type: ignore[arg-type]

    @property
    def loss_fn(self) -> Callable | None:
        """None stands for the model's own loss."""
        return configured_loss(self.config.loss)

    @property
    def export(self) -> Export:
        return Export(self.model, self.config, self.trains)

    def save_companions(self, folder: Path) -> None:
        """Add to what the ranks have saved all else that it needs in order to behave as trained."""
        self.export.write(folder)
        if self.model.adapter:
            self.export.describe_base(folder, self.weight_dtype)


class Runner(Protocol):
    """A model as a task sees it, whether split by a backend or whole as the reference.

    All ranks call each method together, with the global batch on the CPU. Dropout starts switched off.
    """

    # The transformers model, under its original module names.
    model: Any
    # False for a reference that is too large to keep an optimizer. It can only replay the ranks' steps.
    takes_steps: bool = True

    def own_rows(self, rows: int) -> slice:
        """The rows of a global batch that this rank runs."""

    def set_training(self, training: bool) -> None: ...

    def enable_dropout(self) -> None: ...

    def forward(self, batch: ModelInputs, *, gather: bool) -> Any:
        """With `gather`, the model's output for all rows on every rank. Without, whatever is at hand."""

    def generate(self, batch: ModelInputs, **options: Any) -> Any:
        """What transformers' `generate` returns, for all rows on every rank."""

    def train_step(
        self, batch: ModelInputs, inspect: Callable[[NamedTensors], None] | None = None
    ) -> tuple[float, float]:
        """One AdamW step. Returns the loss and the gradient norm; `inspect` gets whole gradients before clipping."""

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Each parameter whole, under its first name, on every rank. A rank uses its own copy where it has one."""
