"""The ways in which torch can multiply two matrices on a CPU. All accumulate in float32 or wider."""

from collections.abc import Callable

import torch

Kernel = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
DEFAULT = "torch"


def _onednn(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    # It takes any other layout with a reference loop that is a thousand times slower.
    dense = right if right.is_contiguous() or right.T.is_contiguous() else right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, dense.T, None, "none", [], "")


def _widened(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """For processors without 16-bit arithmetic."""
    return torch.mm(left.float(), right.float()).to(left.dtype)


def _without_onednn(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """torch's own 16-bit loop, which reads a matrix once where oneDNN would first repack it."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        return torch.mm(left, right)
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


KERNELS: dict[str, Kernel] = {DEFAULT: torch.mm, "onednn": _onednn, "widened": _widened, "native": _without_onednn}


def kernels_for(dtype: torch.dtype, rows: int) -> list[str]:
    """Those worth measuring, the default first."""
    names = [DEFAULT, *["onednn"] * (torch.backends.mkldnn.is_available() and dtype.itemsize <= 4)]
    return names + (["widened", *["native"] * (rows <= 4)] if dtype.itemsize == 2 else [])
