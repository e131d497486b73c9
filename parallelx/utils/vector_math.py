"""Avoids a race in MKL's vector math, which torch uses on the CPU.

If a function's first call in a process runs on several threads, one of them may use a kernel of low precision. That
would fail a correct job now and then.
"""

import torch

_FUNCTIONS = "acos asin atan cos erf erfc erfinv exp log log10 log2 sin sqrt tan tanh trunc"


def settle_kernels() -> None:
    """Call each function once, on too few values for a second thread."""
    for dtype in (torch.float32, torch.float64):
        value = torch.full((1,), 0.5, dtype=dtype, device="cpu")
        for name in _FUNCTIONS.split():
            getattr(torch, name)(value)
