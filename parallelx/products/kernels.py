"""torch's CPU matmul kernels, which all accumulate in float32 or wider, and the choice among them by measurement."""

from collections.abc import Callable

import torch

Kernel = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
DEFAULT = "torch"


def _onednn(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    # It takes any other layout with a reference loop that is a thousand times slower.
    dense = right if right.is_contiguous() or right.T.is_contiguous() else right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, dense.T, None, "none", [], "")


def _widened(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Multiply in float32, for processors without 16-bit arithmetic."""
    return torch.mm(left.float(), right.float()).to(left.dtype)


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
