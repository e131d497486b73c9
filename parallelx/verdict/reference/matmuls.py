"""16-bit matmuls for a plain model on a processor that has no instructions for them.

There torch's own loop is up to fifty times slower than in float32. It multiplies in float32, sums in float32 and rounds
once, and so does this, by way of BLAS.
"""

import functools
import warnings
from typing import Any

import torch

# A smaller matmul takes no time, and one with fewer rows only as long as reading its matrix does.
_FEWEST_PRODUCTS, _FEWEST_ROWS = 2**20, 8


@functools.cache
def widen_slow_matmuls() -> torch.library.Library | None:
    """Replace the CPU's kernels for the rest of this process, which must not be one that is timed."""
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_fp16_supported():
        return None
    has_bfloat16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    slow = {torch.float16} if has_bfloat16 else {torch.float16, torch.bfloat16}
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name in ("mm", "addmm", "bmm", "baddbmm"):
            library.impl(name, functools.partial(_multiply, getattr(torch.ops.aten, name).out, slow), "CPU")
    return library


def _multiply(into: Any, slow: set[torch.dtype], *operands: torch.Tensor, **factors: Any) -> torch.Tensor:
    left, right = operands[-2:]
    is_large = min(left.shape[-2:]) >= _FEWEST_ROWS and left.numel() * right.shape[-1] >= _FEWEST_PRODUCTS
    if is_large and left.dtype in slow and all(each.dtype == left.dtype for each in operands):
        wide = [each.float() for each in operands]
        return into(*wide, **factors, out=wide[-1].new_empty(0)).to(left.dtype)
    return into(*operands, **factors, out=left.new_empty(0))
