"""Matmuls on a CPU, each by the kernel that is fastest for it on this machine."""

from parallelx.parallel.matmul.kernels import MatmulKernels

__all__ = ["MatmulKernels"]
