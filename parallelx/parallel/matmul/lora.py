"""A LoRA layer as one autograd function, whose small matmuls add straight into the results of its large ones.

peft's own `forward` makes, scales and adds a second output, and autograd a second input gradient. Those passes over
memory take longer than the adapter's matmuls. The reference keeps peft's.
"""

import functools
from typing import Any

import torch
from torch import nn

from parallelx.models.structure import output_dim
from parallelx.parallel.matmul import MatmulKernels
from parallelx.utils.hooks import changing_hooks

_ADAPTER = "default"


def fuse_lora(model: nn.Module, matmul: MatmulKernels) -> None:
    """Give each plain LoRA layer on a linear one our `forward`. Its layers must be whole on this rank."""
    from peft.tuners.lora import Linear

    for layer in model.modules():
        if type(layer) is not Linear or "forward" in vars(layer) or layer.lora_variant:
            continue
        if output_dim(layer.base_layer) is not None and layer.lora_B[_ADAPTER].bias is None:
            parts = layer.base_layer, layer.lora_A[_ADAPTER], layer.lora_B[_ADAPTER]
            vars(layer)["forward"] = functools.partial(_forward, layer, parts, _code_of(layer, parts), matmul)


def _code_of(layer: nn.Module, parts: tuple) -> list[Any]:
    """What the fused layer takes the place of. Whoever replaces any of it later is not bypassed."""
    return [type(layer).forward, *((type(part).forward, vars(part).get("forward")) for part in parts)]


def _forward(layer: Any, parts: tuple, code: list[Any], matmul: MatmulKernels, x: torch.Tensor) -> torch.Tensor:
    if not (_is_fusable(layer, parts, x) and _code_of(layer, parts) == code):
        return type(layer).forward(layer, x)
    base, down, up = parts
    dropped, device = layer.lora_dropout[_ADAPTER](x), x.device.type
    is_cast = torch.is_autocast_enabled(device) and x.dtype != torch.float64
    matrix = base.weight.T if output_dim(base) == 0 else base.weight
    operands: tuple[Any, ...] = x, None if dropped is x else dropped, matrix, base.bias, down.weight, up.weight
    if is_cast:
        operands = tuple(None if each is None else each.to(torch.get_autocast_dtype(device)) for each in operands)
    return _Lora.apply(*operands, layer.scaling[_ADAPTER], matmul)


def _is_fusable(layer: Any, parts: tuple, x: torch.Tensor) -> bool:
    """Whether this is a training call with the adapter on, beside a frozen base that is not quantised."""
    if not torch.is_grad_enabled() or layer.disable_adapters or layer.merged or layer.active_adapters != [_ADAPTER]:
        return False
    base, down, _ = parts
    is_frozen = not (base.weight.requires_grad or (base.bias is not None and base.bias.requires_grad))
    has_one_dtype = torch.is_autocast_enabled(x.device.type) or x.dtype == base.weight.dtype == down.weight.dtype
    is_plain = type(x) is torch.Tensor and type(base.weight) is nn.Parameter
    return is_frozen and has_one_dtype and is_plain and not any(map(_has_hooks, parts))


def _has_hooks(module: nn.Module) -> bool:
    kinds = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return any(hooks and changing_hooks(hooks) for hooks in kinds)


class _Lora(torch.autograd.Function):
    """`x @ matrix + bias + scale * dropped @ down.T @ up.T`, where `dropped` is `x` unless it is given."""

    @staticmethod
    def forward(
        ctx: Any, x: Any, dropped: Any, matrix: Any, bias: Any, down: Any, up: Any, scale: float, matmul: MatmulKernels
    ) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1])
        adapted = rows if dropped is None else dropped.reshape(rows.shape)
        reduced, up = _reduce(adapted, down, scale), up.T.contiguous()
        output = matmul.multiply(rows, matrix)
        _add_expanded(output, reduced, up, matmul)
        if bias is not None:
            output += bias
        ctx.save_for_backward(adapted, reduced, matrix, down, up)
        ctx.scale, ctx.matmul, ctx.has_dropout = scale, matmul, dropped is not None
        # Not a view: autograd would refuse an in-place write to one that a custom function returns.
        return torch.ops.aten._unsafe_view.default(output, (*x.shape[:-1], output.shape[1]))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        adapted, reduced, matrix, down, up = ctx.saved_tensors
        matmul, shape = ctx.matmul, (*gradient.shape[:-1], adapted.shape[1])
        outputs = gradient.reshape(-1, gradient.shape[-1])
        grad_reduced = _reduce(outputs, up, ctx.scale)
        grad_up, grad_down = (reduced.T @ outputs).T, grad_reduced.T @ adapted
        grad_x = grad_dropped = None
        if ctx.needs_input_grad[0]:
            grad_x = matmul.multiply(outputs, matrix.T)
            if ctx.has_dropout:
                grad_dropped = matmul.multiply(grad_reduced, down).view(shape)
            else:
                _add_expanded(grad_x, grad_reduced, down, matmul)
            grad_x = grad_x.view(shape)
        return grad_x, grad_dropped, None, None, grad_down, grad_up, None, None


def _reduce(rows: torch.Tensor, factor: torch.Tensor, scale: float) -> torch.Tensor:
    """`scale * rows @ factor.T`. A CPU's BLAS is up to seven times faster with the adapter's rank on the left."""
    return (factor @ rows.T).mul_(scale).T.contiguous()


def _add_expanded(total: torch.Tensor, reduced: torch.Tensor, factor: torch.Tensor, matmul: MatmulKernels) -> None:
    """In 32 bits no other kernel repays a separate addition. In 16, a processor may lack the arithmetic."""
    if total.itemsize == 2:
        matmul.add_to(total, reduced, factor)
    else:
        total.addmm_(reduced, factor)
