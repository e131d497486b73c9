"""The record that `check --keep-record` leaves for `diff`. It is a stored format: JSON and raw tensors, no pickles.

It has samples and sketches in the place of whole tensors, so it is small beside the model. Nothing in it depends on how
the rows were padded or divided among ranks and micro-batches. docs/diff.md describes the files.
"""

import json
import math
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import pad

from parallelx.check.folder import KEPT_INDEX, KEPT_TENSORS
from parallelx.checkpoint.checksums import of_file
from parallelx.verdict.record.tensor_file import TensorFile, random_signs, sample_of, sketch_of

FORMAT = 1
# Of a larger tensor, a sample has this many values.
SAMPLED = 2**14
# The name under which a call's own output stands among those of its modules.
OUTPUT = "the model's output"


@dataclass(frozen=True)
class Ref:
    """Where a tensor lies in the file of tensors."""

    offset: int
    shape: tuple[int, ...]
    dtype: str


@dataclass
class Values:
    """What is kept of a whole tensor. A difference in any value changes the sketch."""

    shape: tuple[int, ...]
    sample: Ref
    sketch: Ref


@dataclass
class KeptRow:
    """One row, or one document of a packed row, without its padding."""

    # A digest of its inputs.
    key: str
    # Such as "data rank 0's micro-batch 2".
    micro_batch: str
    tokens: Ref | None
    # By the name of their argument.
    labels: dict[str, Ref]
    # No mask showed where it ends, so it was cut after its last target.
    has_no_mask: bool = False
    # How many positions of its padding the loss reaches.
    padding_targets: int = 0
    # For each module, a sketch of its output in the wider dtype, and the norm of the error in the ranks' own.
    modules: list[str] = field(default_factory=list)
    outputs: Ref | None = None
    output_noises: Ref | None = None
    # For each target, a sketch of the gradient at its logits; and where those are among the row's tokens, if known.
    targets: Ref | None = None
    positions: list[int] | None = None
    # The size of the vectors that those are sketches of.
    width: int = 0
    # The relative error of those gradients in the ranks' dtype, and the absolute one of the logits.
    target_noise: float = 0.0
    logit_noise: float = 0.0
    # The rounding of the dtype in which the loss's weights reached the model.
    precision: float = 0.0
    # Whether the script's loss has terms that no graph shows the weights of, as a preference loss does.
    has_own_loss: bool = False


@dataclass
class KeptUpdate:
    optimizer: str
    is_elementwise: bool
    # A checksum of the class's code, if that is the script's own.
    code: int | None
    settings: dict[str, Any]
    # The optimizer's state before the update. Its tensors are samples, and known in the first watched step only.
    has_state: bool
    counters: dict[str, float]
    state: dict[str, Ref]
    # A sample of the weight when the next step starts, or in the last step after the update.
    after: Ref


@dataclass
class KeptParameter:
    weight: Values
    # The gradient before clipping by norm, a sketch of its error in the ranks' dtype, and what clipping multiplies by.
    gradient: Values | None = None
    noise: Ref | None = None
    clip_factor: float = 1.0
    update: KeptUpdate | None = None


@dataclass
class KeptStep:
    rows: list[KeptRow]
    parameters: dict[str, KeptParameter]
    buffers: dict[str, Values]
    # Such as "to a norm of 1".
    clipping: list[str]


@dataclass
class KeptRun:
    versions: dict[str, str]
    # Such as the engine and the number of data ranks. They may differ between equal runs.
    setup: dict[str, Any]
    # The model's settings that have an effect.
    settings: dict[str, Any]
    # What the check has switched off, by module: each rate of dropout, and each batch norm that would have trained.
    dropout: dict[str, float]
    batch_norms: dict[str, str]
    # The rates that functions such as `F.dropout` were called with. None under the compiler, which hides them.
    functional_dropout: list[float] | None
    # A checksum of torch's generator as the first watched step began.
    random_state: int
    # The dtype whose rounding the run has.
    rounding: str
    # How many steps passed unwatched, and for some of those, by number, the keys of their rows.
    skipped: int
    skipped_rows: dict[int, list[str]]
    # What the check found: its verdict and diagnoses, and the place of each failed check.
    verdict: str
    diagnoses: list[str]
    failures: dict[str, str | None]
    steps: list[KeptStep]
    # See `sampling_probe`.
    probe: list[float] = field(default_factory=list)


class RecordWriter:
    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, TensorFile(folder / KEPT_TENSORS)

    def keep(self, tensor: torch.Tensor) -> Ref:
        tensor = tensor.detach().cpu().contiguous()
        return Ref(self._file.keep(tensor).offset, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))

    def sample(self, tensor: torch.Tensor) -> Ref:
        return self.keep(sample_of(tensor, SAMPLED))

    def values(self, tensor: torch.Tensor) -> Values:
        sample = self.sample(tensor)
        return Values(tuple(tensor.shape), sample, sample if tensor.numel() <= SAMPLED else self.keep(sketched(tensor)))

    def finish(self, run: KeptRun) -> None:
        """JSON has no NaN or infinity, so they are written as text, which reads back as a float."""
        body = json.loads(json.dumps(asdict(run)), parse_constant=str)
        checksums = {"run": checksum_of(body), "tensors": checksum_of_file(self._file.path)}
        index = {"format": FORMAT, "checksums": checksums, "run": body}
        (self._folder / KEPT_INDEX).write_text(json.dumps(index) + "\n")


def checksum_of(body: Any) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def checksum_of_file(path: Path) -> int:
    return int(of_file(path), 16)


def sketched(tensor: torch.Tensor) -> torch.Tensor:
    return sketch_of(tensor.to(torch.promote_types(tensor.dtype, torch.float32))).reshape(-1)


def signed_sums(vectors: torch.Tensor, count: int) -> torch.Tensor:
    """Each vector along the last dim as `count` sums with fixed random signs, which keep its norm on average."""
    width = vectors.shape[-1]
    signs = random_signs(width).to(vectors.device, torch.promote_types(vectors.dtype, torch.float32))
    parts = vectors.detach().reshape(-1, width).split(max(1, 2**22 // width))
    sums = [pad(part * signs, (0, -width % count)).unflatten(1, (-1, count)).sum(1) for part in parts]
    return torch.cat(sums).cpu().double().reshape(*vectors.shape[:-1], count)


def sampling_probe() -> list[float]:
    """Equal wherever torch draws the same samples and signs. Only then can two records be compared."""
    values = torch.arange(3 * SAMPLED, dtype=torch.float64)
    sums = sample_of(values, SAMPLED), sketched(values).round(), signed_sums(values, 16)
    return [math.fsum(each.tolist()) for each in sums]
