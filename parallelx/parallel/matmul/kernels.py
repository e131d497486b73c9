"""torch's CPU matmul kernels, which all accumulate in float32 or wider, and the choice among them by measurement."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from parallelx.utils import progress
from parallelx.utils.machine import measured_once, processor_name
from parallelx.utils.opaque import opaque

Kernel = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
DEFAULT = "torch"


def _onednn(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    # It takes any other layout with a reference loop that is a thousand times slower.
    dense = right if right.is_contiguous() or right.T.is_contiguous() else right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, dense.T, None, "none", [], "")


def _widened(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Multiply in float32, for processors without 16-bit arithmetic."""
    # Autocast would narrow the operands again.
    with torch.autocast("cpu", enabled=False):
        return torch.mm(left.float(), right.float()).to(left.dtype)


@opaque
def _without_onednn(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """torch's own 16-bit loop, which reads a matrix once where oneDNN would first repack it."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        return torch.mm(left, right)
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def _weighted_rows(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """A weighted sum of the rows of `right`. torch's embedding kernel widens 16 bits faster than its matmuls do."""
    rows = torch.arange(len(right)).expand(left.shape)
    return torch.nn.functional.embedding_bag(rows, right, mode="sum", per_sample_weights=left)


KERNELS: dict[str, Kernel] = {
    DEFAULT: torch.mm,
    "onednn": _onednn,
    "widened": _widened,
    "native": _without_onednn,
    "weighted rows": _weighted_rows,
}


def kernels_for(dtype: torch.dtype, rows: int, layout: str) -> list[str]:
    """The kernels worth measuring for such a matmul, the default first."""
    names = [DEFAULT]
    if torch.backends.mkldnn.is_available() and dtype.itemsize <= 4:
        names.append("onednn")
    if dtype.itemsize == 2:
        names.append("widened")
        if rows <= 4:
            names.append("native")
        if rows <= 16 and layout == "NN":
            names.append("weighted rows")
    return names


def traced_matvec(row: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """`row @ matrix.T` as sums, for which inductor writes the loop itself.

    It then fuses the matmul with what comes before and after it.
    """
    streams = matrix.split(max(1, len(matrix) // stream_count(matrix.element_size())))
    return torch.cat([(stream.float() * row.float()).sum(-1) for stream in streams])


def stream_count(itemsize: int) -> int:
    """How many parts of a matrix to read at once.

    A core reads memory faster at several places, as long as their sums fit in eight registers. A vector of 16-bit
    values widens into two.
    """
    return 2 * itemsize


# On a matrix with fewer values than this, choosing a kernel costs more than it saves.
SMALLEST_MATRIX = 2**16
# Larger matmuls run at the rate of these sizes, so they are measured and chosen together.
_LARGEST = (512, 2048, 2048)
# A matmul of few rows runs as fast as its matrix is read, so that must not be in the processor's cache.
_FEW_ROWS, _UNCACHED_BYTES = 16, 2**27
_ROUNDS, _WORTH_A_CHANGE = 3, 1.1


class MatmulClass(NamedTuple):
    """Matmuls that get the same kernel. Their sizes are rounded up to powers of two."""

    rows: int
    inner: int
    columns: int
    dtype: str
    # For each matrix, N if its rows are contiguous and else T, as in BLAS.
    layout: str

    @classmethod
    def of(cls, sizes: tuple[int, ...], dtype: torch.dtype, layout: str) -> "MatmulClass":
        rounded = (min(1 << (size - 1).bit_length(), most) for size, most in zip(sizes, _LARGEST, strict=True))
        rows, inner, columns = rounded
        return cls(rows, inner, columns, str(dtype).removeprefix("torch."), layout)

    def __str__(self) -> str:
        return f"{self.rows}x{self.inner}x{self.columns} {self.dtype} {self.layout}"


class MatmulKernels:
    """Multiplies a rank's matrices: on a CPU and with `chooses` by the fastest kernel, and else by `torch.mm`.

    The ranks of a host read their choices from one cache, since tensor ranks must round alike.
    """

    def __init__(self, chooses: bool = False) -> None:
        self.chooses = chooses
        # Whether inductor compiles the decoding steps, and so writes the matmuls of one row.
        self.is_traced = False
        # Whether other compiled graphs call the chosen kernels.
        self.is_in_graphs = False
        self.chosen: dict[MatmulClass, str] = {}
        self._kernels: dict[tuple, Kernel] = {}

    def __reduce__(self) -> tuple:
        """Copy and pickle as the default, so that a copied model, such as a reference, uses only `torch.mm`."""
        return MatmulKernels, ()

    def may_choose_for(self, weight: torch.Tensor) -> bool:
        is_plain = type(weight) in (torch.nn.Parameter, torch.Tensor) and weight.dtype != torch.float64
        return self.chooses and is_plain and weight.is_cpu and weight.numel() >= SMALLEST_MATRIX

    def multiply(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """`left @ right`, for matrices of one dtype."""
        return self.kernel_for(left, right)(left, right)

    def add_to(self, total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
        kernel = self.kernel_for(left, right)
        if kernel is torch.mm and total.dtype == left.dtype:
            total.addmm_(left, right)
        else:
            total.add_(kernel(left, right))

    def kernel_for(self, left: torch.Tensor, right: torch.Tensor) -> Kernel:
        if not (self.chooses and left.is_cpu):
            return torch.mm
        # Only torch's default has a gradient.
        if torch.is_grad_enabled() and (left.requires_grad or right.requires_grad):
            return torch.mm
        rows = len(left)
        key = (rows.bit_length(), rows.bit_count() <= 1, right.shape, left.dtype, left.stride(1), right.stride(1))
        if key not in self._kernels:
            if len(self._kernels) > 4096:
                self._kernels.clear()
            self._kernels[key] = KERNELS[self._choose(left, right)]
        return self._kernels[key]

    def decodes_faster_by_outputs(self, inputs: int, outputs: int, dtype: torch.dtype) -> bool:
        """Whether one row is multiplied faster by a matrix in which each input's outputs lie side by side."""
        if self.is_traced:
            return False
        by_outputs, by_inputs = (
            min(_seconds(MatmulClass.of((1, inputs, outputs), dtype, layout)).values()) for layout in ("NN", "NT")
        )
        return by_outputs * _WORTH_A_CHANGE < by_inputs

    def _choose(self, left: torch.Tensor, right: torch.Tensor) -> str:
        sizes = (*left.shape, right.shape[1])
        if not left.numel() or max(right.numel(), sizes[0] * sizes[2]) < SMALLEST_MATRIX or left.dtype == torch.float64:
            return DEFAULT
        layout = "".join("N" if each.stride(1) == 1 else "T" for each in (left, right))
        if (kind := MatmulClass.of(sizes, left.dtype, layout)) not in self.chosen:
            seconds = _seconds(kind)
            best = min(seconds, key=seconds.__getitem__)
            self.chosen[kind] = best if seconds[best] * _WORTH_A_CHANGE < seconds[DEFAULT] else DEFAULT
        return self.chosen[kind]


def _seconds(kind: MatmulClass) -> dict[str, float]:
    try:
        return measured_once([*machine(), str(kind)], lambda: time_kernels(kind))
    except OSError as error:
        warnings.warn(f"Kernels cannot be chosen ({error}). Set PARALLELX_CACHE to a folder.", stacklevel=1)
        return {DEFAULT: 1.0}


def machine() -> list[Any]:
    """What a kernel's speed depends on. Virtual machines give different processors the same name."""
    has_bfloat16 = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    capability = torch.backends.cpu.get_cpu_capability()
    return [processor_name(), capability, has_bfloat16, torch.__version__, torch.get_num_threads()]


def time_kernels(kind: MatmulClass) -> dict[str, float]:
    """The seconds that each kernel takes for one matmul. They take turns, so that other load falls on all."""
    dtype = getattr(torch, kind.dtype)

    def matrix(rows: int, columns: int, layout: str) -> torch.Tensor:
        # Real sizes are seldom powers of two, whose strides are unusually slow.
        rows, columns = (size - size // 16 for size in (rows, columns))
        values = torch.full((rows * columns,), 0.5, dtype=dtype)
        return values.view(rows, columns) if layout == "N" else values.view(columns, rows).T

    copies = math.ceil(_UNCACHED_BYTES / (kind.inner * kind.columns * dtype.itemsize)) if kind.rows <= _FEW_ROWS else 1
    left = matrix(kind.rows, kind.inner, kind.layout[0])
    rights = [matrix(kind.inner, kind.columns, kind.layout[1]) for _ in range(copies)]
    seconds = dict.fromkeys(kernels_for(dtype, kind.rows, kind.layout), math.inf)
    # One thread's own time leaves out what other programs take of its core.
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for turn in range(1 + _ROUNDS):
            # The first turn only warms up.
            operands = rights if turn else rights[:1]
            for name in seconds:
                if turn > 1 and seconds[name] > 3 * min(seconds.values()):
                    continue
                # oneDNN refuses the dtypes that the processor lacks.
                with contextlib.suppress(RuntimeError):
                    start = clock()
                    for right in operands:
                        KERNELS[name](left, right)
                    if turn:
                        seconds[name] = min(seconds[name], (clock() - start) / copies)
            progress.report()
    return {name: each for name, each in seconds.items() if math.isfinite(each)}
