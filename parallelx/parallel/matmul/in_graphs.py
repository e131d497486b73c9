"""The rank's choice of CPU kernels as an operator, so that a compiled graph keeps it.

Inductor would call torch's default, which on some processors takes twice as long.
"""

from typing import Any

import torch

from parallelx.parallel.matmul.kernels import MatmulKernels

# An operator takes only plain values, and a process is one rank.
_kernels = MatmulKernels()


def use_in_graphs(kernels: MatmulKernels) -> None:
    global _kernels
    _kernels, kernels.is_in_graphs = kernels, True


@torch.library.custom_op("parallelx::mm", mutates_args=())
def chosen_mm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return _kernels.multiply(left.detach(), right.detach()).contiguous()


def _save_operands(ctx: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    (left, right), (wants_left, wants_right) = ctx.saved_tensors, ctx.needs_input_grad
    of_left, of_right = chosen_mm(gradient, right.T) if wants_left else None, None
    if wants_right:
        # Laid out as the weight is, which spares a copy.
        of_right = chosen_mm(left.T, gradient) if right.is_contiguous() else chosen_mm(gradient.T, left).T
    return of_left, of_right


chosen_mm.register_fake(lambda left, right: left.new_empty(left.shape[0], right.shape[1]))
chosen_mm.register_autograd(_backward, setup_context=_save_operands)
