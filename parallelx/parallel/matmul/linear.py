"""A linear layer's forward and backward, with the rank's choice of kernels and weight gradients that can wait."""

import functools
from typing import Any

import torch
from torch import nn

from parallelx.models.structure import output_dim
from parallelx.parallel.matmul import MatmulKernels
from parallelx.parallel.matmul.deferred_weight_grads import DeferredWeightGrads, can_defer
from parallelx.parallel.matmul.in_graphs import chosen_mm
from parallelx.parallel.matmul.kernels import traced_matvec
from parallelx.utils.lazy import whole

_DEFAULT = MatmulKernels()
# The attribute in which a layer remembers the last shape of input for which torch's default kernel was chosen.
DEFAULT_SHAPE = "default_shape"


def linear(layer: Any, input: torch.Tensor, bias: torch.Tensor | None, *, transposed: bool) -> torch.Tensor:
    """Apply a linear layer, at whatever width its weight has. Conv1D's weight is `transposed`."""
    weight = layer.weight
    if torch.compiler.is_compiling():
        kernels = getattr(layer, "matmul", _DEFAULT)
        if kernels.is_in_graphs and kernels.may_choose_for(weight):
            return _in_graph(input, weight if transposed else weight.T, bias)
        return _traced(input, weight.T if transposed else weight, bias, kernels)
    state, trains = layer.__dict__, torch.is_grad_enabled()
    # torch's default was chosen for this shape. Looking that up again would take a tenth of a token's time.
    if not trains and state.get(DEFAULT_SHAPE) == input.shape:
        return nn.functional.linear(input, weight.T if transposed else weight, bias)
    matmul: MatmulKernels = state.get("matmul", _DEFAULT)
    deferred = state.get("deferred_grads") if trains and can_defer(weight) else None
    is_transformed = torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()
    if is_transformed or (deferred is None and not (matmul.may_choose_for(weight) and input.ndim > 1)):
        return nn.functional.linear(input, weight.T if transposed else weight, bias)
    input, device = whole(input), input.device.type
    if torch.is_autocast_enabled(device) and weight.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        input, bias = input.to(dtype), None if bias is None else bias.to(dtype)
    elif input.dtype != weight.dtype:
        raise RuntimeError(f"A linear layer with weights in {weight.dtype} was given inputs in {input.dtype}.")
    if trains:
        return _Linear.apply(input, weight, bias, matmul, deferred, transposed)
    matrix = (weight if transposed else weight.T).to(input.dtype)
    if matmul.kernel_for(input.reshape(-1, input.shape[-1]), matrix) is torch.mm:
        state[DEFAULT_SHAPE] = input.shape
        return nn.functional.linear(input, matrix.T, bias)
    return _forward(input, matrix, bias, matmul)


def use_our_linear(layer: Any) -> None:
    """Replace the layer's `forward` with `linear`, for as long as its class is not patched."""
    layer.forward = functools.partial(_with_own_bias, layer, type(layer).forward, output_dim(layer) == 1)


def _with_own_bias(layer: Any, unpatched: Any, transposed: bool, input: torch.Tensor) -> torch.Tensor:
    if type(layer).forward is not unpatched:
        return type(layer).forward(layer, input)
    return linear(layer, input, layer.bias, transposed=transposed)


def _in_graph(input: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if torch.is_autocast_enabled("cpu"):
        input, matrix = (each.to(torch.get_autocast_dtype("cpu")) for each in (input, matrix))
    output = chosen_mm(input.reshape(-1, input.shape[-1]), matrix).view(*input.shape[:-1], matrix.shape[1])
    return output if bias is None else output + bias.to(output.dtype)


def _traced(
    input: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None, matmul: MatmulKernels
) -> torch.Tensor:
    is_plain = input.dtype == matrix.dtype != torch.float64 and not torch.is_autocast_enabled("cpu")
    if not (matmul.is_traced and is_plain and matrix.stride(1) == 1 and input.numel() == matrix.shape[1]):
        return nn.functional.linear(input, matrix, bias)
    output = traced_matvec(input.reshape(-1), matrix)
    return (output if bias is None else output + bias).to(input.dtype).view(*input.shape[:-1], -1)


def _forward(
    input: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None, matmul: MatmulKernels
) -> torch.Tensor:
    flat = matmul.multiply(input.reshape(-1, input.shape[-1]), matrix)
    # Not a view: autograd would refuse an in-place write to one that a custom function returns.
    output = torch.ops.aten._unsafe_view.default(flat, (*input.shape[:-1], flat.shape[1]))
    return output if bias is None else output.add_(bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: torch.Tensor,
        weight: torch.Tensor,
        bias: Any,
        matmul: MatmulKernels,
        deferred: DeferredWeightGrads | None,
        transposed: bool,
    ) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.matmul, ctx.deferred, ctx.transposed = matmul, deferred, transposed
        ctx.weight = weight
        matrix = weight.to(input.dtype)
        # A frozen layer's backward does not read its input.
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, matrix)
        return _forward(input, matrix if transposed else matrix.T, bias, matmul)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if gradient is None:
            return (None,) * 6
        input, matrix = ctx.saved_tensors
        if torch.is_grad_enabled() and matrix.dtype != ctx.weight.dtype:
            # For a second derivative. The saved cast does not lead back to the weight.
            matrix = ctx.weight.to(matrix.dtype)
        wants_input, wants_weight, wants_bias, *_ = ctx.needs_input_grad
        matmul = ctx.matmul
        outputs = gradient.reshape(-1, gradient.shape[-1])
        grad_input = grad_weight = None
        if wants_input:
            grad_input = matmul.multiply(outputs, matrix.T if ctx.transposed else matrix)
            grad_input = grad_input.view(*gradient.shape[:-1], grad_input.shape[1])
        if wants_weight:
            inputs = input.reshape(-1, input.shape[-1])
            left, right = (inputs, outputs) if ctx.transposed else (outputs, inputs)
            if ctx.deferred and not ctx.deferred.is_paused:
                ctx.deferred.add(ctx.weight, left.detach(), right.detach())
            else:
                grad_weight = matmul.multiply(left.T, right)
        return grad_input, grad_weight, outputs.sum(0) if wants_bias else None, None, None, None
