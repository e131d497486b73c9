"""Gives a peer our choice of matmul kernels."""

import torch


def use_our_kernels() -> torch.library.Library:
    """Replace torch's own `mm`, which every engine's forward and backward end in, for as long as the result is kept."""
    from parallelx.parallel.matmul import MatmulKernels, kernels

    products, library = MatmulKernels(chooses=True), torch.library.Library("aten", "IMPL")
    kernels.KERNELS[kernels.DEFAULT] = lambda left, right: torch.mm(left, right, out=left.new_empty(0))
    library.impl("mm", torch.no_grad()(products.multiply), "CPU")
    return library
